import inspect
import sys

import pytest
import torch

import milepost
from milepost.core.training.hooks.callback import HOOK_LEVELS
from tests.support.compare import curves, final_state, leaves
from tests.support.toys import Regression, regression_data, train


class Recorder(milepost.Callback):
    """Notes every hook with its arguments, bound by the base class's signature."""

    def __init__(self):
        self.calls = []
        for hook in HOOK_LEVELS:
            setattr(self, hook, self._noting(hook))

    def _noting(self, hook):
        def note(*arguments, **keywords):
            bound = inspect.signature(getattr(milepost.Callback, hook)).bind(self, *arguments, **keywords).arguments
            self.calls.append((hook, {name: value for name, value in bound.items() if name != "self"}))

        return note

    def outline(self):
        numbers = ("iteration", "accum_iter", "step", "idx")
        return [(hook, *(given[name] for name in numbers if name in given)) for hook, given in self.calls]


def test_hooks_fire_in_the_documented_order(tmp_path):
    recorder = Recorder()
    data, validation = regression_data(32), regression_data(16)
    train(
        tmp_path,
        callbacks=[recorder],
        data=data,
        validation=validation,
        max_iter=2,
        grad_accum_rounds=2,
        validation_iter=2,
    )

    def step(n):
        each_pass = ("on_training_accum_step_begin", "on_backward_begin", "on_after_backward")
        micro = [(hook, n, i) for i in (0, 1) for hook in each_pass]
        update = [(hook, n) for hook in ("on_optimizer_step_begin", "on_before_zero_grad", "on_training_step_end")]
        return [("on_training_step_begin", n), *micro, *update]

    outline = recorder.outline()
    announced = [call for call in outline if call[0] == "on_save_checkpoint_success"]
    assert announced == [("on_save_checkpoint_success", 0), ("on_save_checkpoint_success", 2)]
    assert outline.index(("on_save_checkpoint_end", 0)) < outline.index(announced[0])
    assert outline.index(announced[0]) < outline.index(("on_save_checkpoint_start", 2))
    outline.remove(announced[0])  # It comes whenever the background write happens to end.
    assert outline == [
        *[("on_app_begin",), ("on_model_init_start",), ("on_model_init_end",)],
        *[("on_optimizer_init_start",), ("on_optimizer_init_end",)],
        *[("on_load_checkpoint_start",), ("on_load_checkpoint_end", 0)],
        *[("on_dataloader_init_start", 0), ("on_dataloader_init_end", 0), ("on_train_begin", 0)],
        *[("on_save_checkpoint_start", 0), ("on_save_checkpoint_end", 0)],
        *[("on_train_epoch_begin", 1), *step(1), *step(2), ("on_train_epoch_end", 2)],
        ("on_validation_begin", 2, 0),
        *[(hook, 2, i, 0) for i in (0, 1) for hook in ("on_validation_step_begin", "on_validation_step_end")],
        ("on_validation_end", 2, 0),
        *[("on_save_checkpoint_start", 2), ("on_save_checkpoint_end", 2), ("on_save_checkpoint_success", 2)],
        *[("on_train_end", 2), ("on_app_end", 2)],
    ]


def test_hooks_get_the_model_the_batch_and_the_results(tmp_path):
    recorder, model, data = Recorder(), Regression(), regression_data()
    run = train(tmp_path, model=model, callbacks=[recorder], data=data, validation=data, max_iter=1, validation_iter=1)

    for hook, given in recorder.calls:
        assert list(given) == list(inspect.signature(getattr(milepost.Callback, hook)).parameters)[1:]
        assert given.get("model", model) is model
        if "loss_dict" in given:
            error = given["output_batch"]["prediction"] - given["data_batch"][1]
            assert given["loss_dict"]["total_loss"] == error.square().mean()
    last = dict(recorder.calls)
    assert last["on_training_accum_step_begin"]["data_batch"] is last["on_training_step_end"]["data_batch"]
    assert last["on_dataloader_init_end"]["dataloader_train"].dataset is data
    assert last["on_dataloader_init_end"]["dataloader_val"].dataset is data
    assert last["on_save_checkpoint_success"]["path"] == str(run.checkpoints[-1].path)


