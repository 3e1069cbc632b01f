"""The switches that let CUDA give the same bits every time."""

import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
import torch.utils.deterministic

_ATTENTION_BACKWARD = (
    "_scaled_dot_product_flash_attention_backward",
    "_scaled_dot_product_efficient_attention_backward",
)


def make_deterministic(*, warn_only: bool = False) -> None:
    """Have torch use deterministic kernels only. This holds for the whole process."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS reads it at its first use.
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    torch.backends.cudnn.benchmark = False


@contextmanager
def deterministic_where_possible() -> Iterator[None]:
    """Within this block, an operation without a deterministic kernel only warns, unless the script has it raise."""
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    memory: Any = torch.utils.deterministic
    with ExitStack() as undoing:
        undoing.callback(torch.use_deterministic_algorithms, was_on, warn_only=only_warned)
        undoing.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        undoing.callback(setattr, memory, "fill_uninitialized_memory", memory.fill_uninitialized_memory)
        undoing.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
        make_deterministic(warn_only=only_warned or not was_on)
        if not was_on:
            memory.fill_uninitialized_memory = False  # It would write every new tensor twice.
        # Where torch may warn, attention does that in place of being deterministic. cuDNN's cannot be.
        torch.backends.cuda.enable_cudnn_sdp(False)
        if torch.backends.cuda.is_built():
            _insist_for_attention()
        yield


@cache
def _insist_for_attention() -> torch.library.Library:
    return insist_on_determinism(_ATTENTION_BACKWARD, "CUDA")


def insist_on_determinism(operators: tuple[str, ...], backend: str) -> torch.library.Library:
    """As long as the result is kept, these operators are told that a warning will not do."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # That a kernel is replaced.
        for name in operators:
            kernel = torch.library.get_kernel(f"aten::{name}", backend)
            library.impl(name, partial(_call_strictly, kernel), backend, with_keyset=True, allow_override=True)
    return library


def _call_strictly(kernel: Any, *arguments: Any, **options: Any) -> Any:
    mode = torch.get_deterministic_debug_mode()
    if mode:
        torch.set_deterministic_debug_mode("error")
    try:
        return kernel.call_boxed(*arguments, **options)
    finally:
        torch.set_deterministic_debug_mode(mode)
