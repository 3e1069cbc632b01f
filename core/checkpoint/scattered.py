"""Building a model of which each rank holds only a share, before FSDP has it.

A parameter is cut up among the ranks when its module registers it. Each operation on it gathers it, runs as it would
in one process, and cuts the first rank's result up again. So any initialisation gives the bits that it always gives,
which it would not on the meta device, and a rank never holds more than its share and the tensors of one operation.
"""

import copy
import ctypes
import itertools
import platform
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from milepost.core.errors import UsageError
from milepost.core.ranks.group import Ranks, current_ranks

aten = torch.ops.aten
_COPIES = (aten.clone.default, aten._to_copy.default)
_OVERWRITES = (aten.copy_, aten.fill_, aten.zero_, aten.uniform_, aten.normal_)
_LEAST_BYTES = 16 << 10  # Smaller tensors, such as biases, are not worth a collective.
_serial_numbers = itertools.count(1)


@contextmanager
def sharded_init() -> Iterator[None]:
    """Of each parameter that is made on the CPU within this block, a rank keeps only its share.

    Until a trainer has set the model up, all ranks must then do the same to it. In one process this does nothing.
    """
    ranks = current_ranks()
    thread = threading.get_ident()

    def cut_up(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if threading.get_ident() == thread and _is_worth_cutting(parameter) and _is_sole_owner(parameter):
            _replace(parameter, scatter(parameter, ranks))

    if ranks.size == 1:
        yield
        return
    with nn.modules.module.register_module_parameter_registration_hook(cut_up):
        yield
    _agree(ranks)


def scatter(tensor: Tensor, ranks: Ranks) -> Tensor:
    """Collective. The first rank's values, of which this rank keeps a share. A small tensor stays as it is."""
    if ranks.size == 1 or not _is_worth_cutting(tensor):
        return tensor
    layout = torch.empty_like(tensor, device="meta")
    if layout.stride() != tensor.stride():
        tensor = tensor.detach().clone()  # It has gaps or overlaps.
    memory = _Memory(ranks, tensor.nbytes)
    memory.write(tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8))
    return Scattered(memory, layout)


def gather(tensor: Tensor, device: torch.device) -> None:
    """Collective, if `tensor` is scattered. It becomes an ordinary one on `device`, wherever it is referred to."""
    if isinstance(tensor, Scattered):
        memory = tensor.memory
        if memory.gathered is None:
            memory.gathered = memory.read()
        _replace(tensor, tensor.within(memory.gathered).to(device))


def require_in_step(tensors: Iterable[Tensor]) -> None:
    """Call this before another kind of collective, which a rank that is still busy with `tensors` would never join."""
    first = next((tensor for tensor in tensors if isinstance(tensor, Scattered)), None)
    if first is not None:
        _agree(first.memory.ranks)


