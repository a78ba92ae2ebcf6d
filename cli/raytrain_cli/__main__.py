"""Where the command starts."""

import gc
import sys


def main() -> None:
    # Most of a command's life is imports, and looking for garbage among them would take a sixth of it.
    gc.set_threshold(100_000)
    if sys.argv[1:2] == ["run"] and sys.platform == "linux":
        from raytrain.handover import KeeperProcess

        KeeperProcess.start_early()
    from raytrain_cli.main import run

    try:
        run()
    finally:
        gc.freeze()


if __name__ == "__main__":
    main()
