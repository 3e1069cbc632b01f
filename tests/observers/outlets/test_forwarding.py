import json
import signal
import subprocess
import sys
import warnings
from collections import defaultdict
from contextlib import suppress
from urllib.request import ProxyHandler, build_opener

import numpy as np
import psutil
import pytest
import torch
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray
from torch.utils.tensorboard import SummaryWriter

import milepost
from milepost.core.errors import UsageError
from milepost.core.store.folder import RunFolder
from milepost.observers.outlets.bucket.client import Bucket, BucketError
from milepost.observers.outlets.forwarding import event_files
from milepost.observers.outlets.forwarding.feed import Row
from milepost.observers.outlets.forwarding.sinks import Source, TensorBoardSink
from milepost.observers.outlets.forwarding.wandb_log import last_row
from tests.support.compare import curves
from tests.support.forwarded import Pictures
from tests.support.mongod import free_port
from tests.support.processes import wait_until
from tests.support.toys import train

WANDB = "trainer.callbacks.wandb._target_=milepost.WandbCallback"
LOSS = "loss/total_loss"


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path, quick_interpreters):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))


@pytest.fixture
def attempt(launch):
    def start(*words, name="a", **blow):
        blow = {"at": 0, "own": "SIGKILL", "theirs": None, "logs": 0, **blow}  # A resume would keep the last ones.
        blow = [f"trainer.callbacks.blow.{key}={value}" for key, value in blow.items()]
        return launch("tests/support/forwarded.py", "with", f"name={name}", *words, *blow)

    return start


