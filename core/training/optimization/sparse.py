"""Sparse gradients, as from an embedding with `sparse=True`: their norm, and the layout that each optimizer needs."""

from collections.abc import Iterable, Mapping
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils import get_total_norm
from torch.optim import SGD, Adagrad, Optimizer, SparseAdam

from milepost.core.checkpoint.shards import whole


@torch.no_grad()
def total_norm(grads: list[Tensor]) -> Tensor:
    """The bits of `get_total_norm`, which spends over a third of its time on grouping and moving tensors."""
    kinds = {(type(grad), grad.dtype, grad.device, grad.is_sparse) for grad in grads}
    if len(kinds) == 1 and kinds == {(Tensor, grads[0].dtype, grads[0].device, False)}:
        return cast(Tensor, torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads))))
    # A row that was looked up twice is there twice, and must be summed before it is squared.
    return whole(get_total_norm([grad.coalesce().values() if grad.is_sparse else grad for grad in grads]))


def _takes_sparse(optimizer: Optimizer, group: Mapping[str, Any]) -> bool:
    if isinstance(optimizer, SGD | Adagrad):
        # A sparse momentum would work, but it never merges its rows, and so grows with every step.
        return not any(group.get(setting) for setting in ("weight_decay", "momentum", "fused"))
    return isinstance(optimizer, SparseAdam)


def densify_gradients(optimizer: Optimizer) -> None:
    """Those that it cannot take as they are. It then does what it would without `sparse=True`."""
    for group in optimizer.param_groups:
        for tensor in group["params"]:
            grad = tensor.grad
            if grad is not None and grad.is_sparse and not _takes_sparse(optimizer, group):
                tensor.grad = grad.coalesce().to_dense()


def densify_momentum(optimizer: Optimizer) -> None:
    """An older run's SGD may have saved a sparse one, to which no dense gradient can be added."""
    if isinstance(optimizer, SGD):
        for state in optimizer.state.values():
            buffer = state.get("momentum_buffer")
            if buffer is not None and buffer.is_sparse:
                state["momentum_buffer"] = buffer.coalesce().to_dense()


def rows_of_all_ranks(tensors: Iterable[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Collective. Each tensor with the rows that any rank's gradient has: SparseAdam moves even those of zeros."""
    found = []
    for tensor in tensors:
        is_used = torch.zeros(len(tensor), dtype=torch.int32, device=tensor.device)
        if tensor.grad is not None:
            is_used[tensor.grad._indices()[0]] = 1
        dist.all_reduce(is_used)
        found.append((tensor, is_used.nonzero().T))
    return found


def keep_rows(tensor: Tensor, rows: Tensor) -> None:
    """Make an averaged gradient sparse again."""
    if tensor.grad is not None:
        values = tensor.grad[rows[0]]
        tensor.grad = torch.sparse_coo_tensor(rows, values, tensor.shape, is_coalesced=True, check_invariants=False)
