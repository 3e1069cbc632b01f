"""`python -m benchmarks [NAME…]` prints the table. Each benchmark is a module with `rows()`, run in a new process."""

import argparse
import multiprocessing
import os
import platform
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from importlib import metadata

import cpuinfo
import psutil

from benchmarks.measure import rows_of

NAMES = (
    *("tracking", "reading", "viewing", "saving", "training", "adapters"),
    *("ddp", "ema", "demo", "resuming", "scale", "guarding", "sweeping", "scoring", "gpu"),
    *("growth.saves", "growth.curves", "growth.runs", "growth.mirrors", "preemption"),
)
_LIBRARIES = (
    *("torch", "numpy", "h5py", "safetensors", "pymongo", "sacred", "trackio", "wandb"),
    *("tensorboard", "mlflow", "lightning", "transformers", "ema-pytorch"),
)


def _setting() -> str:
    versions = [f"Python {platform.python_version()}"]
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    processor, memory = cpuinfo.get_cpu_info().get("brand_raw", platform.machine()), psutil.virtual_memory().total
    return (
        f"{os.cpu_count()} cores of {processor}, {memory / 2**30:.0f} GiB, {platform.system()}. {', '.join(versions)}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"Some of {', '.join(NAMES)}. Default: all.")
    names = parser.parse_args().names or NAMES
    if unknown := set(names) - set(NAMES):
        parser.error(f"there is no benchmark {', '.join(sorted(unknown))}; choose from {', '.join(NAMES)}")
    print(f"{_setting()}\n\n| work | result | target | measured |\n|---|---|---|---|", flush=True)
    for name in names:
        print(f"[{name}]", file=sys.stderr, flush=True)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            for row in process.submit(rows_of, name).result():
                target = f"**missed:** {row.target}" if row.met is False else row.target
                print(f"| {row.work} | {row.result} | {target} | {row.figures} |", flush=True)


if __name__ == "__main__":
    main()
