"""`raytrain watch` on a real service."""

import asyncio
import re

from textual.widgets import Log

from tests.support.screens import drive, text_of, until
from tests.support.service import ENDLESS


def test_the_keys(service, monkeypatch):
    monkeypatch.setenv("RAYTRAIN_HOME", str(service.home.root))
    name = '[red]"x"\n\x1b[2J'
    run = service.submit(ENDLESS, f"name={name}", "checkpoint.every=10")

    def current():
        return service.client.show(run)

    async def script(pilot):
        await until(pilot, lambda: re.search(r'\[red\]"x"\\n\\x1b\[2J +alice +running', text_of(pilot)))
        await pilot.press("enter")
        for text in (
            '[red]"x"\\n',
            "parameters: 1 × 32, 2 heads",
            "best loss",
            "optimizer",
            "cores",
            "TFLOP/s",
        ):
            await until(pilot, text)

        log = pilot.app.screen.query_one(Log)
        await until(pilot, lambda: log.max_scroll_y > 30 and log.is_vertical_scroll_end)
        await pilot.press("h")
        held, step = list(log.lines), current().step
        await pilot.press("pageup")
        await until(pilot, lambda: not log.is_vertical_scroll_end and current().step > step + 10)
        await asyncio.sleep(1.5)
        assert "Log, held" in text_of(pilot)
        assert list(log.lines) == held
        await pilot.press("h")
        assert list(log.lines) != held

        step = current().step
        await pilot.press("s")
        await until(pilot, "A sample follows")
        await until(pilot, lambda: any(each.step > step for each in service.client.insight(run).samples), 15)
        await until(pilot, "Sample, step")

        await pilot.press("p")
        await until(pilot, "paused: paused on request")
        await pilot.press("p")
        await until(pilot, lambda: current().attempts == 2 and current().history[1].first_step)
        await pilot.press("r")
        await until(pilot, "Press r again")
        assert current().attempts == 2
        await pilot.press("r")
        await until(pilot, lambda: current().attempts == 3 and current().history[2].first_step)

        for size in ((20, 5), (80, 24)):
            await pilot.resize_terminal(*size)
            await asyncio.sleep(1.2)
        await pilot.press("escape")
        await until(pilot, "Enter opens one")
        await pilot.press("q")
        assert pilot.app.return_code == 0

    drive(None, script)
