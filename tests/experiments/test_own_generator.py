"""A user's network and method, from the launch to the commands."""

import json
import re
import shlex
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import milepost
from milepost.core.data.digits import Digits
from milepost.core.methods.dmd2 import DMD2
from milepost.core.methods.edm import EDM
from milepost.core.methods.stored import OwnClasses, stored_method
from milepost.core.networks.own import network_class
from milepost.experiments import edm as edm_script
from milepost.experiments.launch.config_layers import parse_arguments
from milepost.experiments.launch.generative.own_network import code_digest
from milepost.observers.outlets.mirrors import NO_MIRRORS
from tests.cli.conftest import cli  # noqa: F401
from tests.support.compare import assert_same_run
from tests.support.meddlers import Signal, callback
from tests.support.own_code import Direct, Net

QUICK = (
    *(
        "trainer.max_iter=4",
        "trainer.save_ckpt_iter=2",
        "trainer.ema_snapshot_iter=2",
        "dataloader_train.batch_size=128",
    ),
    *("trainer.callbacks.ema.type=power", "trainer.callbacks.sample_quality.num_samples=12"),
    "trainer.callbacks.sample_quality.num_real=40",
)
TEACHER = "teacher_config=" + " ".join(["tiny", *QUICK])
THEIRS = "from tests.support import own_code\nclass Net(own_code.Net): ...\nclass Direct(own_code.Direct): ...\n"


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "theirs.py").write_text(THEIRS)
    yield
    sys.modules.pop("theirs", None)


def train(method, *words, name="own"):
    ex = milepost.GenerativeExperiment(name, method)

    @ex.main
    def main():
        return ex.train_generator()

    teacher = [TEACHER] if issubclass(method, milepost.StudentMethod) else []
    return ex.run(config_updates=parse_arguments([*QUICK, *teacher, *words])[0]).result


def advised(text):
    return shlex.split(re.findall(r"^  milepost ((?:sample|eval|ema) .*)", text, re.MULTILINE)[-1])


class Unsampled(milepost.GenerativeMethod):
    training_step = EDM.training_step


class Flat(Direct):
    def run_sampler(self, net, noise, labels, steps):
        return noise.flatten(1)


class Stepless(Direct):
    def run_sampler(self, net, noise, labels): ...


class Unconfigured(Direct):
    Config = milepost.MethodConfig


class Bare(EDM):
    def build_net(self):
        return Net(1, 10)


class Untaught(milepost.StudentMethod):
    training_step = EDM.training_step

    def __init__(self, config):
        super().__init__(config)
        self.net = Net(1, 10)


class Narrow(Net):
    def forward(self, x, noise_level, labels):
        return x[:, :, :1]


class Failing(Net):
    def forward(self, x, noise_level, labels):
        return self.embed(x)


@pytest.mark.parametrize(
    ("method", "net", "message"),
    [
        (Unsampled, None, r"Unsampled must define run_sampler\(self, net, noise, labels, steps\)"),
        (Flat, None, r"Flat.run_sampler must return .* \(2, 1, 8, 8\), but it returned one of shape \(2, 64\)"),
        (Stepless, None, "Stepless.run_sampler must have the form"),
        (Unconfigured, None, "must be a subclass of milepost.GenerativeConfig"),
        (Bare, None, "name it in model.net._target_"),
        (Untaught, None, "no denoiser to take the teacher's weights"),
        (DMD2, Narrow, r"Narrow.forward must return a tensor shaped like x"),
        (DMD2, Failing, r"cannot sample 2 images .*RuntimeError.*test_own_generator.py, line"),
    ],
)
def test_a_broken_contract_is_named_before_there_is_a_run_or_a_teacher(tmp_path, method, net, message):
    with pytest.raises(milepost.UsageError, match=message):
        train(method, *([f"model.net._target_={net.__module__}:{net.__name__}"] if net else []))
    assert not list(tmp_path.glob("runs/[!.]*"))


def test_a_subclass_of_edm_may_assign_a_module_that_denoises_by_itself():
    class Blur(torch.nn.Conv2d):
        def forward(self, x, sigma, labels):
            return super().forward(x / (1 + sigma))

    class Blurring(EDM):
        def __init__(self, config):
            super().__init__(config)
            self.net = Blur(1, 1, 3, padding=1)

    assert train(Blurring, "trainer.max_iter=1") > 0


class WideConfig(milepost.GenerativeConfig):
    width: int = 2


