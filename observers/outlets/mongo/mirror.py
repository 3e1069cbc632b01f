"""Mirroring a live run from a background thread. The journal is the queue, so an outage costs no memory."""

import shlex
import threading
from contextlib import ExitStack
from pathlib import Path

from milepost.core.children import delaying_children
from milepost.core.store.upkeep.known_mirrors import note_mirror
from milepost.observers.outlets.background import BackgroundMirror
from milepost.observers.outlets.mongo.address import Address

UPDATE_SECONDS = 2.0
EXIT_SECONDS = 5.0
_LAST_TRIES = 2


class Mirror(BackgroundMirror):
    """It starts at once, since even the driver is imported in the background."""

    def __init__(self, address: Address) -> None:
        super().__init__(address, "milepost-mirror")
        self.address = address
        self.id: int | None = None

    def _wait_for(self, thread: threading.Thread, path: Path) -> None:
        thread.join(EXIT_SECONDS)

    def _last_words(self, path: Path) -> str:
        if self._complete:
            return f"run {path.name!r} is in {self.address} with id {self.id}{self._but_for_damage}"
        command = shlex.join(["milepost", "sync", str(self.address), "--root", str(path.parent)])
        hidden = ""
        if self.address.has_hidden_parts:
            hidden = ", with the URL's credentials and options put back"
        return (
            f"MongoDB does not have all of run {path.name!r}, and the mirror waits at most {EXIT_SECONDS:g} s at exit. "
            f"The run folder has it. To send the rest{hidden}: {command}"
        )

    def _describe(self, error: Exception) -> str:
        return self.address.scrub(repr(error))

    def _follow(self, path: Path) -> None:
        run = None
        is_noted = False
        tries = _LAST_TRIES
        with ExitStack() as stack:
            while tries and not self._complete and not self._abandoned.is_set():
                last = self._closing.is_set()
                tries -= last
                try:
                    with delaying_children():
                        from milepost.observers.outlets.mongo.connection import connect, explained
                        from milepost.observers.outlets.mongo.sync import RunSync

                    if run is None:
                        database = connect(self.address)
                        stack.enter_context(database.client)
                        run = RunSync(path, database)
                    with explained(self.address):
                        self.id = run.sync()
                except Exception as error:
                    self._report(error)
                else:
                    self._complete = last
                    self._report(None)
                    self._name_damage(run.damage, path)
                    if last or not is_noted:
                        note_mirror(path, str(self.address))
                        is_noted = True
                self._closing.wait(UPDATE_SECONDS)
