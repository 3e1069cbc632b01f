"""Data parallelism: a replica of each module on every rank, or a shard of it (FSDP2)."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from milepost.core.checkpoint.shards import is_sharded, spread_like
from milepost.core.errors import UsageError
from milepost.core.notices import logger
from milepost.core.ranks.group import Ranks
from milepost.core.training.config import TrainerConfig
from milepost.core.training.method import Method
from milepost.core.training.strategies.recompute import matching_blocks

_BUCKET_BYTES = 32 << 20


def parallelism(config: TrainerConfig, world_size: int) -> str | None:
    """`ddp`, `fsdp`, or None for one process."""
    if world_size > 1 and not (config.ddp or config.fsdp):
        raise UsageError(
            f"{world_size} ranks were launched. Add trainer.ddp=True or trainer.fsdp=True.",
            keys=["trainer.ddp", "trainer.fsdp"],
        )
    return None if world_size == 1 else "fsdp" if config.fsdp else "ddp"


class Parallel:
    """Keeps the ranks' weights in step.

    Replicas are averaged here and not by DistributedDataParallel, which would send the idle modules of an alternating
    method along, knows no master weights, and regroups its buckets after an attempt's first step. The order of a sum
    depends on the bucket, so a resumed run would have other bits.
    """

    def __init__(self, config: TrainerConfig, ranks: Ranks, device: torch.device) -> None:
        self.kind = parallelism(config, ranks.size)
        self._ranks, self._device = ranks, device
        self._sharded: dict[str, Any] = {}
        if (config.ddp or config.fsdp) and self.kind is None:
            logger.info("trainer.ddp and trainer.fsdp do nothing in one process. Launch with torchrun for more.")
        elif config.ddp and config.fsdp:
            logger.info("trainer.ddp and trainer.fsdp are both set, and FSDP is used. For DDP, add trainer.fsdp=False.")

    def spread(self, model: Method) -> list[str]:
        """Start every rank from the first one's weights, and shard them if that was asked for. Returns what it did."""
        if self.kind is None:
            return []
        for name, module in model.model_dict.items():
            if any(map(is_sharded, module.parameters())):  # By an earlier `run`, `validate` or `test`.
                self._sharded[name] = module
                continue
            masters = model.master_weights.get(name, {})
            for bucket in _buckets([*module.parameters(), *module.buffers(), *masters.values()]):
                self._in_buckets(bucket, lambda flat: dist.broadcast(flat, 0, async_op=True))
            if self.kind == "fsdp" and name not in model.unsharded and next(module.parameters(), None) is not None:
                self._sharded[name] = self._shard(module)
                parameters = dict(module.named_parameters())
                masters.update({key: spread_like(parameters[key], master) for key, master in masters.items()})
        model.to(self._device)
        for masters in model.master_weights.values():
            masters.update({key: master.to(self._device) for key, master in masters.items()})
        return [self.kind]

    def before_backward(self, modules: Sequence[str], *, last: bool) -> None:
        """Gradients cross between ranks once a step."""
        for name in self._sharded.keys() & modules:
            self._sharded[name].set_requires_gradient_sync(last)

    def average_gradients(self, tensors: Sequence[Tensor]) -> None:
        """FSDP has seen to the sharded ones. A gradient that only some ranks have counts as 0 on the others."""
        replicas = [tensor for tensor in tensors if not is_sharded(tensor)]
        if not replicas:
            return
        used = self._ranks.highest(*(tensor.grad is not None for tensor in replicas))
        grads = []
        for tensor in (tensor for tensor, anywhere in zip(replicas, used, strict=True) if anywhere):
            tensor.grad = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad.to_dense()
            grads.append(tensor.grad)
        self._in_buckets(grads, lambda flat: dist.all_reduce(flat.div_(self._ranks.size), async_op=True))

    def share_buffers(self, modules: Iterable[nn.Module]) -> None:
        """As in torch's DDP, the first rank's running statistics count."""
        buffers = [buffer for module in modules for buffer in module.buffers()]
        self._in_buckets(buffers, lambda flat: dist.broadcast(flat, 0, async_op=True))

    def _shard(self, module: nn.Module) -> Any:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        options: dict[str, Any] = {
            "mesh": init_device_mesh(self._device.type, (self._ranks.size,)),
            "mp_policy": MixedPrecisionPolicy(reduce_dtype=torch.float32),
            # Or a module that gets no backward pass, such as the teacher or an EMA, would stay whole.
            "reshard_after_forward": True,
        }
        for block in matching_blocks(module, True).values():
            if block is not module:
                fully_shard(block, **options)
        return fully_shard(module, **options)

    @torch.no_grad()
    def _in_buckets(self, tensors: Sequence[Tensor], start: Callable[[Tensor], Any]) -> None:
        """Run a collective on tensors, in place and many at a time."""
        running = []
        for bucket in _buckets(tensors):
            flat = torch.cat([tensor.reshape(-1) for tensor in bucket]).to(self._device)
            running.append((bucket, flat, start(flat)))
        for bucket, flat, work in running:
            work.wait()
            parts = flat.to(bucket[0].device).split([tensor.numel() for tensor in bucket])
            torch._foreach_copy_(bucket, [part.view(one.shape) for part, one in zip(parts, bucket, strict=True)])


def _buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    kinds: dict[Any, list[Tensor]] = defaultdict(list)
    sizes: dict[Any, int] = defaultdict(int)
    for tensor in tensors:
        kind = tensor.dtype, tensor.device
        kinds[kind].append(tensor)
        sizes[kind] += tensor.nbytes
        if sizes[kind] >= _BUCKET_BYTES:
            del sizes[kind]
            yield kinds.pop(kind)
    yield from kinds.values()