class Wide(Direct):
    Config = WideConfig

    def __init__(self, config):
        super().__init__(config)
        self.net = torch.nn.Sequential(torch.nn.Conv2d(1, config.width, 1), torch.nn.Conv2d(config.width, 1, 1))


class Wrapping(EDM):
    def __init__(self, config):
        super().__init__(config)
        self.net = torch.nn.ModuleList([self.net, torch.nn.Linear(1, 1)])


def test_a_method_with_a_net_of_its_own_keeps_an_odd_size_and_gets_a_typed_config_from_commands(cli):  # noqa: F811
    np.savez("odd.npz", images=np.random.default_rng(0).integers(256, size=(128, 15, 15), dtype="uint8"))
    train(Wide, "name=a", "dataloader_train.path=odd.npz", "model.width=3", "trainer.validation_iter=None")
    assert cli("sample", "a", "--method", f"{__name__}:Wide", "-n", 2, "--out", "a.npz").code == 0
    assert np.load("a.npz")["images"].shape == (2, 1, 15, 15)
    with pytest.raises(milepost.UsageError, match="a cannot be a teacher"):
        train(DMD2, "model.teacher=a")
    with pytest.raises(milepost.UsageError, match="builds a net of its own, which EDM does not"):
        train(EDM, "model.net.type=method")

    def side(method, *words):
        updates = parse_arguments(["dataloader_train.path=odd.npz", *words])[0]
        plan = milepost.GenerativeExperiment("own", method)._plan(Path("runs"), [], updates, NO_MIRRORS)
        return plan.config.model.net.img_resolution

    assert side(Wide, "model.net.img_resolution=7") == 7
    assert (side(Wrapping), side(DMD2), side(EDM, "model.net.type=dit")) == (12, 12, 14)


def test_a_run_resumes_under_another_name_for_its_network_but_not_with_a_namesake(tmp_path):
    def resume(target, steps):
        words = ["name=a", "model.sample_steps=1", "trainer.validation_iter=None", f"trainer.max_iter={steps}"]
        train(EDM, *words, f"model.net._target_={target}")

    resume("theirs:Net", 1)
    resume("theirs.py:Net", 2)
    (tmp_path / "moved").mkdir()
    (tmp_path / "moved/theirs.py").write_text(THEIRS)
    with pytest.raises(milepost.UsageError, match=r"was started with model\.net\._target_"):
        resume("moved/theirs.py:Net", 3)
    (tmp_path / "theirs.py").unlink()
    resume("moved/theirs.py:Net", 3)
    assert milepost.open("runs")["a"].config["model"]["net"]["_target_"] == f"{tmp_path}/moved/theirs.py:Net"


class Normed(Net):
    def __init__(self):
        super().__init__(1, 10)
        self.blocks[0] = torch.nn.BatchNorm2d(4)


def test_a_network_with_a_batch_norm_trains_and_is_sampled_in_pure_half_precision(cli):  # noqa: F811
    target = f"{__name__}:Normed"
    words = ["strategy.precision=pure_bf16", "model.sample_steps=1", "trainer.validation_iter=None"]
    train(EDM, "name=a", f"model.net._target_={target}", "trainer.max_iter=1", *words)
    for weights in ("net", "ema"):
        assert cli("sample", "a", "--net", target, "--weights", weights, "-n", 2, "--out", "a.npz").code == 0


def test_a_checkpoint_of_the_release_asks_for_a_method_only_if_it_may_draw_images():
    meta = {"method": "mine", "config": {"model": Direct().config.model_dump()}}
    with pytest.raises(milepost.UsageError, match="by the method 'mine', and a command imports no code"):
        stored_method(meta, OwnClasses())
    assert type(stored_method(meta, OwnClasses(method="tests.support.own_code:Direct"))) is Direct
    with pytest.raises(milepost.UsageError, match=r"which is no milepost\.GenerativeMethod"):
        stored_method({"method": "classify", "config": {"model": {"width": 64}}}, OwnClasses())


def test_the_check_leaves_the_generators_and_the_modes_as_they_were():
    method = Direct()
    state = torch.get_rng_state()
    method._check_contract()
    assert torch.equal(torch.get_rng_state(), state) and method.net.training
    with pytest.raises(milepost.UsageError, match="must define run_sampler"):
        milepost.Trainer().run(Unsampled(), Digits())


