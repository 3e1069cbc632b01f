"""Averaging replicas' gradients while the step's last backward pass still runs.

Beyond two ranks, the bits of a sum depend on the bucket that carries it. So the buckets follow from the step's tensors
alone. Earlier steps decide only when and in which order they leave, which changes no bit.

torch's DistributedDataParallel is not used: it regroups its buckets after an attempt's first step, must see each
forward pass, would send the idle modules of an alternating method along, and knows no master weights.
"""

import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from milepost.core.ranks.group import Ranks

# The sizes of DistributedDataParallel's first bucket and of its others. Between them a step gets two: nothing is
# left to overlap the last one with, and each further one costs time of its own.
_LEAST_BYTES = 1 << 20
MOST_BYTES = 25 << 20


def in_buckets(tensors: Iterable[Tensor], limit: int) -> list[list[Tensor]]:
    """Runs of tensors of one dtype and device, each closed once it has `limit` bytes."""
    buckets = []
    filling: dict[Any, list[Tensor]] = defaultdict(list)
    sizes: dict[Any, int] = defaultdict(int)
    for tensor in tensors:
        kind = tensor.dtype, tensor.device
        filling[kind].append(tensor)
        sizes[kind] += tensor.nbytes
        if sizes[kind] >= limit:
            del sizes[kind]
            buckets.append(filling.pop(kind))
    return [*buckets, *filling.values()]


class Timing(NamedTuple):
    """What the earlier steps that updated the same modules have shown, and the memory that they left for reuse."""

    arrivals: list[int]  # The most that each tensor's gradient was added to in one pass: 0 if it is never used.
    order: list[int]  # The buckets, as they were last completed. It is the same on every rank.
    memories: list[torch.UntypedStorage | None]  # Those of the buckets on the host.


def _version_of(grad: Tensor | None) -> int:
    """It rises with each change in place."""
    return 0 if grad is None else grad._version


class _Bucket:
    def __init__(self, tensors: list[Tensor]) -> None:
        self.memory: torch.UntypedStorage | None = None
        # Odd sizes go last, so that the others' gradients stay aligned for CUDA's vectorised kernels.
        self.tensors = sorted(tensors, key=lambda tensor: tensor.nbytes % 16 != 0)
        self._sizes = [tensor.numel() for tensor in self.tensors]
        self.awaited = 0
        self.last_arrival = 0
        self._sent: list[tuple[Tensor | None, int]] = []
        self._transfer: tuple[Tensor, Any] | None = None

    @torch.no_grad()
    def send(self, group: Any, device: torch.device) -> None:
        """The gradients themselves stay as they are, so the bucket can be sent again."""
        grads = [tensor.grad for tensor in self.tensors]
        self._sent = [(grad, _version_of(grad)) for grad in grads]
        flat = self._blank()
        share = 1 / dist.get_world_size(group)
        for grad, part in zip(grads, flat.split(self._sizes), strict=True):
            if grad is None:
                part.zero_()
            else:  # One pass both copies and divides.
                torch.mul(grad.to_dense(), share, out=part.view(grad.shape))
        flat = flat.to(device)
        self._transfer = flat, dist.all_reduce(flat, group=group, async_op=True)

    def _blank(self) -> Tensor:
        """The host's memory is reused unless a tensor still refers to it, since fresh pages cost a tenth of a step."""
        first = self.tensors[0]
        size = sum(self._sizes) * first.itemsize
        memory = self.memory
        if memory is None or memory.nbytes() != size or torch._C._storage_Use_Count(memory._cdata) > 1:
            # Unlike `torch.empty`, this is not filled first under deterministic algorithms.
            memory = torch.UntypedStorage(size, device=first.device)
        if first.is_cpu:  # A GPU's allocator does that itself, and can lend the memory out meanwhile.
            self.memory = memory
        return first.new_empty(0).set_(memory)

    def is_outdated(self) -> bool:
        return any(
            tensor.grad is not grad or _version_of(grad) != version
            for tensor, (grad, version) in zip(self.tensors, self._sent, strict=True)
        )

    @torch.no_grad()
    def receive(self, used: set[int]) -> None:
        """Give the average to the tensors whose ids are in `used`."""
        assert self._transfer is not None
        flat, work = self._transfer
        work.wait()  # With NCCL it is the stream that waits, and not the host.
        parts = flat.to(self.tensors[0].device).split(self._sizes)
        for tensor, part in zip(self.tensors, parts, strict=True):
            if id(tensor) not in used:
                continue
            if tensor.is_contiguous():
                tensor.grad = part.as_strided(tensor.shape, tensor.stride())
            else:  # A fused optimizer needs a gradient to have its parameter's strides.
                tensor.grad = torch.empty_like(tensor).copy_(part.view(tensor.shape))


