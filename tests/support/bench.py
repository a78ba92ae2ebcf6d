"""The training loop with no Ray."""

import math
import shutil
from dataclasses import replace

import torch

from raytrain.data.cache.readiness import samples_of_sources, validation_tokens
from raytrain.spec import parse_spec
from raytrain.spec.budgets import with_samples
from raytrain.spec.intervals import resolve_intervals
from raytrain.spec.loading import Origins, overridden
from raytrain.spec.step_plans import with_plan
from raytrain.training import loop
from raytrain.training.building import build_learner
from raytrain.training.process_group import ProcessGroup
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

    def exported(self):
        """The newest checkpoint's folder, which gets the tokenizer too."""
        for path in self.cache.tokenizers.files(self.pinned.plan.tokenizer):
            shutil.copy(path, self.newest())
        return self.newest()

    def learner(self, *overrides):
        """At its first step, with its first batch."""
        spec = parse_spec(overridden(self.pinned.spec.to_json(), overrides, Origins("")))
        loader = self.cache.loader(self.pinned)
        learner = build_learner(
            spec,
            loader.eos_id,
            torch.device("cpu"),
            ProcessGroup(),
            self.base_model() if spec.model.base else None,
            loader.has_examples,
            teacher=self.teacher() if spec.distill else None,
        )
        return learner, loader.batch(1)


def loss_and_gradients(learner, batch):
    """Of one step that changes nothing, with the gradients by name and unclipped."""
    gradients = {}
    learner.config = replace(learner.config, clip=0)
    learner.optimizer.parts[0].register_step_pre_hook(
        lambda *_: gradients.update(
            {name: each.grad.clone() for name, each in learner.optimizer.trained.items()}
        )
    )
    return float(learner.step(1, batch, 0.0)[0]), gradients


def assert_same_gradients(ours, model, tolerance=1e-4):
    theirs = {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
    assert ours.keys() == theirs.keys()
    for name, gradient in theirs.items():
        assert (ours[name] - gradient).norm() <= tolerance * gradient.norm() + 1e-8, name
