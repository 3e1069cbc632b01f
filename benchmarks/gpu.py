"""What saving and logging cost a loop on a GPU. Without one there are no rows."""

import shutil
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import milepost
from benchmarks.measure import Row, listed, rounded, side_by_side

TENSORS = 400
SCALARS = 20
FLOOR = "pinned copy"


def _lost(device: torch.device, action: Callable[[], object]) -> float:
    """The seconds until both the host and the device are free for the next step."""
    finish = torch.get_device_module(device).synchronize
    finish()
    start = time.perf_counter()
    action()
    finish()
    return time.perf_counter() - start


def _host_buffer(like: torch.Tensor) -> torch.Tensor:
    return torch.empty(like.shape, dtype=like.dtype, pin_memory=like.is_cuda)


def saving(device: torch.device, folder: Path, width: int = 800, rounds: int = 5) -> Row:
    net = nn.ParameterList(torch.randn(width, width, device=device) for _ in range(TENSORS))
    pairs = [(_host_buffer(tensor), tensor) for tensor in net.state_dict().values()]
    writer = dcp.FileSystemWriter(folder / "dcp", cache_staged_state_dict=device.type == "cuda")

    def pinned_copy() -> float:
        return _lost(device, lambda: [host.copy_(tensor, non_blocking=True) for host, tensor in pairs])

    def torch_save() -> float:
        return _lost(device, partial(torch.save, net.state_dict(), folder / "state.pt"))

    def async_save() -> float:
        futures: list[Any] = []
        begin = partial(dcp.async_save, net.state_dict(), storage_writer=writer, no_dist=True)
        taken = _lost(device, lambda: futures.append(begin()))
        futures[0].result()
        shutil.rmtree(folder / "dcp")
        return taken

    with milepost.start("saving", root=folder, state={"net": net}, keep_last=1, keep_first=False) as run:
        steps = run.steps(10**6)

        def ours() -> float:
            next(steps)
            run.wait()
            taken = _lost(device, lambda: (run.save(), next(steps)))  # The end of the step hands the copy over.
            run.wait()
            return taken

        contenders = {"Milepost": ours, FLOOR: pinned_copy, "torch.save": torch_save, "dcp.async_save": async_save}
        with warnings.catch_warnings(action="ignore"):  # That there is no process group.
            times = side_by_side(contenders, rounds)
        run.save()  # The loop is left within a step, and this says that the step is whole.
    size = sum(tensor.nbytes for _, tensor in pairs)
    result = f"{times['Milepost'] / times[FLOOR]:.2f}× a bare {FLOOR}; " + ", ".join(
        f"{rounded(times[peer] / times['Milepost'])}× faster than {peer}" for peer in ("torch.save", "dcp.async_save")
    )
    return Row(f"stall when saving {size / 1e9:.1f} GB from the GPU", result, figures=listed(times, "ms", 1e3))


def logging(device: torch.device, folder: Path, steps: int = 2000, rounds: int = 5) -> Row:
    values = {f"metric/{number}": torch.randn((), device=device) for number in range(SCALARS)}
    host = _host_buffer(torch.stack(list(values.values())))

    with milepost.start("logging", root=folder) as run:
        numbers = run.steps(10**9)

        def ours() -> None:
            next(numbers)
            run.log(values)

        def each_step(action: Callable[[], object]) -> float:
            return _lost(device, lambda: [action() for _ in range(steps)]) / steps

        actions = {
            "Milepost": ours,
            FLOOR: lambda: host.copy_(torch.stack(list(values.values())), non_blocking=True),
            "item()": lambda: [value.item() for value in values.values()],
        }
        times = side_by_side({name: partial(each_step, action) for name, action in actions.items()}, rounds)
        run.save()  # As above.
    ratios = {name: times["Milepost"] / times[name] for name in (FLOOR, "item()")}
    result = f"{ratios[FLOOR]:.1f}× a bare {FLOOR}; {ratios['item()']:.2f}× reading each with item() from an idle GPU"
    return Row(f"logging {SCALARS} tensors that lie on the GPU", result, figures=listed(times, "µs a step", 1e6))


def rows() -> Iterator[Row]:
    if not torch.cuda.is_available():
        return
    for measure in (saving, logging):
        with tempfile.TemporaryDirectory() as folder:
            row = measure(torch.device("cuda"), Path(folder))
        yield row._replace(figures=f"{torch.cuda.get_device_name()}, {row.figures}")
