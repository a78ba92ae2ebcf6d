"""Drives `raytrain watch` through Textual's pilot."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

from raytrain_cli.dashboard.app import Dashboard


def drive(subject, script, size=(120, 40)):
    async def run():
        async with Dashboard(subject).run_test(size=size, notifications=True) as pilot:
            await script(pilot)

    with ThreadPoolExecutor(1) as thread:  # Playwright may hold this thread's event loop
        thread.submit(asyncio.run, run()).result()


def text_of(pilot):
    return "\n".join(strip.text for strip in pilot.app.screen._compositor.render_strips())


async def until(pilot, wanted, seconds=120):
    """`wanted` is text on the screen, or a condition."""
    deadline = time.monotonic() + seconds
    while not (wanted() if callable(wanted) else wanted in text_of(pilot)):
        assert time.monotonic() < deadline, f"never {wanted!r}:\n{text_of(pilot)}"
        await asyncio.sleep(0.1)
