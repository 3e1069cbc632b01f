"""Jobs that only one of a trainer's callbacks may do."""

from milepost.core.training.hooks.callback import Callback


def claim(callback: Callback, role: str) -> bool:
    """Whether `callback` has the role, which goes to the first that asks. One without a trainer has every role."""
    return _holders(callback).setdefault(role, callback) is callback


def release(callback: Callback) -> None:
    """Give up all roles, so that the trainer can run again with other callbacks."""
    holders = _holders(callback)
    for role in [role for role, holder in holders.items() if holder is callback]:
        del holders[role]


def _holders(callback: Callback) -> dict[str, Callback]:
    if callback.trainer is None:
        return {}
    return vars(callback.trainer).setdefault("_callback_roles", {})
