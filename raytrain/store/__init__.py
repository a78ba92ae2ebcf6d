"""The store is the truth about every run. The API and the actors meet only here."""

from collections.abc import Sequence
from pathlib import Path

from raytrain.errors import NotFound
from raytrain.store.accounts.credentials import Credentials
from raytrain.store.accounts.joining import Identities, Invitations
from raytrain.store.accounts.uploads import Uploads
from raytrain.store.accounts.users import Users
from raytrain.store.archiving import Archiving
from raytrain.store.attempts import Attempts
from raytrain.store.cluster import Cluster
from raytrain.store.commands.command_outputs import CommandOutputs
from raytrain.store.commands.command_records import CommandRecords
from raytrain.store.commands.keepers import Keepers
from raytrain.store.counters import Counters
from raytrain.store.dependencies import Dependencies
from raytrain.store.extracts import Extracts
from raytrain.store.gangs import Gangs
from raytrain.store.migrations import MIGRATIONS
from raytrain.store.notices import Notices
from raytrain.store.proofs import Proofs
from raytrain.store.publications import Publications
from raytrain.store.queue import Queue
from raytrain.store.requests import Requests
from raytrain.store.results.curves import Curves
from raytrain.store.results.history import History
from raytrain.store.results.scores import ScoreStore
from raytrain.store.results.stages import Stages
from raytrain.store.runs import Runs
from raytrain.store.searching import Searching
from raytrain.store.sweeps import Sweeps
from raytrain.store.tokens import TokenOrders
from raytrain.store.views import RunViews
from raytrain.utils.sqlite import Database


class Store:
    def __init__(self, path: Path) -> None:
        self._db = db = Database(path, MIGRATIONS)
        self.transaction = db.transaction
        self.snapshot = db.snapshot
        self.history = History(db)
        self.curves = Curves(db)
        self.stages = Stages(db, self.curves)
        self.counters = Counters(db)
        self.notices = Notices(db)
        self.runs = Runs(db, self.history, self.counters, self.notices)
        self.attempts = Attempts(db, self.runs, self.history, self.curves, self.counters)
        self.sweeps = Sweeps(db)
        self.scores = ScoreStore(db)
        self.keepers = Keepers(db, self.history, self.curves, self.stages)
        self.dependencies = Dependencies(db)
        self.command_outputs = CommandOutputs(db)
        self.command_records = CommandRecords(db)
        self.requests = Requests(db)
        self.queue = Queue(db)
        self.views = RunViews(db, self.history)
        self.searching = Searching(db, self.views)
        self.tokens = TokenOrders(db)
        self.users = Users(db)
        self.credentials = Credentials(db)
        self.uploads = Uploads(db)
        self.archiving = Archiving(db)
        self.extracts = Extracts(db)
        self.invitations = Invitations(db, self.archiving)
        self.identities = Identities(db, self.archiving)
        self.publications = Publications(db, self.history)
        self.cluster = Cluster(db)
        self.proofs = Proofs(db)
        self.gangs = Gangs(db)

    def run_ids_of(self, references: Sequence[str], asker: str | None) -> list[str]:
        """A sweep stands for its members."""
        ids: list[str] = []
        for reference in references:
            try:
                ids += self.sweeps.members(self.sweeps.resolve(reference, asker))
            except NotFound:
                ids.append(self.runs.resolve(reference, asker))
        return list(dict.fromkeys(ids))

    def revision(self) -> int:
        return int(self._db.value("SELECT number FROM revision"))
