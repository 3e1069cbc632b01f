"""Post-hoc EMA: how close it comes to a tracked EMA, and how much memory it takes. The memory part needs Linux."""

import multiprocessing
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import TensorDataset

import milepost
from milepost.analysis.scoring.ema_profiles import gamma_of
from milepost.analysis.scoring.posthoc_ema import PosthocEMA
from milepost.core.checkpoint.weights import read_weights
from milepost.core.data.digits import Digits
from milepost.core.methods.edm import EDM
from milepost.core.store.folder import RunFolder

WANTED = 0.075


class Wide(milepost.Method):
    def __init__(self) -> None:
        super().__init__({"net_optimizer": {"type": "sgd", "momentum": 0}})
        self.net = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(16)))

    def training_step(self, data_batch: Any, iteration: int) -> Any:
        return self.net(data_batch[0]).square().mean()


def train(root: Path, name: str, method: Any, data: Any, lengths: dict[str, float], **settings: Any) -> RunFolder:
    emas = [milepost.EMACallback("power", gamma=gamma_of(length), ema_name=ema) for ema, length in lengths.items()]
    config = {"name": name, "trainer": {"validation_iter": None, **settings}, "dataloader_train": {"batch_size": 16}}
    milepost.Trainer(config, callbacks=emas, root=root).run(method, data)
    return RunFolder(root / name)


def denoiser() -> EDM:
    torch.manual_seed(0)
    return EDM({"net": {"model_channels": 8, "channel_mult": [1, 2]}, "net_optimizer": {"lr": 3e-3}})


def rms(a: dict[str, torch.Tensor], b: dict[str, torch.Tensor]) -> float:
    return torch.cat([(a[key] - b[key]).flatten() for key in a]).double().square().mean().sqrt().item()


def accuracy(root: Path) -> None:
    lengths = {"short": 0.05, "long": 0.10}
    run = train(root, "stored", denoiser(), Digits(), lengths, max_iter=400, ema_snapshot_iter=20)
    tracked = train(root, "tracked", denoiser(), Digits(), {"ema": WANTED}, max_iter=400)
    truth = read_weights(tracked.checkpoints()[-1].path, "ema")
    nearest = min(rms(read_weights(one.path, name), truth) for one in run.ema_snapshots() for name in lengths)
    mixed = rms(PosthocEMA(run).weights(WANTED), truth)
    print(
        f"RMS from a tracked {WANTED}: nearest stored {nearest:.3g}, mixed {mixed:.3g}, {nearest / mixed:.0f}x closer"
    )


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def reconstruct(path: Path, model_bytes: int) -> None:
    averages = PosthocEMA(RunFolder(path))
    before = resident("VmRSS")
    averages.write(WANTED, path.parent / "mixed.h5")
    models = (resident("VmHWM") - before) / model_bytes
    print(f"Peak memory for {averages.snapshot_count} snapshots of {model_bytes >> 20} MiB EMAs: {models:.2f} models")


def memory(root: Path) -> None:
    method, data = Wide(), TensorDataset(torch.randn(16, 1024))
    run = train(root, "wide", method, data, {"short": 0.05, "long": 0.10}, max_iter=6, ema_snapshot_iter=1)
    size = sum(parameter.nbytes for parameter in method.net.parameters())
    process = multiprocessing.get_context("spawn").Process(target=reconstruct, args=(run.path, size))
    process.start()
    process.join()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        accuracy(Path(folder))
        memory(Path(folder))
