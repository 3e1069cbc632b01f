"""A URL where a path belongs is refused as such, makes no folder, and is not repeated."""

from pathlib import Path

import pytest
import torch

import milepost
from milepost.core.data.sources import load_dataset
from milepost.experiments.launch.config_files import read_config_file
from milepost.observers.features import FeatureModel
from milepost.observers.outlets.sacred.options import checked_options

URL = "s3://me:hunter2@lab/x"


def test_commands(cli, root):
    lines = ["export a URL.h5", "export URL.h5 x.pth", "curves a -o URL.csv", "plot a -o URL.png", "report -o URL.html"]
    lines += ["sample a -o URL.png", "ema a --sigma-rel 0.1 -o URL.h5", "gc --root URL", "pin URL"]
    for line in lines:
        code, _, err = cli("--root", root, *line.replace("URL", URL).split())
        assert code == 2 and "not a URL (s3://" in err and "hunter2" not in err, line
    assert list(Path().iterdir()) == [Path("store")]


@pytest.mark.parametrize("url", [URL, Path(URL), "GS://me:hunter2@lab/x", "simplecache::s3://me:hunter2@lab/x"])
def test_calls(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    modules = {"net": torch.nn.Linear(1, 1)}
    calls = [
        lambda: milepost.start("a", root=url),
        lambda: milepost.start("a", fork=url),
        lambda: milepost.Checkpointer({"save_dir": url}),
        lambda: milepost.Checkpointer({"save_dir": "here"}).save(modules, path=url),
        lambda: milepost.load_checkpoint(url),
        lambda: milepost.TensorBoardCallback(url),
        lambda: load_dataset(url),
        lambda: read_config_file(Path(url)),
        lambda: FeatureModel(url),
        lambda: checked_options(None, {"--file_storage": url}),
    ]
    for call in calls:
        with pytest.raises(milepost.UsageError, match=r"not a URL|without credentials") as refusal:
            call()
        assert "hunter2" not in str(refusal.value)
    assert list(Path().rglob("*")) == [Path("runs")]


def test_a_colon_elsewhere_in_a_path_is_no_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for root in ("at-12:30/runs", "old/s3:/runs"):
        with milepost.start("a", root=root) as run:
            assert run.path == tmp_path / root / "a"
