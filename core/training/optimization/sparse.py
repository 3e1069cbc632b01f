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
    return whole(get_total_norm([_stored_values(grad) for grad in grads]))


def _stored_values(grad: Tensor) -> Tensor:
    if grad.is_sparse:  # A row that was looked up twice is there twice, and must be summed before it is squared.
        return grad.coalesce().values()
    return grad


def _takes_sparse(optimizer: Optimizer, group: Mapping[str, Any], has_sparse_momentum: bool) -> bool:
    if not isinstance(optimizer, SGD | Adagrad):
        return isinstance(optimizer, SparseAdam)
    if group.get("weight_decay") or group.get("fused"):
        return False
    # A sparse momentum never merges its rows, and so grows with every step. Only a run of 0.1.0 goes on with one.
    return has_sparse_momentum or not group.get("momentum")


def densify_gradients(optimizer: Optimizer) -> None:
    """Make dense the gradients that the optimizer cannot take sparse. It then steps as without `sparse=True`."""
    is_sgd = isinstance(optimizer, SGD)
    for group in optimizer.param_groups:
        for tensor in group["params"]:
            grad = tensor.grad
            if grad is None or not (grad.is_sparse or is_sgd):
                continue
            momentum = None
            if is_sgd:
                momentum = optimizer.state.get(tensor, {}).get("momentum_buffer")
            has_sparse_momentum = momentum is not None and momentum.is_sparse
            if grad.is_sparse:
                if _takes_sparse(optimizer, group, has_sparse_momentum):
                    continue
                tensor.grad = grad.coalesce().to_dense()
            if momentum is not None and has_sparse_momentum:  # No dense gradient can be added to it.
                optimizer.state[tensor]["momentum_buffer"] = momentum.coalesce().to_dense()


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