def test_a_run_whose_scoring_fails_is_not_complete_until_a_relaunch_has_scored_it():
    class Brittle(Direct):
        broken = True

        def run_sampler(self, net, noise, labels, steps):
            if self.broken and len(noise) == 12 and self.steps > 2:
                raise RuntimeError("out of memory")
            return super().run_sampler(net, noise, labels, steps)

        def training_step(self, data_batch, iteration):
            self.steps = iteration
            return super().training_step(data_batch, iteration)

    with pytest.raises(milepost.MilepostError, match=r"no result, because .*'sample_quality' failed: .*out of memory"):
        train(Brittle, "name=a", "trainer.validation_iter=2")
    run = milepost.open("runs")["a"]
    assert (run.status, run.checkpoints[-1].step) == ("FAILED", 4)
    Brittle.broken = False
    assert train(Brittle, "name=a") == train(Brittle, "name=b")
    assert run.status == "COMPLETED" and run.curve("eval/fd").steps.tolist() == [2, 4]


def test_commands_import_a_method_only_when_it_is_named_and_give_it_all_its_weights(cli, capsys):  # noqa: F811
    result = train(network_class("theirs:Direct"), "name=a", name="edm")  # The name of a built-in one.
    closing = advised(capsys.readouterr().out)
    del sys.modules["theirs"]
    assert cli("ema", "a", "--sigma-rel", 0.05, "--out", "ema.h5").code == 0
    assert cli("export", "a", "x.h5").code == 0
    refusals = [cli(*line.split()) for line in ("sample x.h5", "eval ema.h5", "ema a --sigma-rel 0.05 0.1")]
    assert [one.code for one in refusals] == [2, 2, 2] and "theirs" not in sys.modules
    assert advised(refusals[0].err) == ["sample", "x.h5", "--method", "theirs.py:Direct"]
    for words in (closing, *(advised(one.err) for one in refusals)):
        assert cli(*words).code == 0, words

    def score(*words):
        return json.loads(cli("eval", *words, "--method", "theirs:Direct", "--json").out)[0]["scores"]["eval/fd"]

    assert score("x.h5") == result and score("ema.h5") == pytest.approx(result, rel=1e-3)
    assert "trained with 'Direct'" in cli("sample", "a", "--method", "milepost.core.methods.edm:EDM").err
    assert "not a subclass" in cli("sample", "a", "--method", "theirs:Net").err
    assert "leave out --net" in cli(*closing, "--net", "theirs:Net").err
    next(iter(one for one in milepost.open("runs")["a"].checkpoints if one.step == 2)).path.unlink()
    assert "needs model.mean" in cli(*advised(refusals[2].err), "--step", 2).err


def test_a_strangers_network_is_imported_only_where_it_is_named(cli, capsys):  # noqa: F811
    named = "model.net._target_=theirs:Net"
    result = train(EDM, "name=t", named, "model.net.width=6", "model.sample_steps=2")
    assert cli("export", "t", "x.h5").code == 0
    del sys.modules["theirs"]
    for line in ("sample x.h5", "eval t", "export t out --as diffusers"):
        code, _, err = cli(*line.split())
        assert code == 2 and f"milepost {line} --net theirs.py:Net\n" in err
    with pytest.raises(milepost.UsageError, match=r"model\.net\._target_='theirs\.Net'"):
        train(EDM, "fork=x.h5")
    with pytest.raises(milepost.UsageError, match=r"If you trust it, add: model\.net\._target_=theirs\.py:Net$"):
        train(DMD2, "model.teacher=x.h5")
    assert "theirs" not in sys.modules

    assert json.loads(cli("eval", "x.h5", "--net", "theirs.py:Net", "--json").out)[0]["scores"]["eval/fd"] == result
    train(EDM, "fork=x.h5", "name=fork", named, "trainer.max_iter=5")
    train(DMD2, "name=student", "model.teacher=x.h5", "model.net._target_=theirs.py:Net")
    runs = milepost.open("runs")
    assert runs["fork"].config["model"]["net"]["width"] == runs["student"].config["model"]["net"]["width"] == 6
    assert cli("sample", "student", "--net", "theirs:Net", "--weights", "teacher", "-n", 1).code == 0


def test_a_named_configs_sizes_give_way_but_the_users_own_are_refused(tmp_path):
    (tmp_path / "my.yaml").write_text("model.net: {_target_: 'theirs:Net', width: 6}")

    def net(*words):
        updates, names = parse_arguments(["tiny", *words])
        return edm_script.ex._plan(tmp_path, names, updates, NO_MIRRORS).config.model_dump()["model"]["net"]

    assert net("my.yaml")["width"] == 6 and "model_channels" not in net("my.yaml")
    assert net("my.yaml", "model.net._target_=theirs.py:Net")["width"] == 6
    assert net("my.yaml", "model.net._target_=tests.support.own_code:Spanless")["width"] == 4
    assert "width" not in net("my.yaml", "model.net._target_=None")
    with pytest.raises(milepost.UsageError, match=r"unknown key 'model\.net\.model_channels'"):
        net("my.yaml", "model.net.model_channels=8")
    with pytest.raises(milepost.UsageError, match="Did you mean '_target_'"):
        net("model.net.target=theirs:Net")


