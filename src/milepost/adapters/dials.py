"""The plain settings that hooks turn as training goes on, such as a dropout's `p` or the clipping of gradients."""

from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import nn

from milepost.adapters.attributes import as_first_seen
from milepost.core.store.volatile import is_clock_reading

_OF_LAYERS = (type(None), bool, float, str)  # Their integers often describe a cache, which a relaunch does not have.


class Dials:
    """Those that have changed since training began: on the model's layers, and in the `others` that hold settings.

    A hook that has turned one in an earlier step or epoch is not called for that again. `counts` is asked about
    each, with the name of its holder, its own, and its value.
    """

    def __init__(
        self,
        model: nn.Module,
        others: Mapping[str, MutableMapping[str, Any]],
        counts: Callable[[str, str, Any], bool],
    ) -> None:
        self._model = model
        self._others = others
        self._counts = counts
        self._first = as_first_seen(model, "dials", self._read)

    def state_dict(self) -> dict[str, dict[str, Any]]:
        changed = {}
        for holder, settings in self._read().items():
            first = self._first.get(holder, {})
            # By their text, so that NaN equals NaN.
            turned = {name: one for name, one in settings.items() if repr(one) != repr(first.get(name, self))}
            if turned:
                changed[holder] = turned
        return changed

    def load_state_dict(self, state_dict: Mapping[str, Mapping[str, Any]]) -> None:
        holders = self._holders()
        for holder, turned in self.state_dict().items():
            first = self._first.get(holder, {})
            holders[holder].update({name: first[name] for name in turned if name in first})
        for holder in state_dict.keys() & holders.keys():
            holders[holder].update(state_dict[holder])

    def _holders(self) -> dict[str, MutableMapping[str, Any]]:
        return {**self._others, **{f"model.{name}": vars(layer) for name, layer in self._model.named_modules()}}

    def _read(self) -> dict[str, dict[str, Any]]:
        found: dict[str, dict[str, Any]] = {}
        for holder, settings in self._holders().items():
            kinds = (*_OF_LAYERS, int) if holder in self._others else _OF_LAYERS
            found[holder] = {}
            for name, value in settings.items():
                is_plain = type(value) in kinds and _is_public(name) and not is_clock_reading(value)
                if is_plain and self._counts(holder, name, value):
                    found[holder][name] = value
        return found


def _is_public(name: Any) -> bool:
    return isinstance(name, str) and name != "training" and not name.startswith("_")
