"""Where training and validation stand in their data, and the way back there."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from milepost.adapters.lightning.data_settings import DataSettings
from milepost.adapters.lightning.hooked import Hooked, copy_of
from milepost.adapters.lightning.loaders import Loaders
from milepost.adapters.lightning.pickling import Wraps
from milepost.adapters.lightning.progress import as_in_epoch
from milepost.adapters.plain_values import closed, opened
from milepost.core.errors import UsageError
from milepost.core.rng import capture_rng, private_rng, restore_rng

_MADE_WITH_LOADERS = ("_combined_loader", "_data_fetcher", "max_batches", "_max_batches")


class Source:
    """A loop's `train_dataloader()` or `val_dataloader()`, which it may call again in any epoch.

    A resume repeats the last such call, with the epoch, the random numbers and the state that it had then.
    """

    def __init__(self, trainer: Any, loop: Any, loaders: Loaders, wraps: Wraps, epoch_attribute: str) -> None:
        self.loaders = loaders
        self.owners: list[Hooked] = []  # Empty in set-up code, whose calls every launch makes by itself.
        self._trainer = trainer
        self._loop = loop
        self._epoch_attribute = epoch_attribute  # From it, the loop tells when the next call is due.
        self._last_call: dict[str, Any] | None = None
        self._after_set_up: dict[str, Any] = {}
        wraps.wrap(loop._data_source, "dataloader", self._note_call)

    def take_over(self) -> None:
        self.loaders.take_over(self._loop._combined_loader)

    def begin(self, owners: list[Hooked]) -> None:
        if not self.owners:
            self._after_set_up = {name: one for name, one in vars(self._loop).items() if name in _MADE_WITH_LOADERS}
        self.owners = owners

    def put_back(self) -> None:
        """For a guard that goes back: the loaders that set-up has left, as it has left them."""
        vars(self._loop).update(self._after_set_up)
        self.loaders.put_back()
        self.take_over()

    def state_dict(self) -> dict[str, Any]:
        return {
            "loaders": self.loaders.state_dict(),
            "last call": self._last_call,
            "loaded in": getattr(self._loop, self._epoch_attribute),
        }

    def load_state_dict(self, saved: Mapping[str, Any], *, is_fork: bool) -> None:
        if saved["last call"] is not None:
            self._repeat(saved["last call"])
        self._last_call = saved["last call"]
        setattr(self._loop, self._epoch_attribute, saved["loaded in"])
        self.loaders.load_state_dict(saved["loaders"], is_fork=is_fork)

    @property
    def _owner(self) -> Hooked | None:
        return next((one for one in self.owners if one.target is self._loop._data_source.instance), None)

    def _copy_owners_state(self) -> Any:
        owner = self._owner
        if owner is None:
            return None
        return copy_of(owner.state_dict())

    def _note_call(self, plain: Callable[[], Any]) -> Any:
        if self.owners:
            state = self._copy_owners_state()
            self._last_call = {"epoch": self._trainer.current_epoch, "rng": capture_rng(), "owner": state}
        return plain()

    def _repeat(self, call: Mapping[str, Any]) -> None:
        owner = self._owner
        now = self._copy_owners_state()
        with private_rng(), as_in_epoch(self._trainer, call["epoch"]):
            if owner is not None:
                owner.load_state_dict(copy_of(call["owner"] or {}))
            restore_rng(call["rng"])
            self._loop._combined_loader = None
            self._loop.setup_data()
            if owner is not None and now is not None:
                owner.load_state_dict(now)


class Feeding:
    def __init__(self, trainer: Any, objects: Mapping[Any, Any], wraps: Wraps) -> None:
        self._trainer = trainer
        fit_loop = trainer.fit_loop
        val_loop = fit_loop.epoch_loop.val_loop
        loaders = partial(Loaders, trainer, objects, wraps)
        self.training = Source(trainer, fit_loop, loaders(is_training=True), wraps, "_last_train_dl_reload_epoch")
        self.validation = Source(trainer, val_loop, loaders(is_training=False), wraps, "_last_val_dl_reload_epoch")
        self.settings = DataSettings(self._each_loader)
        self._saved: Mapping[str, Any] | None = None  # Until the training's passes are back at their batch.
        self._val_check_batch = None  # As set-up has left it.
        # `setup_data` makes the training loaders and begins to read them. Only this is called in between.
        wraps.wrap(fit_loop, "_load_combined_loader_states", lambda plain: self.training.take_over())
        wraps.wrap(fit_loop, "setup_data", self._set_up_training)
        wraps.wrap(val_loop, "setup_data", self._set_up_validation)
        wraps.wrap(val_loop, "run", self._validate)

    def rehearse(self) -> None:
        self.training.loaders.rehearsing = True
        self.validation.loaders.rehearsing = True

    def begin(self, owners: list[Hooked], saved: Mapping[str, Any] | None, *, is_fork: bool) -> None:
        if not self.training.owners:
            self._val_check_batch = self._trainer.val_check_batch
        for name, source in (("training", self.training), ("validation", self.validation)):
            source.begin(owners)
            if saved is not None:
                source.load_state_dict(saved[name], is_fork=is_fork)
        self._saved = saved

    def put_back(self) -> None:
        self.settings.put_back()
        self.training.put_back()
        self.validation.put_back()
        self._trainer.val_check_batch = self._val_check_batch

    def state_dict(self) -> Mapping[str, Any]:
        if self._saved is not None:
            return self._saved
        state = {"training": self.training.state_dict(), "validation": self.validation.state_dict()}
        fetcher = self._fetcher
        try:
            ahead = opened(fetcher.batches)
        except TypeError as error:
            raise UsageError(
                f"Lightning reads one batch ahead of a loader without a length, and no checkpoint can hold it: {error} "
                "Or give the data set a length, or the trainer a number as limit_train_batches"
            ) from error
        # `_consumed` says which of several loaders have started over. When all have, the epoch ends.
        cycled = getattr(fetcher.combined_loader._iterator, "_consumed", [])
        return {**state, "ahead": ahead, "fetched": fetcher.fetched, "cycled": list(cycled)}

    def leave_checkpoint(self) -> None:
        """For a checkpoint from between two epochs. Lightning takes the pass of epoch 0 for begun."""
        if self._saved is not None and self._trainer.current_epoch == 0:
            iter(self._fetcher)
        self._saved = None

    @property
    def begins_early(self) -> bool:
        """Whether more than a seed depends on the first epoch's pass having begun before the hooks."""
        loaders = self._fetcher.combined_loader.flattened
        return self._fetcher.length is None or any(getattr(one, "num_workers", 0) for one in loaders)

    def reopen(self) -> None:
        """Take each pass back to its batch, and have Lightning's fetcher hold what it held."""
        assert self._saved is not None
        fetcher = self._fetcher
        with Wraps() as wraps:
            wraps.replace(fetcher, "prefetch_batches", 0)
            iter(fetcher)
        fetcher.batches = closed(self._saved["ahead"])
        fetcher.fetched = self._saved["fetched"]
        if fetcher.length is not None:
            done = self.training.loaders.batches_done
            if done is not None:
                fetcher.fetched = done
            fetcher.done = fetcher.fetched >= fetcher.length
        cycled = getattr(fetcher.combined_loader._iterator, "_consumed", [])
        if len(cycled) == len(self._saved["cycled"]):
            cycled[:] = self._saved["cycled"]
        self._saved = None

    @property
    def batches_done(self) -> int:
        return self._fetcher.fetched - len(self._fetcher.batches)

    @property
    def _fetcher(self) -> Any:
        return self._trainer.fit_loop._data_fetcher

    def _each_loader(self) -> dict[str, Any]:
        sources = {"training": self.training, "validation": self.validation}
        return {f"{name} {n}": one for name, source in sources.items() for n, one in enumerate(source.loaders.present)}

    def _set_up_training(self, plain: Callable[[], None]) -> None:
        plain()
        if self.training.loaders.rehearsing:
            self.training.loaders.end()

    def _set_up_validation(self, plain: Callable[[], None]) -> None:
        plain()
        self.validation.take_over()

    def _validate(self, plain: Callable[[], Any]) -> Any:
        outputs = plain()
        self.validation.loaders.end()
        return outputs
