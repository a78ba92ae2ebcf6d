"""raytrain beside its peers. `python -m benchmarks.speed --help` tells how to run it."""
