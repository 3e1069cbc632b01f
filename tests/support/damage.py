"""A small run with every kind of file, ways to spoil it, and all that a reader gets of it."""

import shutil
import warnings
from pathlib import Path

import pytest
import torch

import milepost
from milepost.core.store.code import provenance
from milepost.core.store.code.code_archive import unzip_code
from milepost.core.store.folder import RunFolder
from milepost.core.store.side_journals import attach_new


def loop(root, last, name="a", during=None, **options):
    """Each step is a frame of the journal, and each fourth one has an artifact and a checkpoint."""
    model = torch.nn.Linear(1, 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(provenance, "MAX_SOURCE_BYTES", 100)  # A few files of code are as good as all.
        run = milepost.start(name, {"lr": 0.00125}, {"model": model}, root=root, save_every=4, **options)
    with run:
        for step in run.steps(last):
            model.bias.data.fill_(step)
            run.log({"loss": 1 / step, "rate": step / 7})
            if step % 4 == 0:
                run.add_artifact(f"sample-{step}.txt", b"sample of step %d" % step)
            run.wait()
            if during:
                during(run, step)
        run.result = 0.84375
    return RunFolder(run.path)


def killed(root, at, during=None, **options):
    """The folder as a kill in that step would leave it."""
    left = Path(f"{root}-as-killed")

    def copy(run, step):
        if during:
            during(run, step)
        if step == at:
            shutil.copytree(run.path, left)

    folder = loop(root, at, during=copy, **options)
    shutil.rmtree(folder.path)
    return RunFolder(left.rename(folder.path))


def eventful(root):
    """Killed, resumed to its end, and scored afterwards."""
    killed(root, 6)
    folder = loop(root, 12)
    attach_new(folder, folder.checkpoints()[-1].position, {"score": 0.5})
    return folder


def flip(path, bit=None):
    """By default in the middle; but in a zip, whose middle may be a date, in the first file's name."""
    data = bytearray(path.read_bytes())
    if bit is None:
        bit = 8 * (32 if path.suffix == ".zip" else len(data) // 2)
    byte, shift = divmod(bit, 8)
    data[byte] ^= 1 << shift
    path.write_bytes(data)


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def reading(root, name="a"):
    """All but the checkpoints. A warning is an error here."""
    with warnings.catch_warnings(action="error"):
        run = milepost.open(root)[name]
        curves = [one for metric in run.metrics for one in (run.curve(metric), *run.tails(metric))]
        newest = run.attempts[-1]
        return {
            "records": (run.experiment, run.parent, run.step, repr(run.attempts)),
            "curves": [(one.name, one.steps.tolist(), one.values.tolist(), one.times.tolist()) for one in curves],
            "artifacts": dict(run.artifacts),
            "code": unzip_code(run._source.sources_archive(newest), newest, "the code"),
        }
