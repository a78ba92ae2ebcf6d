"""The token cache beside `datasets`, in one run: tokenizing, feeding and memory.

The corpus is the given files and Python's library, again and again. One round is longer than a shard,
so no shard holds a document twice, which would flatter a tokenizer that handles each word once.
"""

import argparse
import json
import os
import random
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, cycle, islice
from pathlib import Path
from statistics import median

import datasets
import psutil
import torch
from transformers import AutoTokenizer

from raytrain import Client
from raytrain.data.cache.index import CacheIndex
from raytrain.data.loading.loader import DataLoader
from raytrain.data.loading.plans import DataPlan
from raytrain.data.loading.supply import InPlaceSupply
from raytrain.data.sources.listing import list_files
from raytrain.home import Home
from raytrain.runtime.service import launcher
from raytrain.runtime.service.processes import marked
from raytrain.spec import Source, parse_spec
from raytrain.store import Store
from raytrain.store.tokens import PrepareRequest

SEQ_LEN = 512
BATCH_SIZE = 32
STEPS = 2000
MB = 10**6
CORES = os.cpu_count() or 1


def documents_in(paths: list[Path]) -> list[str]:
    library = [Path(file.path) for file in list_files(Source(builtin="python-stdlib")).files]
    documents = []
    for path in paths + library:
        text = path.read_text()
        if path.suffix == ".jsonl":
            documents += [json.loads(line)["text"] for line in text.split("\n") if line]
        else:
            documents += re.findall(r"(?s).{2000,}?\n|.+", text)
    random.Random(0).shuffle(documents)
    return documents


def numbered(documents: Iterable[str]) -> Iterator[str]:
    """No two are the same, so de-duplication has to remember each, and saves no tokenizing."""
    return (f"{number} {document}" for number, document in enumerate(documents))


def reworded(documents: Iterable[str]) -> Iterator[str]:
    """No two are alike even in part."""
    rng = random.Random(0)
    for document in documents:
        words = document.split(" ")
        rng.shuffle(words)
        yield " ".join(words)


def write_corpus(path: Path, endless: Iterator[str], size: int) -> Path:
    with path.open("w") as file:
        while file.tell() < size:
            file.write(json.dumps({"text": next(endless)}) + "\n")
    return path


class PeakMemory(threading.Thread):
    """Of the cache actor and its tasks' workers together. Pages that they share count once."""

    def __init__(self, mark: str) -> None:
        super().__init__(daemon=True)
        self.mark = mark
        self.peak = 0
        self.is_done = threading.Event()
        self.start()

    def run(self) -> None:
        while not self.is_done.is_set():
            with suppress(psutil.Error):  # a worker ended meanwhile
                titles = "ray::(CacheActor|IDLE|encode_cut)"
                watched = [p for p in marked(self.mark) if re.match(titles, " ".join(p.cmdline()))]
                for _ in range(20):
                    self.peak = max(self.peak, sum(process.memory_full_info().pss for process in watched))
                    time.sleep(0.05)


def build(client: Client, corpus: Path, tokenizer: str, **cleaning: object) -> tuple[str, int, float]:
    """From the request to the last shard: hashing, reading, tokenizing and writing."""
    data = {"sources": [{"path": str(corpus), **cleaning}], "tokenizer": tokenizer}
    spec = {"data": data, "train": {"steps": STEPS, "seq_len": SEQ_LEN, "batch_size": BATCH_SIZE}}
    began = time.perf_counter()
    order = client.build_cache(spec, whole=True)
    while order.state == "building":
        time.sleep(0.2)
        order = client.show_cache_build(order.id)
    seconds = time.perf_counter() - began
    assert order.state == "ready", order.reason
    return order.id, sum(entry.tokens for entry in client.cache() if entry.key in order.keys), seconds


