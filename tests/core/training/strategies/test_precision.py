import pytest
import torch
from torch import nn

import milepost
from tests.support.compare import assert_same_run, final_state
from tests.support.toys import Regression, regression_data

HALF = ("amp_bf16", "amp_fp16", "pure_bf16", "pure_fp16")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def train(root, precision, name="a", model=None, callbacks=(), batch_size=8, **settings):
    config = {
        "name": name,
        "strategy": {"precision": precision},
        "trainer": {"max_iter": 6, "validation_iter": None, **settings},
        "dataloader_train": {"batch_size": batch_size},
    }
    milepost.Trainer(config, root=root, callbacks=callbacks).run(model or Regression(), regression_data())
    return milepost.open(root)[name]


class TwoModules(Regression):
    """Both modules step together. In the `poisoned` steps, the second one's gradient is infinite."""

    def __init__(self, poisoned=()):
        super().__init__(dropout=0.0)
        self.head = nn.Linear(1, 1)
        self.poisoned = poisoned

    def optimizer_configs(self):
        return dict.fromkeys(("net", "head"), self.config.net_optimizer)

    def training_step(self, data_batch, iteration):
        x, y = data_batch
        loss = (self.head(self.net(x)) - y).float().square().mean() / 100
        return loss + (self.head.bias.float().sum() * torch.inf if iteration in self.poisoned else 0)


@pytest.mark.parametrize("precision", ["fp32", *HALF])
def test_operators_and_parameters_have_the_precision_asked_for(tmp_path, precision):
    model, seen = Regression(), set()
    model.net[0].register_forward_hook(lambda module, inputs, output: seen.add(output.dtype))
    run = train(tmp_path, precision, model=model, callbacks=[milepost.EMACallback()])
    dtype = DTYPES[precision[-4:]]
    assert seen == {dtype}
    assert {one.dtype for one in model.net.parameters()} == {dtype if "pure" in precision else torch.float32}
    stepped = model.optimizer_dict["net"].param_groups[0]["params"]
    assert {one.dtype for one in (*stepped, *model.ema.parameters())} == {torch.float32}
    assert run.attempts[-1].strategies == ([] if precision == "fp32" else [precision])
    assert ("amp/loss_scale" in run.metrics) == precision.endswith("fp16")


def test_master_weights_collect_updates_too_small_for_bfloat16(tmp_path):
    model = Regression({"net_optimizer": {"lr": 1e-6}})
    start = model.net[0].weight.detach().clone()
    state = milepost.load_checkpoint(train(tmp_path, "pure_bf16", model=model).checkpoints[-1].path)
    master = state["master_weights"]["net"]["0.weight"]
    assert 0 < (master - start).abs().max() < 1e-5
    assert torch.equal(state["model"]["net"]["0.weight"], master.bfloat16())


@pytest.mark.parametrize("precision", ["amp_fp16", "pure_fp16"])
def test_an_overflow_skips_every_optimizer_and_halves_the_scale_once(tmp_path, precision):
    run = train(tmp_path, precision, model=TwoModules(poisoned=[3]), save_ckpt_iter=1, max_iter=4, grad_accum_rounds=2)
    assert run.curve("amp/skipped").values.tolist() == [0, 0, 1, 0]
    assert run.curve("amp/loss_scale").values.tolist() == [65536, 65536, 65536, 32768]
    weights = [milepost.load_checkpoint(one.path)["model"] for one in run.checkpoints]
    for module, key in (("net", "0.weight"), ("head", "weight")):
        moved = [not torch.equal(weights[n][module][key], weights[n - 1][module][key]) for n in range(1, 5)]
        assert moved == [True, True, False, True]


@pytest.mark.parametrize("precision", ["amp_fp16", "pure_fp16"])
def test_gradients_are_unscaled_before_they_are_measured_and_clipped(tmp_path, precision):
    class Norm(milepost.Callback):
        def on_optimizer_step_begin(self, model, iteration=0):
            tensors = model.optimizer_dict["net"].param_groups[0]["params"]
            self.log("clipped", torch.cat([one.grad.flatten() for one in tensors]).norm())

    full, half = (
        train(tmp_path, one, one, TwoModules(), [milepost.GradClipCallback(1e-3), Norm()], max_iter=1)
        for one in ("fp32", precision)
    )
    assert full.curve("grad_norm/net").values[0] > 2e-3
    assert half.curve("grad_norm/net").values == pytest.approx(full.curve("grad_norm/net").values, rel=0.01)
    assert half.curve("clipped").values == pytest.approx(1e-3, rel=0.01)


@pytest.mark.parametrize("precision", HALF)
def test_a_resume_after_an_overflow_is_exact(tmp_path, precision):
    def go(name, steps):
        callbacks = [milepost.EMACallback(beta=0.5), milepost.GradClipCallback()]
        return train(tmp_path, precision, name, TwoModules(poisoned=[2]), callbacks, max_iter=steps)

    go("a", 3)
    assert_same_run(go("a", 6), go("whole", 6))
    assert final_state(go("a", 6), "model") != final_state(train(tmp_path, "fp32", "full", TwoModules()), "model")


def test_weights_that_a_callback_loads_during_set_up_reach_the_masters(tmp_path):
    class Loading(milepost.Callback):
        def on_model_init_end(self, model):
            nn.init.constant_(model.net[0].bias, 7)

    model = Regression()
    untouched = model.net[0].weight.detach().clone()
    run = train(tmp_path, "pure_bf16", model=model, callbacks=[Loading()], max_iter=1)
    assert model.net[0].bias.tolist() == [7] * 8
    assert torch.equal(
        milepost.load_checkpoint(run.checkpoints[0].path)["master_weights"]["net"]["0.weight"], untouched
    )