def wandb_records(log):
    """Read with W&B's own message types from its log of 32 KiB blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, message, records = log.read_bytes(), 7, b"", []
    while position + 7 <= len(data):
        if (left := 32768 - position % 32768) < 7:
            position += left
            continue
        size, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        message, position = message + data[position + 7 : position + 7 + size], position + 7 + size
        if kind in (1, 4) and position <= len(data):  # A whole message, or its last part.
            records.append(Record.FromString(message))
            message = b""
    return records


def wandb_rows(log):
    rows = [record.history.item for record in wandb_records(log) if record.history.item]
    return [{item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in row} for row in rows]


def wandb_history(folder):
    rows = [row for log in folder.glob("wandb/offline-run-*/*.wandb") for row in wandb_rows(log)]
    rows.sort(key=lambda row: row["_step"])
    assert [row["_step"] for row in rows] == list(range(len(rows)))  # Or syncing them all would lose some.
    return rows


def in_wandb(folder, name):
    return [(row["iteration"], row[name]) for row in wandb_history(folder) if name in row]


def points(run, name):
    curve = run.curve(name)
    return list(zip(curve.steps.tolist(), curve.values.tolist(), strict=True))


def as_float32(run):
    names = [name for name in run.metrics if points(run, name)]
    return {name: [(step, float(np.float32(value))) for step, value in points(run, name)] for name in names}


def loader(folder):
    return plugin_event_accumulator.EventAccumulator(str(folder / "tensorboard"), size_guidance={"tensors": 0})


def assert_shows(events, run):
    """That the Python loader of TensorBoard's server has the run's branch, and nothing else."""
    shown = defaultdict(list)
    for tag in events.Reload().Tags()["tensors"]:
        for event in events.Tensors(tag):
            tensor = event.tensor_proto
            shown[tag].append((event.step, tensor.string_val[2] if tag == "samples" else tensor.float_val[0]))
    images = sorted((int(name[8:-4]), run.artifacts[name]) for name in run.artifacts)
    assert shown == {**as_float32(run), "samples": images}


def forwarders(folder):
    found = psutil.process_iter(["cmdline"])
    return [one for one in found if f'"folder": "{folder}"' in " ".join(one.info["cmdline"] or [])]


def test_signals_and_kills_of_the_whole_job_leave_each_point_once_in_both_outlets(attempt, tmp_path):
    folder = tmp_path / "runs/a"
    # The forwarders are still starting at the first of these. At the second, W&B's own process is up, and dies.
    for name, last, logs in [("SIGUSR1", 1, 0), ("SIGTERM", 4, 2)]:
        stopped = attempt(WANDB, at=last, own=name, theirs=name, logs=logs).expect(128 + signal.Signals[name])
        assert [step for step, _ in in_wandb(folder, LOSS)] == list(range(1, last + 1))
        assert [event.step for event in loader(folder).Reload().Tensors(LOSS)] == list(range(1, last + 1))
        assert "failed" not in stopped.output and "Traceback" not in stopped.output
    attempt(WANDB, at=8, theirs="SIGKILL").expect(-signal.SIGKILL)  # Step 6 is saved, and was never forwarded.
    attempt(WANDB, at=9, own="SIGKILL", theirs="SIGHUP").expect(-signal.SIGKILL)
    wait_until(lambda: not forwarders(folder))
    assert [step for step, _ in in_wandb(folder, LOSS)] == list(range(1, 9))  # The last two are abandoned.
    attempt(WANDB).expect()

    run = milepost.open(tmp_path / "runs")["a"]
    assert_shows(loader(folder), run)
    assert in_wandb(folder, LOSS) == points(run, LOSS) and len(points(run, LOSS)) == 10
    assert [step for step, _ in in_wandb(folder, "samples/path")] == [3, 6, 9]
    assert len(list(folder.glob("wandb/offline-run-*/files/media/images/samples_*.png"))) == 3
    # W&B cannot drop what differs, but is told of the branch's.
    assert set(points(run, "attempt")) < set(in_wandb(folder, "attempt"))


@pytest.mark.parametrize("from_the_start", [False, pytest.param(True, marks=pytest.mark.soak)])
def test_start_forwards_one_curve_with_its_media_and_labels_over_a_kill(launch, tmp_path, from_the_start):
    folder = tmp_path / "runs/a"
    outlets = {"tensorboard": "board", "wandb": {"job_type": "train", "config": {"more": 1}, "dir": "."}}
    launch("tests/support/forwarded_loop.py", 3, json.dumps(outlets if from_the_start else {})).expect(-signal.SIGKILL)
    wait_until(lambda: not forwarders(folder))
    launch("tests/support/forwarded_loop.py", 0, json.dumps(outlets)).expect()
    run = milepost.open(tmp_path / "runs")["a"]

    events = plugin_event_accumulator.EventAccumulator(str(tmp_path / "board/a"), {"tensors": 0}).Reload()
    shown = {
        tag: {one.step: make_ndarray(one.tensor_proto) for one in events.Tensors(tag)} for tag in events.tensors_by_tag
    }
    assert [event.step for event in events.Tensors("loss")] == [1, 2, 3, 4, 5, 6]
    pictures = [shown[tag][step][2] for step in (3, 6) for tag in ("samples", "samples/1")]
    assert pictures == [item.read() for item in run.media("samples")]
    assert shown["output"] == {3: b"<b>3", 6: b"<b>6"} and list(events.PluginTagToContent("text")) == ["output"]
    edges = np.linspace(0, 1023, 1025)
    np.testing.assert_allclose(shown["weights"][6], np.column_stack([edges[:-1], edges[1:], np.ones(1024)]), 1e-6)

    assert in_wandb(tmp_path, "loss") == points(run, "loss")
    assert in_wandb(tmp_path, "samples/captions") == [(3, ["grey"] * 2), (6, ["grey"] * 2)]
    assert in_wandb(tmp_path, "weights/values") == [(3, [2] * 512), (6, [2] * 512)]
    (_, page), _ = in_wandb(tmp_path, "output/path")
    assert "<pre>&lt;b&gt;3</pre>" in next(tmp_path.glob(f"wandb/offline-run-*/files/{page}")).read_text()
    log = max(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    described = next(record.run for record in wandb_records(log) if record.HasField("run"))
    assert (described.project, described.run_group, described.notes) == ("lab-digits", "ablation", "why")
    assert (described.display_name, described.job_type, described.tags) == ("a", "train", ["base", "t" * 64])
    assert {"lr", "more"} <= {item.key for item in described.config.update}


@pytest.mark.soak
def test_attach_forwards_what_is_scored_after_training_too(tmp_path, monkeypatch):
    import transformers

    class Toy(transformers.Trainer):
        def compute_loss(self, model, inputs, **unused):
            return model(inputs["x"]).square().mean()

    monkeypatch.chdir(tmp_path)
    settings = {"max_steps": 2, "logging_steps": 1, "save_strategy": "no", "remove_unused_columns": False}
    arguments = transformers.TrainingArguments(".", use_cpu=True, **settings)
    trainer = Toy(torch.nn.Linear(1, 1), arguments, train_dataset=[{"x": torch.ones(1)}] * 16)
    attached = milepost.attach(trainer, "a", tensorboard=True, wandb=True, system=True)
    attached.alert("early")
    trainer.train()
    attached.log({"test/score": 0.5})
    run = milepost.open("runs")["a"]
    assert [alert.text for alert in run.alerts] == ["early"] and "system/cpu_percent" in run.metrics
    events = loader(tmp_path / "runs/a").Reload()
    for name in run.metrics:
        assert [event.step for event in events.Tensors(name)][-1] == 2
        assert dict(in_wandb(tmp_path / "runs/a", name)) == dict(points(run, name))
    assert in_wandb(tmp_path / "runs/a", "test/score") == [(2, 0.5)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensorboard": 3}, "takes True or a folder"),
        ({"tensorboard": "ftp://host/logs"}, "only s3://"),
        ({"wandb": "digits"}, "takes True or a dict"),
        ({"wandb": {"mode": "of"}}, "is one of online"),
        ({"wandb": {"config": object()}}, "config in `wandb=` .* must be plain data"),
        ({"wandb": {"projet": "a"}}, "no argument 'projet'.*project"),
    ],
)
def test_a_bad_outlet_is_refused_before_the_run_exists(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        milepost.start("a", root=tmp_path, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("package", ["tensorboard", "wandb"])
def test_a_missing_package_is_refused_by_attach_at_once(monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(UsageError, match=f"needs {package}, which is not installed"):
        milepost.attach(None, **{package: True})


def test_tensorboard_follows_a_rewind_while_it_is_open_and_a_fork_brings_its_history(attempt, tmp_path):
    root = tmp_path / "runs"

    def go(*words, name="a"):
        attempt(*words, name=name).expect()
        return milepost.open(root)[name]

    events = loader(root / "a")
    go("trainer.max_iter=3")
    assert_shows(events, go("trainer.max_iter=9"))
    port = free_port()
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", root / "a/tensorboard", "--load_fast=true"]
    server = subprocess.Popen([*command, "--host=127.0.0.1", f"--port={port}", "--reload_interval=1"])

    def served():
        url = f"http://127.0.0.1:{port}/data/plugin/scalars/scalars?run=.&tag={LOSS}"
        with suppress(OSError), build_opener(ProxyHandler({})).open(url) as response:
            return [step for _, step, _ in json.load(response)]

    try:
        wait_until(lambda: served() == list(range(1, 10)), timeout=60)
        run = go("resume=a@3", "trainer.max_iter=3")  # No step is trained, so no new point would displace the tail.
        wait_until(lambda: served() == [1, 2, 3], timeout=60)
    finally:
        server.terminate()
        server.wait()
    assert_shows(events, run)
    assert sum(path.stat().st_size > 0 for path in (root / "a/tensorboard").iterdir()) == 1
    fork = go("fork=a@3", "trainer.max_iter=3", "trainer.callbacks.last.lingers=True", name="b")
    assert points(run, "last") == [(3, 3)] and points(fork, "last") == [(3, 2)]  # Each overrules attempt 1's.
    assert_shows(loader(root / "b"), fork)


def test_added_at_a_resume_they_get_the_past_but_for_an_image_that_cannot_be_read(tmp_path, capfd):
    train(tmp_path, callbacks=[Pictures()], max_iter=400)
    (lost,) = tmp_path.glob("a/attempts/0001/artifacts/00000003-*")
    lost.unlink()
    with SummaryWriter(tmp_path / "a/tensorboard") as earlier:  # Its file is named and unmarked like those of 0.1.
        earlier.add_scalar(LOSS, 1.0, 500)
    (released,) = (tmp_path / "a/tensorboard").iterdir()
    released.rename(released.with_name("events.out.tfevents.1700000000.host.1.0"))  # Not from this very second.
    outlets = [milepost.TensorBoardCallback(), milepost.WandbCallback(project="test")]
    run = train(tmp_path, callbacks=[Pictures(), *outlets], max_iter=402)
    assert "'samples_00000003.png' is not forwarded" in capfd.readouterr().err
    events = loader(tmp_path / "a").Reload()
    assert [event.step for event in events.Tensors(LOSS)] == list(range(1, 403))
    assert [event.step for event in events.Tensors("samples")] == [6, 9]
    assert in_wandb(tmp_path / "a", LOSS) == points(run, LOSS)

    (log,) = tmp_path.glob("a/wandb/offline-run-*/*.wandb")
    whole = log.read_bytes()
    for size in (len(whole), 2 * 32768, 40_000):  # As a kill leaves it.
        log.write_bytes(whole[:size])
        assert last_row(log) == wandb_rows(log)[-1]


def test_a_damaged_journal_does_not_cost_tensorboard_its_good_file(tmp_path):
    train(tmp_path, callbacks=[milepost.TensorBoardCallback()])
    (good,) = (tmp_path / "a/tensorboard").iterdir()
    before = good.read_bytes()
    (tmp_path / "a/attempts/0001/journal.sealed").write_bytes(b"")
    with warnings.catch_warnings(action="ignore"):
        train(tmp_path, callbacks=[milepost.TensorBoardCallback()], max_iter=7)
    assert good.read_bytes() == before and len(list(good.parent.iterdir())) == 2


def test_a_forwarder_that_wakes_after_the_next_attempt_undoes_nothing(attempt, tmp_path):
    folder = tmp_path / "runs/a"
    attempt(at=3, theirs="SIGSTOP").expect(-signal.SIGKILL)  # Before any checkpoint past step 0.
    (frozen,) = forwarders(folder)
    try:
        attempt().expect()
    finally:
        frozen.resume()
    wait_until(lambda: not forwarders(folder))
    assert_shows(loader(folder), milepost.open(tmp_path / "runs")["a"])


def test_disabled_wandb_writes_nothing(tmp_path, capsys):
    train(tmp_path, callbacks=[milepost.WandbCallback(mode="disabled")])
    assert not list(tmp_path.rglob("*.wandb")) and "failed" not in capsys.readouterr().err


def test_an_outlet_that_fails_changes_nothing(tmp_path, capsys):
    (tmp_path / "file").touch()
    run = train(tmp_path, callbacks=[milepost.TensorBoardCallback(str(tmp_path / "file"))])
    assert "forwarding to tensorboard failed" in capsys.readouterr().err
    assert run.status == "COMPLETED" and curves(run) == curves(train(tmp_path, "b"))


@pytest.mark.soak
def test_a_bucket_as_log_dir_gets_each_point_of_the_branch_once(url, seaweed, tmp_path):
    train(tmp_path, callbacks=[Pictures()], max_iter=4)
    uid = RunFolder(tmp_path / "a").manifest().uid
    earlier = TensorBoardSink(Source(tmp_path / "a", uid), {"log_dir": url})
    earlier.write(Row(3, 3, 0.0, {"abandoned": 1.0}))
    earlier.close(failed=True)
    (first,) = seaweed.files.ls(f"{url}/a")
    run = train(tmp_path, callbacks=[Pictures(), milepost.TensorBoardCallback(url)], max_iter=9)
    assert seaweed.files.size(first) == 0
    assert_shows(plugin_event_accumulator.EventAccumulator(f"{url}/a", size_guidance={"tensors": 0}), run)
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_events_reach_a_bucket_in_parts_and_after_an_outage(url, monkeypatch, tmp_path, capsys):
    def refuse(self, objects):
        raise BucketError("it is down")

    monkeypatch.setattr("fsspec.config.conf", {"s3": {"use_listings_cache": False}})  # For TensorBoard's loader.
    monkeypatch.setattr(event_files, "PART_BYTES", 100)
    monkeypatch.setattr(event_files, "SEND_SECONDS", 0)
    sink = TensorBoardSink(Source(tmp_path / "a"), {"log_dir": url})
    sink.caught_up(keep_earlier=False)
    events = plugin_event_accumulator.EventAccumulator(f"{url}/a", size_guidance={"tensors": 0})
    for step in range(12):
        sink.write(Row(step, step, 0.0, {"x": step}))
        with monkeypatch.context() as patch:
            if 2 <= step < 9:
                patch.setattr(Bucket, "write_many", refuse)
            sink.flush()
        if step in (0, 1, 9, 11):
            assert [event.step for event in events.Reload().Tensors("x")] == list(range(step + 1))
    sink.close(failed=False)
    assert len(Bucket(url).keys_under("a")) > 2
    assert capsys.readouterr().err.count("keeps trying") == 1


def test_called_by_hand_it_forwards_the_losses(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    callback = milepost.TensorBoardCallback()
    callback.on_train_begin(None)
    callback.on_training_step_end(None, None, None, {"total_loss": torch.tensor(0.25)}, iteration=7)
    callback.on_app_end(None)
    (event,) = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss/total_loss")
    assert (event.step, event.value) == (7, 0.25)
