"""An attempt's saves as callbacks see them."""

from pathlib import Path
from typing import Any

from milepost.core.rng import private_rng
from milepost.core.training.hooks.callback_dict import CallbackDict
from milepost.core.training.method import Method


class SaveHooks:
    """Passes saves on to the callbacks. How often they come must not move the random generators."""

    def __init__(self, callbacks: CallbackDict, model: Method) -> None:
        self._callbacks = callbacks
        self._model = model
        self._is_closed = False

    def before_copy(self, step: int) -> None:
        self._call("on_save_checkpoint_start", iteration=step)

    def after_copy(self, step: int) -> None:
        self._call("on_save_checkpoint_end", iteration=step)

    def after_commit(self, step: int, path: Path) -> None:
        self._call("on_save_checkpoint_success", iteration=step, path=str(path))

    def close(self) -> None:
        """No hook may follow `on_app_end`, though the attempt may still finish a save as it closes."""
        self._is_closed = True

    def _call(self, hook: str, **keywords: Any) -> None:
        if not self._is_closed:
            with private_rng():
                self._callbacks.call(hook, self._model, **keywords)
