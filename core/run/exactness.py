"""Whether an attempt can match an unbroken run bit for bit."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from milepost.core.ranks.group import place
from milepost.core.store.code.provenance import changed_sources, describe_host
from milepost.core.store.records import AttemptRecord


def describe_machine(gpus: Sequence[torch.device], more: Mapping[str, Any]) -> dict[str, Any]:
    """The host; and as its `arithmetic`, what decides the bits of a step apart from code, config and CPU.

    `gpus` are those that the state lies on.
    """
    cuda = torch.cuda.is_initialized()
    names = []
    for gpu in gpus:
        if gpu.type == "cuda":
            names.append(torch.cuda.get_device_name(gpu))
        else:
            names.append(gpu.type)
    if cuda and not names:
        names = [torch.cuda.get_device_name()]
    arithmetic = {
        "world size": place()[1],
        "torch version": str(torch.__version__),
        "NumPy version": np.__version__,
        "thread count": torch.get_num_threads(),
        "instruction set": torch.backends.cpu.get_cpu_capability(),
        "GPU": ", ".join(dict.fromkeys(names)) or None,
        "deterministic": not cuda or torch.are_deterministic_algorithms_enabled(),
    }
    return {**describe_host(), "arithmetic": {**arithmetic, **more}}


def arithmetic_changes(before: AttemptRecord, host: Mapping[str, Any]) -> list[str]:
    """Why this host may round otherwise than that of `before`."""
    old = {"CPU": before.host.get("cpu"), **before.host.get("arithmetic", {})}
    new = {"CPU": host.get("cpu"), **host.get("arithmetic", {})}
    reasons = [
        f"the {key} was {old[key]} and is now {value}"
        for key, value in new.items()
        if key != "deterministic" and old.get(key, value) != value
    ]
    if not (old.get("deterministic", True) and new["deterministic"]):
        reasons.append("CUDA runs without the deterministic switch")
    return reasons


def inexact_reasons(before: AttemptRecord, host: Mapping[str, Any], code: Mapping[str, Any]) -> list[str]:
    """Why continuing `before` on this host with this code may give other bits. Empty if nothing speaks against it."""
    reasons = arithmetic_changes(before, host)
    changed = changed_sources(before.code, code)
    if changed:
        more = " and more" if len(changed) > 5 else ""
        reasons.append(f"the code changed in {', '.join(changed[:5])}{more}")
    return reasons