def test_app_end_fires_after_an_error_and_nothing_is_saved(tmp_path):
    class Failing(milepost.Callback):
        def on_optimizer_step_begin(self, model, iteration=0):
            if iteration == 3:
                raise RuntimeError("out of luck")

    recorder = Recorder()
    with pytest.raises(RuntimeError, match="out of luck"):
        train(tmp_path, callbacks=[Failing(), recorder], save_ckpt_iter=2)

    run = milepost.open(tmp_path)["a"]
    assert recorder.outline()[-1] == ("on_app_end", 3)
    assert "on_train_end" not in dict(recorder.calls)
    assert (run.status, [checkpoint.step for checkpoint in run.checkpoints]) == ("FAILED", [0, 2])
    assert "out of luck" in run.attempts[-1].fail_trace[-1]


def test_training_equals_a_plain_pytorch_loop(tmp_path):
    callbacks = {
        "clip": {"_target_": "milepost.GradClipCallback", "grad_norm": 0.5},
        "ema": {"_target_": "milepost.EMACallback", "type": "power", "gamma": 2.0},
        "slow": {"_target_": "milepost.EMACallback", "beta": 0.9, "ema_name": "slow"},
    }
    model = Regression({"net_optimizer": {"lr": 0.01}}, dropout=0)
    run = train(tmp_path, model=model, callbacks=callbacks, max_iter=10, grad_accum_rounds=2)

    net, batches = Regression(dropout=0).net, milepost.Batches(regression_data(), 8)
    optimizer = torch.optim.Adam(net.parameters(), 0.01, fused=True)
    averages = {name: [p.detach().double() for p in net.parameters()] for name in ("ema", "slow")}
    losses, norms = [], []
    for n in range(1, 11):
        optimizer.zero_grad()
        parts = [(net(x) - y).square().mean() for x, y in (next(batches), next(batches))]
        for part in parts:
            (part / 2).backward()
        losses.append((parts[0].item() + parts[1].item()) / 2)
        norms.append(torch.nn.utils.clip_grad_norm_(net.parameters(), 0.5).item())
        optimizer.step()
        for name, beta in (("ema", (1 - 1 / n) ** 3), ("slow", 0.9)):
            averages[name] = [
                beta * old + (1 - beta) * p.detach().double()
                for old, p in zip(averages[name], net.parameters(), strict=True)
            ]

    assert leaves(model.net.state_dict()) == leaves(net.state_dict())
    assert run.curve("loss/total_loss").steps.tolist() == list(range(1, 11))
    assert run.curve("loss/total_loss").values.tolist() == losses
    assert run.curve("grad_norm/net").values.tolist() == norms and max(norms) > 0.5
    assert run.curve("ema/ema_beta").values.tolist() == [(1 - 1 / n) ** 3 for n in range(1, 11)]
    assert run.curve("lr/net").values.tolist() == [0.01] * 10
    for name, expected in averages.items():
        torch.testing.assert_close([p.double() for p in getattr(model, name).parameters()], expected, rtol=0, atol=2e-7)


def test_a_named_run_resumes_to_the_same_bits(tmp_path):
    callbacks = {"ema": {"_target_": "milepost.EMACallback", "beta": 0.9}}
    unbroken = train(tmp_path, "unbroken", callbacks=callbacks, max_iter=9)
    train(tmp_path, callbacks=callbacks, max_iter=4)
    resumed = train(tmp_path, callbacks=callbacks, max_iter=9)

    assert [attempt.base and attempt.base.step for attempt in resumed.attempts] == [None, 4]
    assert curves(resumed) == curves(unbroken)
    assert final_state(resumed) == final_state(unbroken)