def test_a_run_resumes_after_its_network_has_gained_an_argument(tmp_path):
    words = ["name=a", "model.net._target_=theirs:Net", "model.sample_steps=1", "trainer.validation_iter=None"]
    code = "from tests.support import own_code\nclass Net(own_code.Net):\n  def __init__(self, ARGUMENTS):\n"
    for steps, arguments in ((1, "width=5"), (2, "width=7, gain=1.0")):
        (tmp_path / "theirs.py").write_text(code.replace("ARGUMENTS", arguments) + "    super().__init__(1, 10, width)")
        sys.modules.pop("theirs", None)
        train(EDM, *words, f"trainer.max_iter={steps}")
    run = milepost.open("runs")["a"]
    assert (run.step, run.config["model"]["net"]["width"], run.config["model"]["net"]["gain"]) == (2, 5, 1.0)


def test_a_script_that_trains_when_it_is_imported_is_stopped(cli, tmp_path):  # noqa: F811
    milepost.Trainer({"name": "a", "trainer": {"max_iter": 1}}).run(Direct(), Digits())
    (tmp_path / "eager.py").write_text(f"{THEIRS}import milepost\nmilepost.Trainer().run(Direct(), [])\n")
    assert 'under `if __name__ == "__main__":`' in cli("sample", "a", "--method", "eager.py:Direct").err
    assert list(milepost.open("runs")) == ["a"]


def test_a_teacher_is_another_when_the_networks_code_is(tmp_path):
    code = "from torch import nn\nGAIN = 1\nx = 1\ndef act(x): return GAIN * x\nclass Net(nn.Module):\n  f = act\n"
    edits = [("", ""), ("x = 1", "x = 2"), ("f = act", "f = act  # Why."), ("GAIN = 1", "GAIN = 2"), ("* x", "+ x")]
    digests = []
    for index, edit in enumerate(edits):
        (tmp_path / f"edited_{index}.py").write_text(code.replace(*edit))
        digests.append(code_digest(network_class(f"edited_{index}:Net")))
        del sys.modules[f"edited_{index}"]
    assert len(set(digests[:3])) == 1 and len(set(digests)) == 3


SCRIPT = """
import milepost
from milepost.core.methods.dmd2 import DMD2
from tests.support import own_code

class Inline(own_code.Net): ...
class Mine(DMD2): ...

ex = milepost.GenerativeExperiment("mine", Mine)
ex.add_config(model={"net": {"_target_": Inline, "width": 5}, "student_update_freq": 2})

@ex.automain
def main():
    return ex.train_generator()
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/inline-script.py").write_text(SCRIPT)
    yield tmp_path / "code/inline-script.py"
    sys.modules.pop("inline-script", None)


def test_classes_of_the_launched_script_resume_exactly_and_are_sampled_as_advised(cli, launch, script):  # noqa: F811
    words = advised(launch(script, "with", *QUICK, TEACHER, "name=a").expect().output)
    stopped = [*QUICK, TEACHER, "name=b", "strategy.recompute=True", *callback("kill", Signal, steps=[3])]
    launch(script, "with", *stopped).expect(-signal.SIGKILL)
    script.write_text(SCRIPT + "# An edit.\n")
    launch(script, "with", "resume=b").expect()
    runs = milepost.open("runs")
    assert len(runs) == 3  # They share a teacher.
    assert_same_run(runs["b"], runs["a"])
    assert words[2:6] == ["--method", "code/inline-script.py:Mine", "--net", "code/inline-script.py:Inline"]
    assert cli(*words[:-1], "a.npz").code == 0 and np.load("a.npz")["images"].std() > 0


@pytest.mark.soak
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_an_own_network_trains_and_forks_on_two_ranks(cli, launch_ranks, script, kind):  # noqa: F811
    words = [*QUICK, TEACHER, f"trainer.{kind}=True", "strategy.precision=pure_bf16"]
    launch_ranks(2, script, "with", *words, "name=a").expect()
    launch_ranks(2, script, "with", "fork=a@2", "name=b").expect()
    runs = milepost.open("runs")
    assert_same_run(runs["b"], runs["a"])
    assert cli(*advised(cli("eval", "a").err)).code == 0
