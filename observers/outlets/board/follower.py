"""Keeping a database equal to all the runs under a root, while they train and new ones appear."""

from pathlib import Path

from milepost.core.errors import MilepostError
from milepost.core.notices import logger
from milepost.core.store.checkpoints.holding import LeavingError, holding_run
from milepost.core.store.folder import RunFolder
from milepost.core.store.root import own_run_names
from milepost.core.store.upkeep.known_mirrors import note_mirror, removed_runs
from milepost.observers.outlets.board.columns import Ranking, seed_metrics
from milepost.observers.outlets.mongo.address import Address
from milepost.observers.outlets.mongo.connection import Store, explained
from milepost.observers.outlets.mongo.keeper import DatabaseKeeper
from milepost.observers.outlets.mongo.sync import RunSync


class Follower:
    """A run's own trouble is reported once, and holds up no other run."""

    def __init__(self, root: Path, database: Store, address: Address, ranking: Ranking, *, is_own: bool) -> None:
        """`is_own` says that the board has started the database, so that no other command can reach it."""
        self._is_own = is_own
        self._root = root
        self._database = database
        self._address = address
        self._ranking = ranking
        self._runs: dict[tuple[str, str], RunSync] = {}
        self._reported: dict[str, str] = {}

    def sync(self) -> None:
        """Send what is new. Raises `DatabaseError`, after which it can be called again."""
        present = {}
        with explained(self._address):
            if self._is_own:
                self._follow_removals()
            for name in own_run_names(self._root):
                path = self._root / name
                try:
                    key = (name, RunFolder(path).manifest().uid)  # A deleted run's name may be used again.
                    present[key] = self._runs.get(key) or RunSync(path, self._database)
                    with holding_run(path, may_lease=False):
                        present[key].sync()
                    if not self._is_own and key not in self._runs:
                        note_mirror(path, str(self._address))
                    if present[key].damage:
                        self._report(name, "; ".join(present[key].damage[:3]))
                except LeavingError:
                    continue
                except (MilepostError, OSError) as error:
                    self._report(name, str(error))
                except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
                    self._report(name, f"{path} has a malformed record: {error!r}")
            self._runs = present
            seed_metrics(self._database, self._ranking)

    def _follow_removals(self) -> None:
        keeper = DatabaseKeeper(self._address, self._database)
        for removed in removed_runs(self._root):
            for copy in keeper.without_folder(removed["uid"]):
                copy.remove()

    def _report(self, name: str, problem: str) -> None:
        if self._reported.get(name) != problem:
            self._reported[name] = problem
            logger.warning(f"run {name!r}: {problem}")
