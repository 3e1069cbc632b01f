import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from milepost.core.checkpoint.snapshot import Snapshotter
from milepost.core.checkpoint.write import write_checkpoint
from milepost.core.methods.edm import EDM
from milepost.observers.samples import draw_samples
from tests.support.denoisers import SMALL_NET, scramble, small_method


@pytest.fixture
def method():
    return small_method(EDM)


@pytest.fixture
def save(tmp_path):
    def write(modules, method="edm"):
        state = {"model": {name: module.state_dict() for name, module in modules.items()}}
        meta = {"step": 7, "method": method, "config": {"model": {"net": SMALL_NET}}}
        write_checkpoint(tmp_path / "saved.h5", Snapshotter().take(state), meta)
        return tmp_path / "saved.h5"

    return write


@pytest.mark.parametrize(
    ("stored", "options", "used"),
    [
        (["net", "ema_slow", "ema"], [], "ema"),
        (["net", "ema_slow", "ema"], ["--weights", "net"], "net"),
        (["net", "ema_slow", "ema"], ["--weights", "ema_slow"], "ema_slow"),
        (["net", "ema_slow"], [], "ema_slow"),
        (["net"], [], "net"),
    ],
)
def test_samples_are_those_of_the_chosen_weights(cli, save, method, stored, options, used):
    modules = {name: scramble(EDM({"net": SMALL_NET}).net) for name in stored}
    code, out, _ = cli("sample", save(modules), "--n", 12, "--seed", 3, "--steps", 2, "--out", "x.npz", *options)
    assert code == 0 and f"the {used} weights of step 7" in out
    device = "cuda" if torch.cuda.is_available() else "cpu"
    images, _ = draw_samples(method, modules[used].to(device), 12, seed=3, steps=2)
    with np.load("x.npz") as file:
        np.testing.assert_array_equal(file["images"], images.numpy())
        assert file["labels"].tolist() == [*range(10), 0, 1]


def test_a_png_gets_a_row_per_class(cli, save, method):
    assert cli("sample", save({"net": method.net}), "--n", 20, "--steps", 1).code == 0
    with Image.open("samples.png") as picture:
        assert round(picture.height / picture.width) == 5


def test_sample_refuses_weights_and_methods_that_it_does_not_have(cli, save, method):
    code, _, err = cli("sample", save({"net": method.net}), "--weights", "ema")
    assert code == 2 and "has no module 'ema'" in err
    code, _, err = cli("sample", save({"net": method.net}, method="my.Method"))
    assert code == 2 and "by the method 'my.Method'" in err


def test_export_writes_the_step_that_the_reference_names(cli, root):
    assert cli("export", "a@2", "x.pth", "--root", root).code == 0
    content = torch.load("x.pth", weights_only=True)
    assert (content["iteration"], content["model"]["model"]["weight"].item()) == (2, 2)
    assert cli("export", "a", "x.safetensors", "--module", "model", "--root", root / "a").code == 0
    assert safetensors.torch.load_file("x.safetensors")["weight"].item() == 4


def test_a_damaged_checkpoint_exits_with_1_and_leaves_no_export(cli, root, tmp_path):
    path = max((root / "a" / "checkpoints").glob("*.h5"))
    path.write_bytes(path.read_bytes()[:-1])
    code, _, err = cli("export", "a", "x.pth", "--root", root)
    assert code == 1 and path.name in err and not (tmp_path / "x.pth").exists()
