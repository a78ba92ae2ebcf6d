"""python -m benchmarks.load queue | memory"""

import typer

from benchmarks.load.long_queue import queue
from benchmarks.load.many_runs import memory

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.command()(queue)
app.command()(memory)
app()
