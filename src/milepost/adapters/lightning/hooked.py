"""The state of the objects that have hooks: the module beside its weights, the data module, and the callbacks."""

import copy
import time
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, IterableDataset, Sampler

from milepost.adapters.attributes import Attributes, by_class_name
from milepost.adapters.lightning.packages import callbacks_of_kind, part_of
from milepost.adapters.lightning.progress import as_in_epoch
from milepost.adapters.lightning.settings import validation_seconds
from milepost.core.checkpoint.encode import is_storable
from milepost.core.checkpoint.extras import accumulated, is_torchmetrics, restore_accumulated

_WATCHING = ("ProgressBar", "ModelSummary", "LearningRateMonitor", "DeviceStatsMonitor")
_GIVEN_BY_LIGHTNING = ("log", "log_dict", "trainer", "_hparams", "_hparams_initial")
_STREAMS = (IterableDataset, DataLoader, Sampler)
_OF_SWA = ("_initialized", "_swa_scheduler", "_average_model", "_scheduler_state", "_init_n_averaged", "momenta")


class Hooked:
    """All that Lightning's own checkpoint would hold of one object, and the attributes that it would leave out.

    `elsewhere` has the objects that are saved under names of their own.
    """

    def __init__(self, trainer: Any, target: Any, elsewhere: Collection[Any], ignored: Collection[str] = ()) -> None:
        self.target = target
        self._trainer = trainer
        self._is_module = target is trainer.lightning_module
        # Loaders and streams are saved by their passes. Loading them here too could shift the start of the next pass.
        streams = [name for name, one in vars(target).items() if isinstance(one, _STREAMS)]
        pl = part_of(trainer)
        has_own_state = type(target).state_dict not in (pl.Callback.state_dict, pl.LightningDataModule.state_dict)
        self._attributes = Attributes(
            target,
            ignored={*_GIVEN_BY_LIGHTNING, *streams, *ignored},
            saved=elsewhere,
            saves_itself=(has_own_state and not self._is_module) or self._hook("on_save_checkpoint") is not None,
        )

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {
            "attributes": self._attributes.state_dict(),
            "metrics": {name: accumulated(metric) for name, metric in self._metrics().items()},
        }
        if not self._is_module:
            state["own"] = self.target.state_dict()
        state["checkpoint"] = {key: value for key, value in self._added_to_checkpoint().items() if is_storable(value)}
        return {kind: values for kind, values in state.items() if values}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        attributes = state.get("attributes", {})
        self._attributes.load_state_dict(attributes)
        for name, metric in self._metrics().items():
            if name in state.get("metrics", ()):
                restore_accumulated(metric, state["metrics"][name])
        self._load_added(state.get("checkpoint", {}))
        if "own" in state:
            self.target.load_state_dict(state["own"])
        # Any further attribute that the two loads have set only holds their input for later, and is no state.
        self._attributes.ignore(self._attributes.state_dict().keys() - attributes.keys())

    def _metrics(self) -> dict[str, Any]:
        """Those of torchmetrics leave their sums out of their state. The module's are saved with its weights."""
        if self._is_module:
            return {}
        held = {name: one for name, one in vars(self.target).items() if isinstance(one, nn.Module)}
        layers = (found for name, one in held.items() for found in one.named_modules(prefix=name))
        return {name: layer for name, layer in layers if is_torchmetrics(layer)}

    def _hook(self, name: str) -> Callable[[dict[str, Any]], None] | None:
        """None unless a subclass has given it a body."""
        trainer = self._trainer
        pl = part_of(trainer)
        if not isinstance(self.target, pl.LightningModule | pl.Callback):
            return None
        hook = getattr(self.target, name)
        base = pl.LightningModule if self._is_module else pl.Callback
        if getattr(hook, "__func__", None) is getattr(base, name):
            return None
        if self._is_module:
            return hook
        return partial(hook, trainer, trainer.lightning_module)

    def _added_to_checkpoint(self) -> dict[tuple[str, ...], Any]:
        """The entries that `on_save_checkpoint` adds or replaces, also within one such as `state_dict`."""
        hook = self._hook("on_save_checkpoint")
        if hook is None:
            return {}
        checkpoint = _outline_of_checkpoint(self._trainer)
        given = dict(checkpoint)
        inner = {key: dict(value) for key, value in given.items() if isinstance(value, dict)}
        hook(checkpoint)
        added: dict[tuple[str, ...], Any] = {}
        for key, value in checkpoint.items():
            if given.get(key, self) is not value:
                added[(key,)] = value
            elif key in inner:
                added |= {(key, name): one for name, one in value.items() if inner[key].get(name, self) is not one}
        return added

    def _load_added(self, saved: Mapping[tuple[str, ...], Any]) -> None:
        hook = self._hook("on_load_checkpoint")
        if hook is None:
            return
        checkpoint = _outline_of_checkpoint(self._trainer)
        # What cannot be stored is as it would be saved now.
        for (*outer, key), value in {**self._added_to_checkpoint(), **saved}.items():
            if outer:
                checkpoint[outer[0]][key] = value
            else:
                checkpoint[key] = value
        hook(checkpoint)


