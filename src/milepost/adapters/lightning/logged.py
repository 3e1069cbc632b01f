"""What `self.log` has summed up in this epoch, and the last values, which schedulers and callbacks read.

Lightning's own checkpoints hold none of it, and it has no public name.
"""

import builtins
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed import distributed_c10d

from milepost.adapters.lightning.packages import part_of
from milepost.adapters.lightning.pickling import reduced_to

_TABLES = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
_PLACE_IN_EPOCH = ("_current_fx", "_first_loop_iter")  # By these, `self.log` decides to start its sums afresh.
_SUMS = ("value", "cumulated_batch_size", "_forward_cache", "_computed", "_update_count", "has_reset")


class Logged:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._connector = trainer._logger_connector
        self._results = trainer.fit_loop.epoch_loop._results  # Those of validation are reset as each one ends.
        self._classes = part_of(trainer, "trainer.connectors.logger_connector.result")

    def state_dict(self) -> dict[str, Any]:
        connector = vars(self._connector)
        state = {key: connector[key] for key in _PLACE_IN_EPOCH}
        for table in _TABLES:
            state[table] = {name: _stored(name, value) for name, value in connector[table].items()}
        state["sums"] = {key: self._describe(result) for key, result in self._results.items()}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        connector = vars(self._connector)
        connector.update({key: state[key] for key in _PLACE_IN_EPOCH})
        for table in _TABLES:
            connector[table] = {name: self._loaded(value) for name, value in state[table].items()}
        self._results.clear()
        self._results.update({key: self._rebuild(saved) for key, saved in state["sums"].items()})

    def _describe(self, result: Any) -> dict[str, Any]:
        meta = result.meta
        options = {field.name: getattr(meta, field.name) for field in dataclasses.fields(meta)}
        sync = options.pop("_sync")
        options["reduce_fx"] = (meta.reduce_fx.__module__ == "builtins", meta.reduce_fx.__name__)
        # A logged object of torchmetrics is part of the module, and is saved with that.
        sums = [key for key in _SUMS if key in vars(result) and (result.is_tensor or key != "value")]
        return {
            "options": options,
            "sync": (sync.should, sync.rank_zero_only, getattr(sync.group, "group_name", None)),
            "is tensor": result.is_tensor,
            "sums": {key: _stored(meta.name, vars(result)[key]) for key in sums},
        }

    def _rebuild(self, saved: Mapping[str, Any]) -> Any:
        class Yielding(self._classes._Metadata):  # type: ignore[name-defined]
            """Lightning refuses a `self.log` whose options differ from the last. They may, as on other devices."""

            def __ne__(self, next_options: Any) -> bool:
                result.meta = next_options
                return next_options.reduce_fx is not self.reduce_fx

            def __reduce__(self) -> Any:
                return reduced_to(Yielding.__bases__[0], self)

        is_builtin, reduction = saved["options"]["reduce_fx"]
        home = builtins if is_builtin else torch
        meta = Yielding(**{**saved["options"], "reduce_fx": getattr(home, reduction)})
        should, rank_zero_only, group = saved["sync"]
        if group is not None:
            group = distributed_c10d._resolve_process_group(group)
        meta.sync = self._classes._Sync(
            fn=self._trainer.strategy.reduce,
            _should=should,
            rank_zero_only=rank_zero_only,
            _group=group,
        )
        result = self._classes._ResultMetric(meta, saved["is tensor"])
        vars(result).update({key: self._loaded(value) for key, value in saved["sums"].items()})
        if not result.is_tensor:
            result.value = self._trainer.lightning_module.get_submodule(meta.metric_attribute)
        return result

    def _loaded(self, stored: tuple[dict[str, Any], torch.dtype | None]) -> Any:
        named, dtype = stored
        [value] = named.values()
        if dtype is None:
            return value
        return torch.tensor(value, dtype=dtype, device=self._trainer.strategy.root_device)


def _stored(name: str, value: Any) -> tuple[dict[str, Any], torch.dtype | None]:
    """A number under the metric's name, by which `milepost diff` knows one that reads the clock."""
    if isinstance(value, Tensor):
        return {name: value.tolist()}, value.dtype
    return {name: value}, None
