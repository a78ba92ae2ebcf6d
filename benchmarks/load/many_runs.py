"""What the service and its warm workers hold after a tenth of the runs, and after all."""

import time
from collections import Counter

from benchmarks.load.site import Site, running_site

SETTLE_SECONDS = 15  # Ray ends its idle task workers in that time
SHAPES = [(f"model.hidden={hidden}", f"train.seq_len={length}") for hidden in (32, 48) for length in (32, 64)]


def _held_after(site: Site, numbers: range) -> Counter[str]:
    runs = [site.admin.submit(site.spec, [*SHAPES[n % len(SHAPES)], f"train.seed={n}"]).id for n in numbers]
    assert {site.admin.wait(run).state for run in runs} == {"succeeded"}
    time.sleep(SETTLE_SECONDS)
    return site.megabytes()


def memory(runs: int = 500) -> None:
    """Train that many tiny runs of four shapes, on two warm workers."""
    with running_site(cpus=2) as site:
        batch = runs // 10
        held = [_held_after(site, range(start, start + batch)) for start in range(0, runs, batch)]
    print(f"{'MB after':<12}" + "".join(f"{batch * (n + 1):>6}" for n in range(len(held))) + "  last/first")
    for part in (*sorted(held[0]), "all"):
        sizes = [each.total() if part == "all" else each[part] for each in held]
        print(f"{part:<12}" + "".join(f"{size:>6}" for size in sizes) + f"  {sizes[-1] / sizes[0]:.3f}")
