"""What stands in for the parts of W&B that Milepost lacks."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, Self

from milepost.observers.outlets.sacred.omissions import Omissions

omissions = Omissions()  # Each is named once in a process, however many runs it has.


def say_unsupported(what: str) -> None:
    omissions.warn(what, f"{what} is not supported, and does nothing")


def stand_in(owner: str, name: str) -> "Unsupported":
    """For a `__getattr__`. Tools probe for private names, and must not find them."""
    if name.startswith("_"):
        raise AttributeError(f"{owner} has no attribute {name!r}")
    say_unsupported(f"{owner}.{name}")
    return Unsupported(f"{owner}.{name}")


class Module(SimpleNamespace):
    """A part of W&B of which there are only the few names that scripts use."""

    def __getattr__(self, name: str) -> Any:
        return stand_in("wandb", name)


class Unsupported:
    """Whatever a script does with it gives it again, or nothing."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return f"<unsupported {self._name}>"

    def __getattr__(self, name: str) -> Self:
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def _itself(self, *arguments: Any, **options: Any) -> Self:
        return self

    __call__ = __getitem__ = __enter__ = __or__ = __ror__ = _itself
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _itself
    __lt__ = __le__ = __gt__ = __ge__ = _itself  # Which is false.

    def __format__(self, specification: str) -> str:
        return repr(self)

    def __setitem__(self, key: Any, value: Any) -> None:
        return None

    def __exit__(self, *error: Any) -> None:
        return None

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __len__(self) -> int:
        return 0

    def __fspath__(self) -> str:
        return repr(self)  # So that the file which is then missing names the cause.

    def __instancecheck__(self, instance: Any) -> bool:
        return instance is self or (isinstance(instance, Unsupported) and instance._name == self._name)

    def __mro_entries__(self, bases: Any) -> tuple[type, ...]:
        return (Unsupported,)
