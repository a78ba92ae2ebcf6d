"""Gives every worker a stand-in for CUDA graphs, whose replays take no time. All else is real."""

import sys
from importlib.machinery import PathFinder
from types import SimpleNamespace


def _plant():
    from raytrain.training import plan
    from raytrain.training.fast import graphs

    capture = graphs.GraphedCall.__init__

    def capture_on_two_tokens(self, function, *inputs, beside=None):
        capture(self, lambda *rows: function(*(each[:1, :3] for each in rows)), *inputs, beside=beside)
        is_validation = bool(beside and inputs)
        if is_validation:  # Its loss falls, so that each validation brings a best step, as in a real run.
            self._graph.replay = lambda: self.result.mul_(0.999)

    graphs.GraphedCall.__init__ = capture_on_two_tokens
    graphs.WARM_UP_CALLS = 0  # The capture's one real step is enough: its update is arithmetic on the CPU.
    graphs.record = lambda work, pool: (SimpleNamespace(replay=lambda: None, pool=lambda: None), work())
    plan.why_impossible = lambda *_: None


class _AfterImport:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "raytrain.training.loop":
            return None
        spec = PathFinder.find_spec(name, path)
        load = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (load(module), _plant())
        return spec


sys.meta_path.insert(0, _AfterImport)
