"""What a launch gets from its bucket before any rank looks at a run folder."""

from pathlib import Path

from milepost.core.errors import UsageError
from milepost.core.notices import logger
from milepost.core.ranks.group import current_ranks
from milepost.core.store.folder import RunFolder
from milepost.core.store.names import check_run_name
from milepost.core.store.references import LATEST, parse_reference
from milepost.observers.outlets.bucket.client import Bucket, BucketError
from milepost.observers.outlets.bucket.download import download
from milepost.observers.outlets.bucket.index import read_index


class Restorer:
    """Serves one launch. Every rank makes the same calls, and the first one does the work."""

    def __init__(self, bucket: Bucket) -> None:
        self.bucket = bucket
        self._found: dict[tuple[Path, str, bool], bool] = {}

    def run(self, root: Path, name: str, selector: str = LATEST, *, snapshots: bool = False) -> bool:
        """Make the run in `root` as new as the bucket's. Returns whether it has a checkpoint.

        One that has none yet still needs what it starts from, such as its teacher.
        """
        folder = RunFolder(root / check_run_name(name))
        key = folder.path, selector, snapshots
        if key not in self._found:
            self._found[key] = current_ranks().once(lambda: self._restore(folder, selector, snapshots))
            self._found[folder.path, LATEST, False] = self._found[key]  # Every fetch includes that.
        return self._found[key]

    def reference(self, root: Path, text: str, *, selector: str | None = None, snapshots: bool = False) -> None:
        """The run that `RUN`, `RUN@STEP` or `RUN@best` names. A path is no matter for the bucket."""
        try:
            name, named = parse_reference(text)
            check_run_name(name)
        except UsageError:
            return
        if current_ranks().once(lambda: RunFolder(root / name).exists() or not Path(text).is_file()):
            self.run(root, name, selector or named, snapshots=snapshots)

    def _restore(self, folder: RunFolder, selector: str, snapshots: bool) -> bool:
        try:
            index = read_index(self.bucket, folder.name)
        except BucketError as error:
            if not folder.exists():
                raise BucketError(
                    f"{error}. Run {folder.name!r} is not on this machine and may be in the bucket, so nothing was "
                    "started. To start it afresh, launch without the bucket"
                ) from None
            logger.warning(f"{error}. Run {folder.name!r} goes on from this machine's copy")
            return bool(folder.all_checkpoints())
        if index is not None:
            download(self.bucket, index, folder.path.parent, selector, snapshots=snapshots)
        return bool(folder.all_checkpoints())
