"""The training loop with no Ray."""

import math
from dataclasses import replace

from raytrain.data.cache.readiness import samples_of_sources, validation_tokens
from raytrain.spec.budgets import with_samples
from raytrain.spec.intervals import resolve_intervals
from raytrain.spec.step_plans import with_plan
from raytrain.training import loop
from raytrain.utils.timesheet import TimeSheet
from tests.support.samples import tiny_spec, without_clock


class Bench:
    """Stands where the service would: it keeps the reports and the checkpoints."""

    def __init__(self, cache, corpus, folder, overrides):
        self.cache, self.folder, self.pinned = (
            cache,
            folder,
            cache.build(tiny_spec(corpus, overrides=overrides)),
        )
        spec, plan = self.pinned.spec, self.pinned.plan
        if spec.train.epochs:
            spec = with_samples(spec, samples_of_sources(cache.layout, spec, plan))
            self.pinned = replace(self.pinned, spec=spec)
        resolve_intervals(spec, validation_tokens(cache.layout, spec, plan))
        self.records, self.lines, self.saved, self.step = [], [], [], 0
        self.samples, self.sample_at, self.files, self.end_at = {}, (), {}, math.inf
        self.reasons = {}
        self.expected = []
        self.pace = None
        self.timesheet = TimeSheet()
        self.record, self.log, self.doing = self.records.append, self.lines.append, self.lines.append

    def train(self, stop_at=math.inf, device=None, process_group=None, proofs=None):
        loader = self.cache.loader(
            self.pinned, *((process_group.rank, process_group.size) if process_group else ())
        )
        self.yield_at = stop_at
        self.ending = loop.train(self.pinned.spec, loader, self, self, device, process_group, proofs)
        self.finished = self.ending == "finished"
        return self

    def chose(self, plan, choice):
        self.reasons |= {path.name: path.reason for path in choice.paths}

    def begin(self, step, spec, plan, parameters, peak_flops):
        self.step = step
        self.resolved = with_plan(spec, plan)

    def expect(self, last_step):
        self.expected.append(last_step)

    def keep_pace(self, pace):
        self.pace = pace

    def heartbeat(self, step=None):
        self.step = step or self.step

    def tokenizer_definition(self):
        return self.pinned.plan.tokenizer and self.cache.tokenizers.get(self.pinned.plan.tokenizer).definition

    def should_yield(self):
        return self.step >= self.yield_at

    def should_stop(self, step):
        return step >= self.end_at

    def keep_file(self, path):
        self.files[path.name] = path.read_bytes()

    def base_model(self):
        return self.cache.base_models / self.pinned.plan.base_model

    def teacher(self):
        return self.cache.base_models / self.pinned.plan.teacher

    def wants_a_sample(self):
        return self.step in self.sample_at

    def sample(self, step, text):
        self.samples[step] = text

    def newest(self):
        return self.folder / str(self.saved[-1]) if self.saved else None

    def save(self, step, write, best_step):
        self.best_step = best_step
        self.saved.append(step)
        self.newest().mkdir(parents=True, exist_ok=True)
        write(self.newest())

    def values(self, name):
        return [record[name] for record in self.records]

    def result(self):
        return without_clock(self.records), (self.newest() / "model.safetensors").read_bytes()
