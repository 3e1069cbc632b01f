"""Data parallelism: a replica of each module on every rank, or a shard of it (FSDP2)."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from milepost.core.checkpoint.scattered import Scattered, gather, require_in_step
from milepost.core.checkpoint.shards import is_sharded, spread_like
from milepost.core.errors import UsageError
from milepost.core.notices import logger
from milepost.core.ranks.group import Ranks
from milepost.core.training.config import TrainerConfig
from milepost.core.training.method import Method
from milepost.core.training.strategies.averaging import MOST_BYTES, Averaging, Timing, in_buckets
from milepost.core.training.strategies.recompute import matching_blocks


def parallelism(config: TrainerConfig, world_size: int) -> str | None:
    """`ddp`, `fsdp`, or None for one process."""
    if world_size > 1 and not (config.ddp or config.fsdp):
        raise UsageError(
            f"{world_size} ranks were launched. Add trainer.ddp=True or trainer.fsdp=True.",
            keys=["trainer.ddp", "trainer.fsdp"],
        )
    if world_size == 1:
        return None
    return "fsdp" if config.fsdp else "ddp"


class Parallel:
    """Keeps the ranks' weights in step."""

    def __init__(self, config: TrainerConfig, ranks: Ranks, device: torch.device) -> None:
        self.kind = parallelism(config, ranks.size)
        self._ranks = ranks
        self._device = device
        self._sharded: dict[str, Any] = {}
        self._group: Any = None
        self._timings: dict[tuple[str, ...], Timing] = {}
        if (config.ddp or config.fsdp) and self.kind is None:
            logger.info("trainer.ddp and trainer.fsdp do nothing in one process. Launch with torchrun for more.")
        elif config.ddp and config.fsdp:
            logger.info("trainer.ddp and trainer.fsdp are both set, and FSDP is used. For DDP, add trainer.fsdp=False.")

    def place(self, model: Method) -> None:
        """Move the model to the device. With FSDP that waits for `spread`, since the whole may not fit on one GPU."""
        if self.kind != "fsdp":
            self._gather(model)
            model.to(self._device)

    def spread(self, model: Method) -> list[str]:
        """Start every rank from the first one's weights, and shard them if that was asked for. Returns what it did."""
        if self.kind is None:
            return []
        require_in_step(model.parameters())
        for name, module in model.model_dict.items():
            if any(map(is_sharded, module.parameters())):  # By an earlier `run`, `validate` or `test`.
                self._sharded[name] = module
                continue
            masters = model.master_weights.get(name, {})
            tensors = chain(module.parameters(), module.buffers(), masters.values())
            self._broadcast([tensor for tensor in tensors if not isinstance(tensor, Scattered)])
            if self.kind == "fsdp" and name not in model.unsharded and next(module.parameters(), None) is not None:
                self._sharded[name] = self._shard(module)
            parameters = dict(module.named_parameters())
            for key, master in masters.items():
                gather(master, self._device)
                masters[key] = spread_like(parameters[key], master).to(self._device)
        self._gather(model)
        model.to(self._device)
        return [self.kind]

    def before_backward(self, modules: Sequence[str], *, last: bool) -> None:
        """Gradients cross between ranks once a step."""
        for name in self._sharded.keys() & modules:
            self._sharded[name].set_requires_gradient_sync(last)

    def begin_averaging(self, modules: Sequence[str], tensors: Iterable[Tensor]) -> Averaging:
        """For the tensors that a step updates. FSDP sees to the sharded ones itself."""
        if self.kind == "ddp" and self._group is None:
            # Ranks send a bucket at different moments, so it must not queue with collectives of the model's own,
            # such as a SyncBatchNorm's.
            world: Any = dist.group.WORLD
            self._group = dist.new_group(timeout=world._get_backend(self._device).options._timeout)
            # NCCL connects at its first use and blocks meanwhile, which must not happen amid a backward pass.
            dist.all_reduce(torch.zeros(1, device=self._device), group=self._group)
        replicas = {id(tensor): tensor for tensor in tensors if not is_sharded(tensor)}
        earlier = self._timings.get(tuple(modules))
        return Averaging(list(replicas.values()), earlier, self._ranks, self._group, self._device)

    def finish_averaging(self, modules: Sequence[str], averaging: Averaging) -> None:
        if averaging.tensors:
            self._timings[tuple(modules)] = averaging.finish()

    def on_any_rank(self, flag: Tensor | None) -> Tensor:
        """Every rank calls this, also one that has no flag."""
        count = torch.zeros((), device=self._device)
        if flag is not None:
            count += flag.to(self._device)
        dist.all_reduce(count)
        return count > 0

    def share_buffers(self, modules: Iterable[nn.Module]) -> None:
        """As in torch's DDP, the first rank's running statistics count."""
        buffers = [buffer for module in modules for buffer in module.buffers()]
        self._broadcast(buffers)

    def _shard(self, module: nn.Module) -> Any:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        for layer in module.modules():
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
                layer.sparse = False  # FSDP cannot scatter a sparse gradient.
        options: dict[str, Any] = {
            "mesh": init_device_mesh(self._device.type, (self._ranks.size,)),
            "mp_policy": MixedPrecisionPolicy(reduce_dtype=torch.float32),
            # Or a module that gets no backward pass, such as the teacher or an EMA, would stay whole.
            "reshard_after_forward": True,
        }
        for block in matching_blocks(module, True).values():
            if block is not module:
                self._gather(block)
                fully_shard(block, **options)
        self._gather(module)
        return fully_shard(module, **options)

    def _gather(self, module: nn.Module) -> None:
        """Make whole what `sharded_init` has cut up. The host holds one such tensor at a time."""
        for tensor in (*module.parameters(), *module.buffers()):
            gather(tensor, self._device)

    @torch.no_grad()
    def _broadcast(self, tensors: Sequence[Tensor]) -> None:
        """Give them the first rank's values, many at a time."""
        for bucket in in_buckets(tensors, MOST_BYTES):
            flat = torch.cat([tensor.reshape(-1) for tensor in bucket]).to(self._device)
            dist.broadcast(flat, 0)
            parts = flat.to(bucket[0].device).split([tensor.numel() for tensor in bucket])
            torch._foreach_copy_(bucket, [part.view(one.shape) for part, one in zip(parts, bucket, strict=True)])