def map_with_datasets(
    corpus: Path, name: str, folder: Path, processes: int | None
) -> tuple[datasets.Dataset, float]:
    """Only `map` is timed, not the reading of the file."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false" if processes else "true"
    tokenizer = AutoTokenizer.from_pretrained(name, model_max_length=10**9)
    texts = datasets.Dataset.from_json(str(corpus), cache_dir=str(folder))
    began = time.perf_counter()
    mapped = texts.map(
        lambda batch: tokenizer(batch["text"], add_special_tokens=False, return_attention_mask=False),
        batched=True,
        num_proc=processes,
        remove_columns=["text"],
        load_from_cache_file=False,
    )
    return mapped, time.perf_counter() - began


def feed_seconds(home: Home, build_id: str) -> float:
    values, plan = Store(home.store_file).tokens.spec_and_plan(
        PrepareRequest(build_id, False, True, 0, 0, None)
    )
    index = CacheIndex(home.cache)
    access = argparse.Namespace(layout=lambda key, *_: index.layout(key))
    began = time.perf_counter()
    feed = DataLoader(parse_spec(values), DataPlan.from_json(plan), InPlaceSupply(access, home.cache, print))
    for step in range(1, STEPS + 1):
        torch.from_numpy(feed.batch(step))
    return time.perf_counter() - began


def loader_seconds(mapped: datasets.Dataset, workers: int) -> float:
    def pack(batch: dict[str, list[list[int]]]) -> dict[str, list[list[int]]]:
        ids = list(chain.from_iterable(batch["input_ids"]))
        return {"input_ids": [ids[n : n + SEQ_LEN + 1] for n in range(0, len(ids) - SEQ_LEN, SEQ_LEN)]}

    packed = mapped.map(pack, batched=True).with_format("torch")
    began = time.perf_counter()
    loader = torch.utils.data.DataLoader(packed, BATCH_SIZE, shuffle=True, num_workers=workers)
    batches = sum(1 for _ in islice(loader, STEPS))
    return (time.perf_counter() - began) * STEPS / batches


def compare_speeds(client: Client, home: Home, corpus: Path, tokenizer: str, folder: Path) -> None:
    build_id, tokens, seconds = build(client, corpus, tokenizer)
    print(f"tokenizing {tokens:,} tokens on {CORES} cores: {tokens / seconds / MB:.2f}M tokens/s")
    for name, processes in ((f"num_proc={CORES}", CORES), ("the tokenizer's threads", None)):
        mapped, theirs = map_with_datasets(corpus, tokenizer, folder, processes)
        print(f"  {theirs / seconds:.2f}x datasets.map with {name}, at {tokens / theirs / MB:.2f}M")
    fed = STEPS * BATCH_SIZE * SEQ_LEN
    seconds = median(feed_seconds(home, build_id) for _ in range(3))
    print(f"feeding {STEPS:,} batches of {BATCH_SIZE} x {SEQ_LEN}: {fed / seconds / MB:.0f}M tokens/s")
    for workers in (0, CORES):
        theirs = median(loader_seconds(mapped, workers) for _ in range(3))
        print(f"  {theirs / seconds:.1f}x DataLoader with {workers} workers, at {fed / theirs / MB:.1f}M")


def compare_cleanings(client: Client, corpus: Path, tokenizer: str, task: Path | None) -> None:
    cleanings: list[dict[str, object]] = [{"deduplicate": "exact"}, {"deduplicate": "near"}]
    if task:
        cleanings.append({"decontaminate": str(task)})
    build(client, corpus, "bytes")  # The file is then hashed, which only the first would pay for.
    _, all_tokens, plain_seconds = build(client, corpus, tokenizer)
    print(f"a corpus without copies: {all_tokens / plain_seconds / MB:.2f}M tokens/s")
    for cleaning in cleanings:
        _, tokens, seconds = build(client, corpus, tokenizer, **cleaning)
        speed = tokens / seconds / (all_tokens / plain_seconds)
        print(f"  {speed:.2f}x with {cleaning}, which keeps {tokens / all_tokens:.1%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, nargs="*")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument(
        "--megabytes", type=int, nargs="*", default=[100, 1000], help="corpora for the memory figure"
    )
    parser.add_argument("--task", type=Path, help="a task to decontaminate against")
    options = parser.parse_args()
    datasets.disable_progress_bars()
    documents = documents_in(options.texts)
    folder = Path(tempfile.mkdtemp(prefix="raytrain-benchmark-"))
    home = Home(folder / "home")
    try:
        service, _ = launcher.start(home, launcher.Options(gpus=0))
        client = Client(service.url, home.token)
        client.change_settings(warm_seconds=0)  # no trainer is needed
        # Both sides are timed with their libraries and the tokenizer loaded.
        build(client, write_corpus(folder / "first.jsonl", cycle(documents), 5 * MB), options.tokenizer)
        corpus = write_corpus(folder / "speed.jsonl", islice(cycle(documents), 1, None), 100 * MB)
        compare_speeds(client, home, corpus, options.tokenizer, folder)
        corpus = write_corpus(folder / "distinct.jsonl", reworded(cycle(documents)), 100 * MB)
        compare_cleanings(client, corpus, options.tokenizer, options.task)
        for size in options.megabytes:
            corpus = write_corpus(folder / "memory.jsonl", numbered(cycle(documents)), size * MB)
            memory = PeakMemory(service.mark)
            build(client, corpus, options.tokenizer, deduplicate="exact")
            memory.is_done.set()
            print(
                f"peak memory for a corpus of {size:,} MB, de-duplicated: {memory.peak / MB:,.0f} MB",
                flush=True,
            )
    finally:
        launcher.stop(home)
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
