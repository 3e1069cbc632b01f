"""`milepost.attach`: the way in for another framework's trainer."""

from collections.abc import Mapping
from typing import Any

from milepost._options import Options, checked_state
from milepost.adapters.attached_run import AttachedRun
from milepost.adapters.attachment import Attachment
from milepost.core.errors import UsageError


def attach(
    trainer: Any, name: str | None = None, config: Any = None, state: Mapping[str, Any] | None = None, **options: Any
) -> AttachedRun:
    """Make the next `train()` of a `transformers.Trainer`, or `fit()` of a `lightning.Trainer`, the run `name`.

    The same script again resumes the run.

    Args:
        trainer: The framework's trainer, before it trains.
        name: The run's name, as in `start`.
        config: Settings to record beside those that are found in the trainer.
        state: Objects to save beside those that are found in the trainer.
        **options: Any keyword of `start`. Here `store_once` is on unless you turn it off.
    """
    attachment = Attachment(name, config, checked_state(state), Options.checked({"store_once": True, **options}))
    ancestry = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(trainer).__mro__}
    if ("transformers", "Trainer") in ancestry:
        from milepost.adapters.transformers.adapter import attach_to
    elif {("lightning", "Trainer"), ("pytorch_lightning", "Trainer")} & ancestry:
        from milepost.adapters.lightning.adapter import attach_to
    else:
        raise UsageError(
            f"attach() takes a transformers.Trainer or a lightning.Trainer, not a {type(trainer).__name__}. "
            "For a loop of your own, use milepost.start"
        )
    attach_to(trainer, attachment)
    return AttachedRun(attachment)