class Averaging:
    """One step's gradients on their way. A gradient that only some ranks have counts as 0 on the others.

    Every rank sends every bucket, in the same order, each as soon as it expects nothing more for it. If a gradient
    changes after all, as under reentrant checkpointing, its bucket is sent a second time.
    """

    def __init__(
        self, tensors: Sequence[Tensor], earlier: Timing | None, ranks: Ranks, group: Any, device: torch.device
    ) -> None:
        self.tensors = tensors
        self._ranks = ranks
        self._group = group
        self._device = device
        limit = min(max(sum(tensor.nbytes for tensor in tensors) // 2, _LEAST_BYTES), MOST_BYTES)
        self._buckets = [_Bucket(bucket) for bucket in in_buckets(reversed(tensors), limit)]
        self._bucket_of = {id(tensor): bucket for bucket in self._buckets for tensor in bucket.tensors}

        if earlier is None or (len(earlier.arrivals), len(earlier.order)) != (len(tensors), len(self._buckets)):
            self._most_arrivals = [0] * len(tensors)
            earlier = Timing([1] * len(tensors), list(range(len(self._buckets))), [])
        else:
            self._most_arrivals = earlier.arrivals
        for bucket, memory in zip(self._buckets, earlier.memories, strict=False):
            bucket.memory = memory
        self._expected = dict(zip(map(id, tensors), earlier.arrivals, strict=True))
        for key, count in self._expected.items():
            self._bucket_of[key].awaited += count
        self._unsent = [self._buckets[number] for number in reversed(earlier.order)]

        self._arrivals = dict.fromkeys(self._expected, 0)
        self._clock = 0
        self._streams: set[torch.cuda.Stream] = set()
        self._lock = threading.Lock()  # Autograd has a thread for each device.

    def arrive(self, tensor: Tensor) -> None:
        """The last backward pass has added to this tensor's gradient."""
        key = id(tensor)
        bucket = self._bucket_of[key]
        with self._lock:
            if tensor.is_cuda:
                self._streams.add(torch.cuda.current_stream(tensor.device))
            self._clock += 1
            bucket.last_arrival = self._clock
            self._arrivals[key] += 1
            if self._arrivals[key] <= self._expected[key]:
                bucket.awaited -= 1
            while self._unsent and not self._unsent[-1].awaited:
                self._join_streams()
                self._unsent.pop().send(self._group, self._device)

    def finish(self) -> Timing:
        """Collective. Leaves the averages in `grad`, which stays None where no rank has a gradient."""
        while self._unsent:
            self._unsent.pop().send(self._group, self._device)
        # Only facts that the host knows, so that agreeing on them waits for no device.
        facts = iter(
            self._ranks.highest(
                *(tensor.grad is not None for tensor in self.tensors),
                *(bucket.is_outdated() for bucket in self._buckets),
                *(bucket.last_arrival for bucket in self._buckets),
            )
        )
        used = {id(tensor) for tensor in self.tensors if next(facts)}
        outdated = [bucket for bucket in self._buckets if next(facts)]
        completed = list(facts)
        for bucket in outdated:
            bucket.send(self._group, self._device)
        order = sorted(range(len(completed)), key=completed.__getitem__)
        for number in order:
            self._buckets[number].receive(used)
        arrivals = list(map(max, self._most_arrivals, self._arrivals.values()))
        return Timing(arrivals, order, [bucket.memory for bucket in self._buckets])

    def _join_streams(self) -> None:
        """A gradient is made on the stream of its forward pass, and a method may have used several."""
        if len(self._streams) > 1:
            for stream in self._streams:
                torch.cuda.current_stream(self._device).wait_stream(stream)
