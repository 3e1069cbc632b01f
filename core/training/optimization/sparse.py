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
        return not group["weight_decay"] and not group.get("fused")
    return isinstance(optimizer, SparseAdam)


def densify_gradients(optimizer: Optimizer) -> None:
    """Those that it cannot take as they are. It then does what it would without `sparse=True`."""
    for group in optimizer.param_groups:
        for tensor in group["params"]:
            grad = tensor.grad
            if grad is not None and grad.is_sparse and not _takes_sparse(optimizer, group):
                tensor.grad = grad.coalesce().to_dense()


def densify_momentum(optimizer: Optimizer, *, is_averaged: bool) -> None:
    """SGD's is as sparse as its first gradient. After a fork, or on more ranks, the gradients may be dense."""
    for group in optimizer.param_groups:
        if isinstance(optimizer, SGD) and (is_averaged or not _takes_sparse(optimizer, group)):
            for state in (optimizer.state.get(tensor, {}) for tensor in group["params"]):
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