def _outline_of_checkpoint(trainer: Any) -> dict[str, Any]:
    """Lightning's own way to one would call every object's hooks at once, and wait for the other ranks."""
    module = trainer.lightning_module
    return {
        "epoch": trainer.current_epoch,
        "global_step": trainer.global_step,
        "pytorch-lightning_version": part_of(trainer).__version__,
        "state_dict": module.state_dict(),
        "loops": {"fit_loop": trainer.fit_loop.state_dict()},
        "callbacks": {one.state_key: one.state_dict() for one in trainer.callbacks},
        "optimizer_states": [one.state_dict() for one in trainer.optimizers],
        "lr_schedulers": [one.scheduler.state_dict() for one in trainer.lr_scheduler_configs],
        "hyper_parameters": dict(module.hparams),
    }


def copy_of(state: Any) -> Any:
    return copy.deepcopy(tree_map_only(Tensor, Tensor.detach, state))


class Averaging(Hooked):
    """StochasticWeightAveraging takes up a loaded state only in an epoch of averaging, which its last need not be."""

    def __init__(self, trainer: Any, target: Any, elsewhere: Collection[Any]) -> None:
        super().__init__(trainer, target, elsewhere, ignored=_OF_SWA)

    def state_dict(self) -> dict[str, Any]:
        layers = self._trainer.lightning_module.named_modules()
        momenta = {name: self.target.momenta[layer] for name, layer in layers if layer in self.target.momenta}
        return {**super().state_dict(), "momenta": momenta}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        swa = self.target
        module = self._trainer.lightning_module
        swa.momenta = {module.get_submodule(name): momentum for name, momentum in state.get("momenta", {}).items()}
        if swa._scheduler_state is not None and not swa._initialized:
            # It has averaged in that epoch, so it only makes its scheduler.
            with as_in_epoch(self._trainer, swa.swa_start):
                swa.on_train_epoch_start(self._trainer, module)


class AveragedWeights:
    """The module's `state_dict` as a callback averages it, for `milepost export`. A resume has no use for it.

    The module itself gets the average only in `on_train_end`, which comes after the last checkpoint.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        for callback in callbacks_of_kind(trainer, "WeightAveraging"):  # Validation scores this average too.
            return callback._average_model.module.state_dict()
        for swa in callbacks_of_kind(trainer, "StochasticWeightAveraging"):
            # As its `on_train_end` decides. With batch norms, one more epoch follows, which has the average already.
            is_due = trainer.current_epoch - 1 == swa.swa_end or swa._max_epochs == -1
            if is_due and swa._latest_update_epoch >= 0:
                weights = trainer.lightning_module.state_dict()
                for name, parameter in swa._average_model.named_parameters(remove_duplicate=False):
                    weights[name] = parameter.detach()
                return weights
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The callback restores its average from its own state."""


class Throughput:
    """ThroughputMonitor logs how many batches and samples it has seen, and keeps those by members of an enum."""

    def __init__(self, target: Any) -> None:
        self._counts = {name: one for name, one in vars(target).items() if name in ("_batches", "_samples", "_lengths")}

    def state_dict(self) -> dict[str, Any]:
        return {name: counts["train"] for name, counts in self._counts.items() if "train" in counts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in state.keys() & self._counts.keys():
            self._counts[name]["train"] = state[name]


class Callbacks:
    """Each is known by its class. A resume may add or drop some, and those that only watch have no state here."""

    def __init__(self, trainer: Any, elsewhere: Collection[Any]) -> None:
        self._each: dict[str, Hooked | Throughput] = {}
        for name, one in by_class_name(trainer.callbacks).items():
            if one in callbacks_of_kind(trainer, "StochasticWeightAveraging"):
                self._each[name] = Averaging(trainer, one, elsewhere)
            elif one in callbacks_of_kind(trainer, "ThroughputMonitor"):
                self._each[name] = Throughput(one)
            elif one not in callbacks_of_kind(trainer, *_WATCHING, "ModelCheckpoint", "Timer"):
                self._each[name] = Hooked(trainer, one, elsewhere)

    def state_dict(self) -> dict[str, Any]:
        states = {name: one.state_dict() for name, one in self._each.items()}
        return {name: state for name, state in states.items() if state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, one in self._each.items():
            one.load_state_dict(state.get(name, {}))


class PathsAndClocks:
    """What differs between two runs that train alike, and so is no part of the state. A fork starts these afresh."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._timers = by_class_name(callbacks_of_kind(trainer, "Timer"))
        # Not its `load_state_dict`, which forgets the best scores when the logger's version has moved its folder.
        self._savers = {
            name: Attributes(one, ignored=(*_GIVEN_BY_LIGHTNING, "_last_time_checked"))
            for name, one in by_class_name(callbacks_of_kind(trainer, "ModelCheckpoint")).items()
        }

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {name: one.state_dict() for name, one in (self._timers | self._savers).items()}
        if validation_seconds(self._trainer) is not None:  # Or a job that is often requeued would never validate.
            state["since validation"] = time.monotonic() - self._trainer._last_val_time
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, one in (self._timers | self._savers).items():
            if name in state:
                one.load_state_dict(state[name])
        if "since validation" in state:
            self._trainer._last_val_time = time.monotonic() - state["since validation"]
