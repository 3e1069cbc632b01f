import pytest
import torch
from torch import nn

import milepost
from milepost.core.errors import UsageError
from milepost.core.methods.dmd2 import DMD2
from milepost.core.methods.edm import EDM
from milepost.core.methods.stored import built_in_methods
from tests.support.denoisers import image_batch, record_calls
from tests.support.own_code import Net, Spanless


def edm(target=Net, **net):
    return EDM({"net": {"_target_": target, **net}})


def test_the_network_stands_under_edms_preconditioning():
    denoiser = edm(img_resolution=7, sigma_data=0.25).net.eval()  # No U-Net takes that size.
    x, sigma = torch.randn(2, 1, 7, 7), torch.tensor(3.0)
    scale = (sigma**2 + 0.25**2).sqrt()
    labels = torch.zeros(2, 10)
    labels[0, 4] = 1
    output = denoiser.backbone.network(x / scale, (sigma.log() / 4).expand(2), labels, torch.zeros(2))
    expected = (0.25 / scale) ** 2 * x + sigma * 0.25 / scale * output
    torch.testing.assert_close(denoiser(x, 3.0, torch.tensor([4, -1])), expected)
    torch.testing.assert_close(denoiser(x, 3.0)[1], expected[1])
    assert denoiser(x, 3.0, features_only=True).shape == (2, denoiser.feature_channels, 2, 2)


def test_the_constructor_gets_the_keys_that_it_names_and_its_defaults_are_stored():
    method = edm("tests.support.own_code:Net", width="6", img_channels=3)
    assert method.net.backbone.network.stem.weight.shape == (6, 3, 3, 3)
    assert method.net.backbone.network.blocks[0][1].p == 0.1
    stored = method.config.model_dump(mode="json")["net"]
    assert stored["_target_"] == "tests.support.own_code.Net" and "model_channels" not in stored
    assert (stored["dropout"], stored["sizes"], stored["heads"]) == (0.1, [3, 3], None)
    assert EDM({"net": stored}).config.model_dump(mode="json")["net"] == stored
    assert method.config.model_dump(exclude_defaults=True)["net"].keys() == {"_target_", "width", "img_channels"}


class TwoArguments(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

    def forward(self, x, t): ...


@pytest.mark.parametrize(
    ("net", "message"),
    [
        ({"widht": 3}, r"unknown key 'model\.net\.widht'\. Did you mean 'width'"),
        ({"num_blocks": 3}, r"unknown key 'model\.net\.num_blocks'"),
        ({"width": "wide"}, r"model\.net\.width='wide'"),
        ({"img_resolution": 0}, r"model\.net\.img_resolution=0"),
        ({"dropout": 7}, r"Net cannot be built from model\.net: ValueError.*own_code\.py, line"),
        ({"sizes": nn.SiLU()}, "sizes is a SiLU, which a checkpoint could not give back"),
        ({"target": dict}, "not a subclass of torch.nn.Module"),
        ({"target": "nowhere.py:Net"}, "there is no file"),
        ({"target": "Net"}, "must name a module and a class"),
        ({"target": TwoArguments}, r"must take \(x, noise_level, labels\), but it takes \(x, t\)"),
    ],
)
def test_a_mistake_is_named(net, message):
    with pytest.raises(UsageError, match=message):
        edm(**net)


def test_a_network_without_a_span_is_refused_only_where_one_is_needed():
    backbone = edm(Spanless).net.backbone
    with pytest.raises(UsageError, match=r"Spanless\.forward has no keyword `span`"):
        backbone.add_span_input()


@pytest.mark.parametrize("method", built_in_methods())
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_method_trains_it_and_samples_from_it(method, dtype):
    model = method({"net": {"_target_": Net}}).to(dtype)
    model.optimizer_dict = dict.fromkeys(model.optimizer_configs())
    for iteration in (4, 5):
        model.training_step(image_batch(), iteration)[0]["total_loss"].backward()
    for name in model.optimizer_dict:
        assert any(one.grad.abs().sum() > 0 for one in model.model_dict[name].parameters()), name
    assert model.sample(model.net, torch.randn(2, 1, 8, 8), torch.arange(2)).isfinite().all()


def test_the_discriminator_reads_a_networks_own_features_if_it_has_some():
    class Featured(Net):
        feature_channels = 4

        def forward(self, x, noise_level, labels, return_features=False):
            return super().forward(x, noise_level, labels, noise_level), self.stem(x)

    model = DMD2({"net": {"_target_": Featured}})
    calls = record_calls(model.discriminator)
    model.training_step(image_batch(), 1)
    assert calls[0][0][0].shape[1:] == (4, 8, 8)


def test_a_file_is_found_although_another_module_has_its_name(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "elsewhere")  # So that the path is put back.
    (tmp_path / "json.py").write_text("from tests.support.own_code import Net\nclass Mine(Net): ...\n")
    assert type(edm(f"{tmp_path}/json.py:Mine").net.backbone.network).__name__ == "Mine"
    with pytest.raises(milepost.UsageError, match=r"json has no 'Mine'.*That module is .*json/__init__\.py"):
        edm("json:Mine")
