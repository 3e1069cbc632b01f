import copy

import pytest
import torch

from milepost.core.errors import StateError, UsageError
from milepost.core.methods.dmd2 import DMD2
from milepost.core.methods.edm import EDM
from milepost.core.methods.stored import NONE_NAMED, built_in_methods, stored_method
from tests.support.denoisers import image_batch, small_method
from tests.support.processes import PROJECT

METHODS = {method.__module__.rpartition(".")[2]: method for method in built_in_methods()}


def test_teachers_weights_fill_every_denoiser_and_the_teacher_stays_frozen():
    student, weights = small_method(DMD2), small_method(EDM).net.state_dict()
    student.load_teacher(weights)
    for module in (student.net, student.fake_score, student.teacher):
        torch.testing.assert_close(module.state_dict(), weights, atol=0, rtol=0)
    student.train()
    assert student.net.training and not student.teacher.training
    assert not any(parameter.requires_grad for parameter in student.teacher.parameters())


@pytest.mark.parametrize(
    ("net", "fault"),
    [({"num_classes": 3}, "has shape"), ({"num_classes": 0}, "is missing"), ({"num_blocks": 2}, "is not in")],
)
def test_teacher_of_another_network_is_refused_before_anything_is_loaded(net, fault):
    student = small_method(DMD2)
    before = copy.deepcopy(student.state_dict())
    with pytest.raises(StateError, match=f"teacher's weights do not fit model.net: .*{fault}"):
        student.load_teacher(small_method(EDM, net=net).net.state_dict())
    torch.testing.assert_close(student.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("iteration", [4, 5])
@pytest.mark.parametrize("precision", ["autocast", "parameters"])
def test_bfloat16_steps_give_float32_losses_and_finite_gradients(name, iteration, precision):
    method = small_method(METHODS[name]).to(torch.bfloat16 if precision == "parameters" else torch.float32)
    method.optimizer_dict = dict.fromkeys(method.optimizer_configs())
    with torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
        losses, _ = method.training_step(image_batch(), iteration)
    losses["total_loss"].backward()
    assert {loss.dtype for loss in losses.values()} == {torch.float32}
    for module in method.updated_modules(iteration):
        assert all(parameter.grad.isfinite().all() for parameter in method.model_dict[module].parameters())


@pytest.mark.parametrize("name", METHODS)
def test_steps_never_read_a_value_back_from_the_device(name):
    method = small_method(METHODS[name]).to("meta")  # Reading a meta tensor raises.
    batch = {key: value.to("meta") for key, value in image_batch().items()}
    assert method.validation_step(batch, 1)[0]["total_loss"].is_meta


@pytest.mark.parametrize("name", METHODS)
def test_stored_config_and_weights_give_the_same_samples(name):
    method = small_method(METHODS[name])
    noise, labels = torch.randn(3, 1, 8, 8), torch.arange(3)
    state = torch.get_rng_state()
    loaded = stored_method({"method": name, "config": {"model": method.config.model_dump(mode="json")}}, NONE_NAMED)
    loaded.net.load_state_dict(method.net.state_dict())
    assert torch.equal(torch.get_rng_state(), state)
    assert not loaded.net.training
    assert torch.equal(loaded.sample(loaded.net, noise, labels), method.sample(method.net, noise, labels))


def test_checkpoint_that_describes_no_generator_is_refused():
    with pytest.raises(UsageError, match="by the method 'dmd'"):
        stored_method({"method": "dmd", "config": {}}, NONE_NAMED)
    with pytest.raises(StateError, match=r"model\.net\.type"):
        stored_method({"method": "edm", "config": {"model": {"net": {"type": "my.Network"}}}}, NONE_NAMED)


def test_each_script_has_its_method_among_the_built_in_ones():
    scripts = {path.stem for path in (PROJECT / "experiments").glob("*.py")}
    assert METHODS.keys() == scripts - {"__init__", "generative", "classify"}
