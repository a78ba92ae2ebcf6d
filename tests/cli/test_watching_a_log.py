from tests.support import logs
from tests.support.screens import drive, text_of, until


def test_a_growing_log_is_followed_to_its_crash(tmp_path):
    path = tmp_path / "[bold]train.log"
    path.touch()

    async def script(pilot):
        await until(pilot, "No line in a known format yet")
        with path.open("a", buffering=1) as file:
            file.writelines(logs.neox(step, 5 - step / 10) for step in range(1, 21))
            await until(pilot, "step 20/100, 40s left")
            file.write(logs.traceback(logs.OUT_OF_MEMORY + " [/red]"))
            await until(pilot, "ran out of memory at step 20")
        await pilot.press("p", "s", "r", "escape")
        assert "[bold]train.log" in text_of(pilot) and "Pause" not in text_of(pilot)

    drive(path, script)
