"""The guard in a loop of one's own. What a run must equal is a clean one, or a plain loop that leaves the step out."""

import contextlib
import math
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks
from torchdata.stateful_dataloader import StatefulDataLoader

import milepost
from tests.core.run.test_epochs import (  # noqa: F401
    WITH_WORKERS,
    WITHOUT_WORKERS,
    Cut,
    PlainRun,
    Script,
    forget_accelerate,
    splits,
    usual,
)
from tests.support.compare import curves, leaves

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital", "ignore:Detected call of `lr_scheduler")
NAN = float("nan")
ONE_SHOT = "accelerate's torchdata"  # Its first pass is drawn as it is prepared.


class Struck(Script):
    """`once` and `always` map a step to its fault, which is a method's name."""

    def __init__(self, make_loader=WITHOUT_WORKERS["shuffled"], once=(), always=(), left_out=(), cut_at=None):
        super().__init__(make_loader)
        self.once = dict(once)
        self.always = dict(always)
        self.left_out = left_out
        self.cut_at = cut_at
        self.executed = []

    def step(self, run, x):
        self.executed.append(run.step)
        fault = self.once.pop(run.step, None) or self.always.get(run.step)
        if fault == "weights":
            self.model[0].weight.data[0, 0] = 1e6
        loss = (self.model(x * {"batch": NAN, "outlier": 1e3}.get(fault, 1)) - 1).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        if fault == "gradient":
            self.model[0].weight.grad.fill_(NAN)
        if run.step not in self.left_out:
            self.optimizer.step()
        if fault == "moment":
            self.optimizer.state[self.model[0].weight]["exp_avg"].fill_(NAN)
        run.log({"loss": loss})
        self.reach(run.step)

    @property
    def bits(self):
        return leaves([self.model.state_dict(), self.optimizer.state_dict()])


def steps(script, run, last=40):
    for _ in run.steps(last):
        script.step(run, torch.randn(64, 3))


def launch(name, shape=steps, guard=None, options=(), **faults):
    script = Struck(**faults)
    options = {"save_every": 10, "guard": milepost.Guard("loss", **guard or {}), **dict(options)}
    with contextlib.suppress(Cut), milepost.start(name, state=script.state, **options) as run:
        shape(script, run)
    return script


def kinds(run):
    return [(one.step, one.kind) for one in run.incidents]


def assert_as_clean(stored, shape, once, options=(), **others):
    clean = launch("clean", shape, options={**dict(options), "guard": None}, **others)
    struck = launch("a", shape, options=options, once=once, **others)
    assert struck.bits == clean.bits
    assert curves(stored()) == curves(stored("clean"))
    assert [one.kind for one in stored().incidents] == ["transient"] * len(once)
    assert stored().status == "COMPLETED"
    assert [one.inexact for one in stored().attempts if one.inexact] == []
    return struck


def test_a_glitch_leaves_the_bits_and_curves_of_a_clean_run(stored):
    struck = assert_as_clean(stored, steps, {27: "weights"})
    assert struck.executed == [*range(1, 28), *range(21, 41)]
    run = stored()
    [incident] = run.incidents
    assert (incident.step, incident.cause, incident.device, incident.attempt) == (27, "spike", "cpu", 1)
    assert incident.host == run.attempts[0].host["hostname"]
    assert "steps 21 to 26 match" in incident.evidence and "step 27 differs from the try" in incident.evidence
    assert [(one.status, one.verdict) for one in run.attempts[1:]] == [("COMPLETED", "verified")]
    assert [(one.kind, one.step) for one in run.alerts] == [("incident", 27)]


@pytest.mark.parametrize(
    ("fault", "options"),
    [("batch", {"save_every": None}), ("gradient", {"keep_last": 1}), ("moment", {"save_every": 1, "keep_last": 1})],
)
def test_a_glitch_may_reach_a_checkpoint_before_it_shows(stored, fault, options):
    last = {"batch": 40, "gradient": 40, "moment": 39}[fault]  # No loss shows the last two.
    assert_as_clean(stored, steps, dict.fromkeys([1, 19, 30, last], fault), options)
    for path in Path("runs/a/checkpoints").iterdir():
        assert all(one.isfinite().all() for one in milepost.load_checkpoint(path)["model"].values())
    if "keep_last" in options:
        assert [one.step for one in stored().checkpoints] == [0, 40]
        assert len(list(Path("runs/a/checkpoints").iterdir())) == 2


QUICK_LOADERS = ("own generator", "counting sampler", "accelerate", "stream", "stream with state")


@pytest.mark.parametrize(
    "make_loader",
    [
        pytest.param(one, id=name, marks=() if name in QUICK_LOADERS else pytest.mark.soak)
        for name, one in (WITHOUT_WORKERS | WITH_WORKERS).items()
        if name != ONE_SHOT
    ],
)
def test_it_goes_back_within_an_epoch_and_into_an_earlier_one(stored, make_loader):
    once = dict.fromkeys([2, 4, 6, 12], "batch")
    assert_as_clean(stored, usual, once, {"save_every": 3}, make_loader=make_loader)


def plain_epochs(script, run):
    for epoch in range(4):
        script.before_epoch(run, epoch)
        for _ in run.steps(5 * epoch + 5):
            script.step(run, torch.randn(8, 3))
        script.after_epoch(run, epoch)


def steps_in_epochs(script, run):
    for epoch in run.epochs(4):
        for _ in run.steps(5 * epoch + 5):
            script.step(run, torch.randn(8, 3))
        script.after_epoch(run, epoch)


def batches_alone(script, run):
    for epoch in range(4):
        for x in run.batches(script.loader):
            script.step(run, x)
        script.after_epoch(run, epoch)


def two_phases(script, run):
    usual(script, run, 2)
    torch.rand(())
    steps(script, run, 11)
    usual(script, run, 2)


def two_loaders(script, run):
    for epoch in run.epochs(2):
        for x in run.batches(one for one in torch.randn(4, 2, 3)):
            script.step(run, x)
        for x in run.batches(list(torch.randn(4, 2, 3))):
            script.step(run, x)
        script.after_epoch(run, epoch)


def validating(script, run):
    validation, _ = splits(num_workers=1, persistent_workers=True)
    for _ in run.epochs(4):
        for x in run.batches(script.loader):
            script.step(run, x)
        run.log({"first": next(iter(validation)).sum()})


@pytest.mark.parametrize("shape", [plain_epochs, steps_in_epochs, batches_alone, two_phases, two_loaders, validating])
def test_it_finds_its_way_back_in_loops_of_any_shape(stored, shape):
    assert_as_clean(stored, shape, dict.fromkeys([5, 6, 9, 12, 16], "batch"), {"save_every": 7})


def test_the_rest_of_an_epoch_that_is_left_has_sound_weights_and_no_effect(stored):
    seen = []

    def shape(script, run):
        for _ in run.epochs(3):
            for x in run.batches(script.loader):
                script.step(run, x)
            seen.append((run.replaying, bool(script.model[0].weight.isfinite().all())))
            run.alert(f"epoch over at {run.step}")
            run.add_artifact(f"{run.step}.txt", b"")

    launch("a", shape, once={6: "batch"})
    assert seen == [(False, True), (True, True), (False, True), (False, True), (False, True)]
    assert [one.step for one in stored().alerts if one.kind == "script"] == [4, 8, 12]
    assert sorted(stored().artifacts) == ["12.txt", "4.txt", "8.txt"]


def test_an_error_in_the_rest_of_an_epoch_that_is_left_says_what_to_do():
    def shape(script, run):
        for _ in run.epochs(3):
            for x in run.batches(script.loader):
                script.step(run, x)
            run.log({"mean": 1 / (not run.replaying)})

    with pytest.raises(ZeroDivisionError, match="Run the same command again"):
        launch("a", shape, once={6: "batch"})
    assert launch("a", shape).bits == launch("clean", shape).bits


def leaves_epochs(script, run):
    for _ in run.epochs(3):
        for x in run.batches(script.loader):
            script.step(run, x)
        if run.replaying:
            break
    assert run.step == 12


def breaks_at_nan(script, run):
    for _ in run.steps(12):
        script.step(run, torch.randn(8, 3))
        if script.model[0].weight.isnan().any():
            break


def reads_once(script, run):
    for x in run.batches(iter(torch.randn(12, 4, 3))):
        script.step(run, x)


@pytest.mark.parametrize("shape", [leaves_epochs, breaks_at_nan, reads_once, usual])
def test_where_the_process_cannot_go_back_the_same_command_does(stored, shape):
    data = {"make_loader": WITHOUT_WORKERS[ONE_SHOT if shape is usual else "shuffled"]}
    with pytest.raises(milepost.MilepostError, match="Run the same command again"):
        launch("a", shape, once={6: "batch"}, **data)
    assert kinds(stored()) == [(6, "open")]
    assert launch("a", shape, **data).bits == launch("clean", shape, **data).bits
    assert kinds(stored()) == [(6, "transient")]


@pytest.mark.parametrize("fault", ["batch", "gradient"])
def test_a_nan_that_recurs_stops_with_the_step_before_saved(stored, fault):
    for _ in range(2):
        with pytest.raises(milepost.MilepostError, match=r"Step 29 is saved.*\n  milepost replay a@30\.\.30 -- "):
            launch("a", guard={"tries": 1}, always={30: fault})
        run = stored()
        assert (run.status, kinds(run), run.incidents[0].decision) == ("FAILED", [(30, "reproducible")], "stop")
        [cause] = run.attempts[-1].fail_trace
        assert "the guard has stopped run 'a'" in cause
        before = launch("before", lambda script, run: steps(script, run, 29))
        assert leaves(milepost.load_checkpoint(run.checkpoints[-1].path)["model"]) == leaves(before.model.state_dict())

    mended = launch("a")
    assert mended.executed[0] == 30 and mended.bits == launch("clean").bits
    assert [(one.kind, one.decision) for one in stored().incidents] == [("reproducible", "go on")]


def test_a_script_that_catches_the_stop_saves_nothing(stored):
    def catching(script, run):
        with contextlib.suppress(milepost.MilepostError):
            steps(script, run)
        run.save()

    launch("a", catching, always={15: "batch"})
    assert (stored().status, stored().checkpoints[-1].step) == ("INTERRUPTED", 14)


def test_a_spike_that_recurs_is_trained_through_as_without_a_guard(stored):
    faults = {"always": {25: "outlier", 26: "outlier"}}
    assert launch("a", **faults).bits == launch("unguarded", options={"guard": None}, **faults).bits
    assert curves(stored()) == curves(stored("unguarded"))
    assert kinds(stored()) == [(25, "reproducible")]
    assert "steps 21 to 25 match" in stored().incidents[0].evidence


def test_a_skipped_step_is_as_one_without_its_update_also_in_a_resume_without_a_guard(stored):
    always = {1: "batch", 14: "gradient", 25: "outlier", 26: "batch", 27: "batch"}
    skipping = {"on_nan": "skip", "on_spike": "skip"}
    plain = launch("plain", options={"guard": None}, always=always, left_out=always)
    assert launch("a", guard=skipping, always=always).bits == plain.bits
    assert [(one.step, one.decision) for one in stored().incidents] == [(step, "skip") for step in always]
    assert curves(stored()) == curves(stored("plain"))
    assert milepost.open("runs").table(["verdict"]).loc["a", "verdict"] == "verified"

    launch("b", guard=skipping, always=always, cut_at=29)
    stored("b").checkpoints[-1].path.unlink()
    resumed = launch("b", options={"guard": None}, always=always)
    assert resumed.executed[0] <= 26 and resumed.bits == plain.bits


def test_a_skip_takes_back_a_batch_norm_and_only_that_batchs_share_of_accumulated_gradients():
    def train(name, guard):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
        optimizer = torch.optim.Adam(model.parameters())
        with milepost.start(name, state={"model": model, "optimizer": optimizer}, guard=guard) as run:
            for step in run.steps(12):
                x = torch.randn(8, 3) * (NAN if step == 6 else 1)
                if guard or step != 6:
                    loss = model(x).abs().mean()
                    loss.backward()
                    run.log({"loss": loss})
                if step % 4 == 0:
                    optimizer.step()
                    optimizer.zero_grad()
        return leaves(model.state_dict())

    assert train("a", milepost.Guard("loss", on_nan="skip")) == train("plain", None)


@pytest.mark.parametrize("place", [2, 3])
def test_other_data_is_the_next_batch(stored, place):
    data = torch.randn(4, 4, 3)
    data[place] = NAN
    taken = {}

    def shape(script, run):
        for _ in run.epochs(2):
            for x in run.batches(data):
                taken[run.step] = run.batch
                script.step(run, x)

    whole = launch("a", shape, {"on_nan": "other_data"})
    sound = [index for index in range(4) if index != place]
    assert [taken[step] for step in range(1, 7)] == sound * 2
    assert stored().step == 6 and all(map(math.isfinite, stored().curve("loss").values))
    for cut_at in (4, 5, 6, None):
        cut = launch("cut", shape, {"on_nan": "other_data"}, {"save_every": 1}, cut_at=cut_at)
    assert cut.bits == whole.bits


def test_other_data_is_drawn_anew(stored):
    torch.manual_seed(0)
    drawn = []

    def shape(script, run):
        for step in run.steps(8):
            x = torch.randn(8, 3)
            if step == 5:
                drawn.append(x)
            script.step(run, x * NAN if drawn and x.equal(drawn[0]) else x)

    launch("a", shape, {"on_nan": "other_data"})
    assert [one.equal(drawn[0]) for one in drawn] == [True, True, False]
    assert [(one.step, one.decision) for one in stored().incidents] == [(5, "other data")]


def test_tries_are_bounded(stored):
    with pytest.raises(milepost.MilepostError, match="had 4 incidents with no sound step"):
        launch("a", guard={"on_nan": "skip", "tries": 3}, always=dict.fromkeys(range(15, 41), "batch"))
    assert kinds(stored()) == [(15, "reproducible"), (16, "reproducible"), (17, "reproducible"), (18, "open")]

    def failing_ever_earlier(script, run):
        for step in run.steps(40):
            script.step(run, torch.randn(8, 3) * (NAN if step == 20 - len(stored("b").attempts) else 1))

    with pytest.raises(milepost.MilepostError, match="had 6 incidents"):
        launch("b", failing_ever_earlier)


def test_a_second_try_that_lacks_state_is_not_called_exact(stored):
    script = Struck(once={25: "weights"})
    with milepost.start("a", state={"model": script.model}, save_every=10, guard=milepost.Guard("loss")) as run:
        steps(script, run)
    assert stored().attempts[1].verdict == "diverged"
    assert "step 21 differs" in stored().incidents[0].evidence


def test_a_fork_goes_back_with_its_own_settings_and_a_rewind_forgets_later_decisions(stored):
    def faster(name, **faults):
        script = Struck(**faults)
        script.optimizer.param_groups[0]["lr"] = 0.2
        with milepost.start(name, state=script.state, fork="a@20", guard=milepost.Guard("loss")) as run:
            steps(script, run)
        return script

    launch("a", guard={"on_nan": "skip"}, always={15: "batch", 25: "batch"})
    assert faster("struck", once={22: "batch"}).bits == faster("calm").bits
    assert kinds(stored("struck")) == [(15, "reproducible"), (22, "transient")]
    rewound = launch("a", options={"rewind": 20}, once={33: "batch"})
    assert kinds(stored()) == [(15, "reproducible"), (33, "transient")]
    assert rewound.bits == launch("plain", options={"guard": None}, left_out=[15]).bits


def test_a_fault_in_a_loops_last_step_is_not_taken_into_the_next_loop(stored):
    assert_as_clean(stored, plain_epochs, {5: "gradient", 10: "moment"})


def test_a_glitch_just_after_a_second_try_is_an_incident_of_its_own(stored):
    assert_as_clean(stored, steps, {15: "batch", 16: "gradient"})


def test_a_fault_stays_hidden_for_as_long_as_gradients_are_accumulated(stored):
    def accumulating(script, run):
        for step in run.steps(40):
            loss = script.model(torch.randn(8, 3)).square().mean()
            loss.backward()
            if step % 5 == 0:
                script.optimizer.step()
                script.optimizer.zero_grad()
            if script.once.pop(step, None):
                script.optimizer.state[script.model[0].weight]["exp_avg"].fill_(NAN)
            run.log({"loss": loss})

    assert_as_clean(stored, accumulating, {20: "moment"}, {"keep_last": 1})


def test_accelerates_count_of_accumulated_batches_goes_back_too(stored):
    def train(name, guard, once=(), always=()):
        script = Struck()
        once = list(once)
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
        model, optimizer = accelerator.prepare(script.model, script.optimizer)
        with milepost.start(name, state={"model": model, "optimizer": optimizer}, save_every=6, guard=guard) as run:
            for step in run.steps(24):
                with accelerator.accumulate(model):
                    is_bad = step in always or (step in once and not once.remove(step))
                    loss = model(torch.randn(8, 3)).square().mean() * (NAN if is_bad else 1)
                    accelerator.backward(loss)
                    optimizer.step()
                    optimizer.zero_grad()
                run.log({"loss": loss})
        return script.bits

    with pytest.raises(milepost.MilepostError, match="Step 19 is saved"):  # One batch after an update.
        train("a", milepost.Guard("loss"), once=[4, 14], always=[20])
    assert train("a", None) == train("clean", None)


def test_it_never_redoes_old_steps_with_a_script_that_has_changed(stored):
    def decaying(last):
        def shape(script, run):
            for step in run.steps(last):
                script.reach(f"before {step}")
                script.optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / last)
                script.step(run, torch.randn(8, 3))

        return shape

    for name, once in (("clean", {}), ("a", {21: "batch"})):
        launch(name, decaying(20))
        launch(name, decaying(40), cut_at="before 21")
        last = launch(name, decaying(40), once=once)
    assert last.executed == [21, *range(21, 41)]
    assert curves(stored()) == curves(stored("clean"))


def test_the_code_around_an_epoch_finds_the_state_as_it_would_in_a_relaunch(stored):
    def shape(script, run):
        sums = script.sums
        sums.size = getattr(sums, "size", 2)
        for epoch in run.epochs(4):
            sums.count = 0
            if epoch == 1:
                script.optimizer.add_param_group({"params": script.state["head"].parameters()})
            for x in run.batches(torch.randn(4, sums.size, 3)):
                script.step(run, x)
                sums.count += 1
            run.log({"share": 1 / sums.count})
            sums.size += 1

    def train(name, once):
        script = Struck(once=once)
        script.state["head"] = nn.Linear(1, 1)
        with milepost.start(name, state=script.state, save_every=2, guard=milepost.Guard("loss")) as run:
            shape(script, run)
        return script.bits

    assert train("a", dict.fromkeys([5, 9, 11, 13], "batch")) == train("clean", {})
    assert curves(stored()) == curves(stored("clean"))


def test_what_training_has_added_to_the_state_goes_and_the_optimizer_keeps_its_tensors(stored):
    def train(name, once):
        script = Struck(once=once)
        model = script.model
        model.register_buffer("first", None)
        model.register_buffer("all", torch.ones(0))
        moments = {}
        with milepost.start(name, state=script.state, save_every=10, guard=milepost.Guard("loss")) as run:
            for step in run.steps(20):
                script.step(run, torch.randn(8, 3))
                model.all = torch.cat([model.all, torch.rand(1)])
                model.first = model.all.clone() if model.first is None else model.first
                script.sums.count = getattr(script.sums, "count", 0) + 1
                moments[step] = script.optimizer.state[model[0].weight]["exp_avg"]
        assert moments[10] is moments[20]  # A CUDA graph would go on using it.
        return script.bits, script.sums.count

    assert train("a", {3: "batch", 15: "batch"}) == train("clean", {})


@pytest.mark.parametrize("cause", ["the form of the state", "holds an iterator"])
def test_a_state_that_cannot_go_back_in_place_does_so_in_a_relaunch(cause):
    def train(name, once=()):
        script = Struck(once=once)
        loader = script.state["loader"] = StatefulDataLoader(torch.randn(80, 3), 4, shuffle=True)
        lazy = nn.Identity()
        if "form" in cause:
            lazy = script.state["lazy"] = nn.LazyLinear(3)
            loader = script.state["loader"] = milepost.Batches(loader.dataset, 4)
        with milepost.start(name, state=script.state, save_every=5, guard=milepost.Guard("loss")) as run:
            for _, x in zip(run.steps(12), loader, strict=False):
                script.step(run, lazy(x))
        return script.bits

    with pytest.raises(milepost.MilepostError, match=f"{cause}.*Run the same command again"):
        train("a", {4 if "form" in cause else 9: "batch"})
    assert train("a") == train("clean")


def test_going_back_and_skipping_add_no_hook_for_torch_to_compile_anew():
    hooks = set()

    def shape(script, run):
        for step in run.steps(20):
            script.step(run, torch.randn(8, 3))
            if step > 5:
                hooks.add(tuple(_global_optimizer_post_hooks))

    launch("a", shape, {"on_nan": "skip"}, once={12: "batch"}, always={2: "batch", 16: "batch"})
    assert len(hooks) == 1


class Estimating(torch.optim.LBFGS):
    """It keeps an estimate in its group, as Prodigy does."""

    def step(self, closure):
        loss = super().step(closure)
        self.param_groups[0]["lr"] *= 1 / (1 + loss.item() / 100)
        return loss


def test_a_skip_takes_back_all_of_each_optimizer_and_what_follows_the_update():
    def train(name, guard):
        torch.manual_seed(0)
        fast = nn.Linear(3, 1)
        slow = nn.Linear(3, 1)
        fast.register_buffer("centre", torch.zeros(3))
        first = Estimating(fast.parameters(), 0.1, max_iter=2)
        second = torch.optim.Adam(slow.parameters())
        state = {"fast": fast, "slow": slow, "first": first, "second": second}
        with milepost.start(name, state=state, guard=guard) as run:
            for step in run.steps(24):
                x = torch.randn(256, 3) * {6: NAN, 18: 1e3}.get(step, 1)

                def closure(x=x):
                    first.zero_grad()
                    loss = (fast(x) - x[:, :1].abs()).square().mean()
                    loss.backward()
                    return loss

                if guard or step not in (6, 18):
                    slow(x).square().mean().backward()
                    run.log({"loss": first.step(closure)})
                    fast.centre.lerp_(x.mean(0), 0.1)
                if step % 4 == 0:
                    second.step()
                    second.zero_grad()
        return leaves([one.state_dict() for one in state.values()])

    assert train("a", milepost.Guard("loss", on_nan="skip", on_spike="skip")) == train("plain", None)


def test_other_data_leaves_out_one_batch_of_batches_that_are_also_in_the_state():
    script = Struck()
    data = torch.arange(12.0)[:, None].repeat(1, 3)
    batches = script.state["batches"] = milepost.Batches(data, 1, shuffle=False)
    taken = {}
    with milepost.start("a", state=script.state, guard=milepost.Guard("loss", on_nan="other_data")) as run:
        for x in run.batches(batches):
            taken[run.step] = int(x[0, 0])
            script.step(run, x * (NAN if x[0, 0] == 2 else 1))
            if run.step == 5:
                break
    assert list(taken.values()) == [0, 1, 3, 4, 5]


def test_a_guard_that_could_guard_nothing_says_so(caplog):
    with pytest.raises(milepost.UsageError, match="Did you mean 'go_on'"):
        milepost.Guard("loss", on_spike="go on")
    with pytest.raises(milepost.UsageError, match="needs a `state`"):
        milepost.start("a", guard=milepost.Guard("loss"))
    with pytest.raises(milepost.UsageError, match=r"takes a milepost\.Guard"):
        milepost.start("a", state=Struck().state, guard="loss")
    with pytest.raises(milepost.UsageError, match=r"trainer\.guard.*no `metric`"):
        milepost.Trainer({"trainer": {"guard": {"on_nan": "skip"}}})
    launch("a", options={"guard": milepost.Guard("Loss")})
    assert "has seen no 'Loss'" in caplog.text and "Did you mean 'loss'" in caplog.text
