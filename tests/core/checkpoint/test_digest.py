"""The sums that stand for a tensor on a GPU. The same operations run here on the CPU."""

import itertools

import pytest
import torch

from milepost.core.checkpoint.decode import as_bits
from milepost.core.checkpoint.digest import array_digests, weighted_sums


def sums(tensors):
    return [tuple(one.tolist()) for one in weighted_sums(tensors)]


@pytest.mark.parametrize("digests", [sums, array_digests])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.float8_e4m3fn])
@pytest.mark.parametrize("length", [7, 8])
def test_every_flipped_bit_and_every_swap_shows(digests, dtype, length):
    tensor = torch.tensor([1, -1, 2, -2, 0.0, -0.0, 3, torch.nan][:length]).to(dtype)
    variants = [tensor, (-tensor.float()).to(dtype), tensor.float().abs().to(dtype)]
    for bit in range(8 * tensor.nbytes):
        variants.append(tensor.clone())
        variants[-1].view(torch.uint8)[bit // 8] ^= 1 << bit % 8
    for one, other in itertools.combinations(range(length), 2):
        variants.append(tensor.clone())
        as_bits(variants[-1])[[one, other]] = as_bits(tensor)[[other, one]]
    assert len(set(digests(variants))) == len({one.view(torch.uint8).numpy().tobytes() for one in variants})


def test_a_swap_between_blocks_shows():
    tensor = torch.arange(2.0**21 + 5)
    swapped = tensor.clone()
    swapped[[1, 2**21 + 1]] = tensor[[2**21 + 1, 1]]
    first, again, other = sums([tensor, tensor.clone(), swapped])
    assert first == again != other


@pytest.mark.parametrize("digests", [sums, array_digests])
def test_layout_does_not_count(digests):
    matrix = torch.randn(4, 6, dtype=torch.complex128)
    halves = torch.randn(9, 2).half()
    views = [matrix.T, matrix.conj(), matrix[:, ::2], matrix[0, 0], matrix[:1, 0], halves[:1, 0], halves[:, 1]]
    assert digests(views) == digests([one.resolve_conj().clone(memory_format=torch.contiguous_format) for one in views])
    assert len(digests([halves.flatten()[1:5]])) == 1  # It begins in the middle of a word.
