"""The HTTP API from Python."""

from raytrain.client.analysis import Analysis
from raytrain.client.commands import Commands
from raytrain.client.evaluations import Evaluations
from raytrain.client.experiments import Experiments
from raytrain.client.models import Models
from raytrain.client.runs import Runs
from raytrain.client.service import Service


class Client(Runs, Commands, Models, Evaluations, Experiments, Analysis, Service):
    """Without arguments it uses the service that the commands do.

    Wherever a method takes `run`, that is an id, the start of one, or a name.
    """