class _Memory:
    """The bytes of a tensor and of its views, in equal shares."""

    def __init__(self, ranks: Ranks, size: int, share: Tensor | None = None) -> None:
        self.ranks = ranks
        self.size = size
        self._share_size = -(-size // ranks.size)
        self.share = share  # It is replaced and never changed, so copies may have it in common.
        self.gathered: Tensor | None = None  # For other tensors on this memory, which must stay tied to the first.
        self._number = next(_serial_numbers)

    def copy(self) -> "_Memory":
        return _Memory(self.ranks, self.size, self.share)

    def blank(self) -> Tensor:
        _return_freed_memory()
        return torch.empty(self._share_size * self.ranks.size, dtype=torch.uint8, device="cpu")

    def read(self) -> Tensor:
        assert self.share is not None
        _agree(self.ranks, self._number, self.size)
        data = self.blank()
        dist.all_gather(list(data.split(self._share_size)), self.share, _group_of(self.ranks))
        return data

    def write(self, data: Tensor) -> None:
        _agree(self.ranks, -self._number, self.size)
        _return_freed_memory()
        shares = None
        if self.ranks.first:
            if len(data) % self.ranks.size:
                data = nn.functional.pad(data, (0, self._share_size * self.ranks.size - len(data)))
            shares = list(data.split(self._share_size))
        self.share = torch.empty(self._share_size, dtype=torch.uint8, device="cpu")
        dist.scatter(self.share, shares, 0, _group_of(self.ranks))


class Scattered(Tensor):
    """Behaves as a tensor on the CPU, but any operation that needs its values is collective."""

    memory: _Memory

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, memory: _Memory, layout: Tensor) -> "Scattered":
        tensor = Tensor._make_wrapper_subclass(
            cls, layout.shape, layout.stride(), layout.storage_offset(), dtype=layout.dtype, device=torch.device("cpu")
        )
        tensor.memory = memory
        return tensor

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Scattered(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Scattered":
        twin = Scattered(self.memory.copy(), self)
        vars(twin).update(copy.deepcopy({key: one for key, one in vars(self).items() if key != "memory"}, memo))
        twin.requires_grad_(self.requires_grad)
        return twin

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """torch's own would take the value's shape and dtype, but leave the old bytes."""
        value = scatter(value, self.memory.ranks)
        if not isinstance(value, Scattered):
            _replace(self, value.detach())
            return
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self.memory = value.memory

    def fills_memory(self) -> bool:
        return self.nbytes == self.memory.size and 0 not in self.stride()

    def within(self, data: Tensor) -> Tensor:
        """The ordinary tensor that lies in `data` as this one does in its memory."""
        return data[: self.memory.size].view(self.dtype).as_strided(self.shape, self.stride(), self.storage_offset())

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if function is aten.set_.source_Tensor and _have_one_layout(*args):  # As when a parametrization is registered.
            args[0].copy_(args[1])
            return args[0]
        if torch.Tag.inplace_view in function.tags:
            raise UsageError(f"{function} cannot reshape a parameter that was made under sharded_init()")
        if function.is_view:
            memory = args[0].memory
            layout = args[0].within(torch.empty(memory.size, dtype=torch.uint8, device="meta"))
            return tree_map_only(Tensor, lambda view: cls(memory, view), function(layout, *args[1:], **kwargs))
        if function is aten._foreach_copy_.default:  # Or all of them would be whole at once.
            for target, source in zip(*args[:2], strict=True):
                target.copy_(source)
            return None
        if function is aten.copy_.default and _lie_alike(*args[:2]):  # As in loading a teacher or resetting an EMA.
            args[0].memory.share = args[1].memory.share
            return args[0]

        given = [one for one in tree_leaves((args, kwargs)) if isinstance(one, cls)]
        data = {}
        for one in given:
            if one.memory not in data:
                is_overwritten = function.overloadpacket in _OVERWRITES and one is args[0] and len(given) == 1
                if is_overwritten and one.fills_memory():
                    data[one.memory] = one.memory.blank()
                else:
                    data[one.memory] = one.memory.read()
        whole_args, whole_kwargs = tree_map_only(cls, lambda one: one.within(data[one.memory]), (args, kwargs))
        result = function(*whole_args, **whole_kwargs)
        for memory in dict.fromkeys(one.memory for one in _written(function, args, kwargs) if isinstance(one, cls)):
            memory.write(data[memory])
        if function in _COPIES:
            return scatter(result, given[0].memory.ranks)
        return result  # For an operation in place, torch returns the argument itself, whatever it gets from here.


def _agree(ranks: Ranks, action: int = 0, size: int = 0) -> None:
    """Or ranks that are out of step would wait for each other, or mix the bytes of different tensors."""
    extremes = torch.tensor([action, size, -action, -size], device="cpu")
    dist.all_reduce(extremes, dist.ReduceOp.MAX, _group_of(ranks))
    if not extremes[:2].equal(-extremes[2:]):
        raise UsageError(
            "the ranks do different things to parameters that were made under sharded_init(), as a built-in "
            "experiment's are with trainer.fsdp. Until on_model_init_end is over, make, read and write them on "
            "every rank alike. The first rank's values count."
        )


def _return_freed_memory() -> None:
    """glibc keeps the holes that whole tensors leave between the shares, and they would add up to the model."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@cache
def _group_of(ranks: Ranks) -> Any:
    """One of its own, so that a rank that is out of step cannot take another collective's message for its share."""
    return dist.new_group(backend="gloo")


def _is_worth_cutting(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_quantized
    return is_plain and tensor.is_cpu and tensor.nbytes >= _LEAST_BYTES


def _is_sole_owner(parameter: Any) -> bool:
    """Whether no other tensor has its memory. A write through that would be lost."""
    storage = parameter.untyped_storage()  # This is the second user.
    return torch._C._storage_Use_Count(storage._cdata) == 2 and parameter._use_count() == 1


def _lie_alike(target: Tensor, source: Tensor) -> bool:
    """Whether each rank's share of the one is to be its share of the other."""
    if not all(isinstance(one, Scattered) and one.fills_memory() for one in (target, source)):
        return False
    return _have_one_layout(target, source)


def _have_one_layout(one: Tensor, other: Tensor) -> bool:
    return (one.dtype, one.shape, one.stride()) == (other.dtype, other.shape, other.stride())


def _written(function: Any, args: Any, kwargs: Any) -> list[Any]:
    arguments = function._schema.arguments
    values = {**dict(zip((one.name for one in arguments), args, strict=False)), **kwargs}
    return tree_leaves([values.get(one.name) for one in arguments if one.alias_info and one.alias_info.is_write])


def _replace(tensor: Tensor, value: Tensor) -> None:
    """Turn the very object into `value`, as `torch.utils.swap_tensors` does. That refuses an LSTM's weights."""
    attributes = vars(tensor)
    is_parameter = isinstance(tensor, nn.Parameter)
    value = value.detach().requires_grad_(tensor.requires_grad)
    torch._C._swap_tensor_impl(tensor, value)
    if isinstance(value, Scattered):
        tensor.__class__ = Scattered
        attributes.update(memory=value.memory, _is_param=is_parameter)  # The flag by which `isinstance` goes.
    else:
        tensor.__class__ = nn.Parameter if is_parameter else Tensor
        del attributes["memory"]
        attributes.pop("_is_param", None)
