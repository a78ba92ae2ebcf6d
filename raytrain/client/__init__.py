"""The HTTP API from Python."""

from raytrain.client.analysis import AnalysisMethods
from raytrain.client.command_sweeps import CommandSweepMethods
from raytrain.client.drafts import DraftMethods
from raytrain.client.evaluations import EvaluationMethods
from raytrain.client.experiments import ExperimentMethods
from raytrain.client.models import ModelMethods
from raytrain.client.runs import RunMethods
from raytrain.client.service import ServiceMethods


class Client(
    RunMethods,
    CommandSweepMethods,
    ModelMethods,
    EvaluationMethods,
    ExperimentMethods,
    DraftMethods,
    AnalysisMethods,
    ServiceMethods,
):
    """Without arguments it uses the service that the commands do.

    Wherever a method takes `run`, that is an id, the start of one, or a name.
    """