def test_the_ct_ratio_that_a_step_uses_is_the_one_logged_for_it(tmp_path):
    class Noting(Regression):
        def training_step(self, data_batch, iteration):
            self.log("used", self.ratio)
            return super().training_step(data_batch, iteration)

    run = train(tmp_path, model=Noting(), callbacks=[milepost.CTScheduleCallback(kimg_per_stage=0.016)])

    assert run.curve("ct_schedule/stage").values.tolist() == [0, 0, 1, 1, 2, 2]
    assert run.curve("used").values.tolist() == [0.5, 0.5, 0.75, 0.75, 0.875, 0.875]
    assert run.curve("ct_schedule/ratio").values.tolist() == run.curve("used").values.tolist()


def test_an_infinite_gradient_skips_the_update_and_nothing_else(tmp_path):
    class Poison(milepost.Callback):
        def on_optimizer_step_begin(self, model, iteration=0):
            if iteration == 3:
                model.net[0].weight.grad[0, 0] = torch.inf

    callbacks = [Poison(), milepost.GradClipCallback(), milepost.EMACallback(beta=0.5)]
    run = train(tmp_path, callbacks=callbacks, max_iter=4, save_ckpt_iter=1)

    before, skipped, after = (milepost.load_checkpoint(checkpoint.path) for checkpoint in run.checkpoints[2:])
    assert leaves(skipped["model"]["net"]) == leaves(before["model"]["net"]) != leaves(after["model"]["net"])
    assert leaves(skipped["optimizer"]) == leaves(before["optimizer"])
    assert leaves(skipped["model"]["ema"]) != leaves(before["model"]["ema"])
    assert skipped["data"]["position"] == 24
    assert run.curve("grad_clip/skipped_steps").values.tolist() == [0, 0, 1, 1]


def test_the_global_batch_decides_the_accumulation():
    config = {"trainer": {"batch_size_global": 32}, "dataloader_train": {"batch_size": 8}}
    assert milepost.Trainer(config).config.trainer.grad_accum_rounds == 4
    with pytest.raises(milepost.MilepostError, match="not a multiple"):
        milepost.Trainer({**config, "dataloader_train": {"batch_size": 5}})


def test_gradient_norms_cannot_be_fixed_before_the_gradients_are_complete(tmp_path):
    class Early(milepost.Callback):
        def on_backward_begin(self, *arguments, **keywords):
            self.trainer.grad_norms()

    with pytest.raises(milepost.UsageError, match=r"in on_backward_begin.*on_optimizer_step_begin"):
        train(tmp_path, callbacks=[Early(), milepost.GradClipCallback()])


class Scaled(Regression):
    """The gradient of `scale` is 1 in every step."""

    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(()))

    def training_step(self, data_batch, iteration):
        return self.scale + self.net(data_batch[0]).mean()


def test_a_parameter_group_that_a_callback_adds_gets_each_steps_own_gradient(tmp_path, capsys):
    class Adding(milepost.Callback):
        def on_optimizer_init_end(self, model):
            model.optimizer_dict["net"].add_param_group({"params": [model.scale]})

    model = Scaled()
    train(tmp_path, model=model, callbacks=[Adding()])
    assert model.scale.grad == 1
    assert model.scale.item() == pytest.approx(1 - 6 * 1e-3)
    assert "warning" not in capsys.readouterr().err


def test_parameters_that_get_gradients_and_no_updates_are_named_once(tmp_path, capsys):
    class Thawing(milepost.Callback):
        def on_training_step_begin(self, model, iteration=0):
            print(f"step {iteration}", file=sys.stderr)
            model.net[0].bias.requires_grad_(iteration > 2)

    model = Scaled()
    model.net[0].requires_grad_(False)
    train(tmp_path, model=model, callbacks=[Thawing()], validation_iter=2)
    said = [line.partition(" get gradients")[0].split()[-1] for line in capsys.readouterr().err.splitlines()]
    assert said == ["1", "scale", "2", "3", "4", "net.0.bias", "5", "6"]
