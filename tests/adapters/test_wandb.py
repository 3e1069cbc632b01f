"""`import milepost.wandb as wandb`. tests/test_contract.py has its signals, mirrors and failures."""

import copy
import dataclasses
import io
import json
import re
import signal
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import torch

import milepost
from milepost import wandb
from milepost.adapters.wandb.unsupported import omissions
from tests.observers.outlets.test_forwarding import wandb_rows
from tests.support.mongod import free_port
from tests.support.processes import wait_until


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(omissions, "_named", set())
    monkeypatch.setattr(sys, "exit", sys.exit)
    yield
    wandb.finish()


def stored(name="a"):
    return milepost.open("runs")[name]


def points(run, name="loss"):
    return list(zip(run.curve(name).steps.tolist(), run.curve(name).values.tolist(), strict=True))


@pytest.fixture
def script(launch, tmp_path):
    def start(text, name="script"):
        path = tmp_path / f"{name}.py"
        path.write_text(f"import sys, time\nimport milepost.wandb as wandb\n{text}")
        return launch(path)

    return start


def test_a_script_has_the_history_that_wandb_gives_it(launch, tmp_path):
    env = {f"WANDB_{name}_DIR": tmp_path / "home" for name in ("CACHE", "CONFIG", "DATA")}
    env |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    processes = [launch("tests/support/wandb_script.py", module, env=env) for module in ("wandb", "milepost.wandb")]
    theirs, ours = (json.loads(re.search("seen (.*)", one.expect().output)[1]) for one in processes)
    assert ours == theirs

    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    numbers = defaultdict(list)
    media = defaultdict(list)
    for row in wandb_rows(log):
        wrapped = [name.removesuffix("/_type") for name in row if name.endswith("/_type")]
        for name in wrapped:
            media[name] += [row["_step"]] * row.get(f"{name}/count", 1)
        for name, value in row.items():
            if value is not None and not name.startswith(("_", *(f"{one}/" for one in wrapped))):
                if isinstance(value, str):
                    media[name].append(row["_step"])
                else:
                    numbers[name].append((row["_step"], value))
    run = stored()
    assert len(numbers) == 7 and len(media) == 8
    assert {name: points(run, name) for name in run.metrics} == numbers
    assert {name: [one.step for one in run.media(name)] for name in run.media_names} == media
    assert (run.config, run.result) == ({"lr": 0.3, "width": 8, "depth": 2}, {"best": 0.5, "loss": {"min": 2}})
    assert (run.project, run.group, run.attempts[-1].meta["axes"]) == ("digits", "g", {"epoch_*": "epoch"})


def test_a_name_is_only_a_label_also_for_processes_that_start_at_once(script):
    text = "run = wandb.init(name='a', resume='allow')\nwandb.log({'loss': 1})\nassert run.name == 'a'"
    for process in [script(text, f"script{number}") for number in range(3)]:
        process.expect()
    runs = milepost.open("runs")
    assert len(runs) == 3 and "a" in runs
    assert all(one.status == "COMPLETED" and points(one) == [(0, 1)] for one in runs.values())


def test_the_first_rank_has_its_run_alone_and_its_exception_fails_it(script, monkeypatch):
    for key, value in {"WORLD_SIZE": 2, "RANK": 0, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}.items():
        monkeypatch.setenv(key, str(value))
    script("wandb.init(name='a')\nwandb.log({'loss': 1}, commit=False)\n1 / 0").expect(1)
    assert (stored().status, points(stored())) == ("FAILED", [(0, 1)])


def test_a_new_name_reaches_the_folder_unless_the_script_knows_a_path_in_it():
    for name in ("a", "b", "c"):
        with wandb.init(name=name, id=name) as run:
            run.name = "new"
            if name == "c":
                Path(run.dir, "model.pt").touch()
    assert sorted(milepost.open("runs")) == ["c", "new", "new-b"]


def test_a_summary_writer_is_followed_until_the_run_ends():
    from torch.utils.tensorboard import SummaryWriter

    wandb.init(name="a", sync_tensorboard=True)
    with SummaryWriter("runs/a") as writer:
        writer.add_text("settings", "lr=1")
        for step in (100, 200):
            writer.add_scalar("loss", step / 4, step)
            writer.add_scalars("score", {"train": 1, "val": 2}, step)
            writer.add_histogram("weights", torch.arange(5.0), step)
            writer.add_image("sample", torch.ones(3, 2, 2), step)
        wandb.finish()
        wandb.init(name="b")
        writer.add_scalar("loss", 0, 300)
    wandb.finish()
    curve = stored().curve("loss", x="global_step")
    assert (curve.steps.tolist(), curve.x.tolist(), curve.values.tolist()) == ([1, 2], [100, 200], [25, 50])
    assert (points(stored(), "score_val/score"), stored("b").metrics) == ([(1, 2), (2, 2)], [])
    assert stored().media_names == {"settings": "text", "weights": "histogram", "sample": "image"}
    assert stored().media("weights")[0].load().counts.sum() == 5


def test_any_label_gets_a_folder_and_no_foreign_one_is_touched():
    Path("runs/taken").mkdir(parents=True)
    Path("runs/taken/model.pt").touch()
    for name in ("../gpt 2/lr@3", "taken", "é" * 300):
        with wandb.init(name=name, id=f"id{len(name)}") as run:
            assert run.name == name
    assert sorted(milepost.open("runs")) == ["gpt 2-lr-3", "taken-id5", "é" * 45]


def test_an_id_resumes_and_an_earlier_step_starts_a_branch(script):
    text = """
wandb.init(name="a", id="x", config={"lr": 1, "width": 2})
wandb.summary["best"] = 3
for step in range(6):
    wandb.log({"loss": 1}, step=step)
time.sleep(60)
"""
    process = script(text)
    wait_until(lambda: Path("runs/a/run.json").exists() and stored().step == 5 and stored().result)
    process.send(signal.SIGKILL)
    process.wait()
    assert (stored().status, stored().result) == ("DEAD", {"best": 3})
    with wandb.init(id="x", resume="must", config={"lr": 2}) as run:
        assert (run.resumed, run.step, run.name, run.summary["loss"], run.summary["best"]) == (True, 6, "a", 1, 3)
        wandb.config.depth = 3
        wandb.log({"size": 1})
        for _ in range(2):
            wandb.log({"weights": wandb.Histogram([1, 2])})
        wandb.log({"loss": 2}, step=3)
        wandb.log({"loss": 2}, step=4, commit=True)
        wandb.log({"loss": 2})
    assert points(stored()) == [(step, 1 + (step >= 3)) for step in range(6)]
    assert [tail.steps.tolist() for tail in stored().tails("loss")] == [[3, 4, 5]]
    assert points(stored(), "size") == [(2, 1)]
    assert (stored().config, stored().result) == ({"lr": 2, "width": 2, "depth": 3}, {"best": 3})

    with wandb.init(id="x"):
        wandb.log({"loss": 3})
    assert points(stored())[-2:] == [(5, 2), (6, 3)]
    with wandb.init(resume_from="x?_step=1"):
        wandb.log({"loss": 4})
    assert points(stored()) == [(0, 1), (1, 1), (2, 4)]
    with wandb.init(id="x"):
        for step in range(2):
            wandb.log({"loss": 5}, step=step)
    assert (points(stored()), list(milepost.open("runs"))) == ([(0, 5), (1, 5)], ["a"])


def test_each_kind_of_resume_follows_its_rule():
    wandb.init(name="a", id="x", project="p").finish()
    wandb.init(id="x", config={"added": 1}).finish()
    assert stored().config == {"added": 1}
    with pytest.raises(wandb.errors.UsageError, match="has the id 'x' already"):
        wandb.init(id="x", project="p", resume="never")
    with pytest.raises(wandb.errors.UsageError, match="has the id 'x'"):
        wandb.init(id="x", project="other", resume="must")
    with pytest.raises(wandb.errors.UsageError, match="resume is one of"):
        wandb.init(resume="x")
    runs = []
    for code in (1, 0, 0):
        runs.append(wandb.init(name="b", resume=True))
        wandb.finish(code)
    assert [run.resumed for run in runs] == [False, True, False]
    assert [attempt.status for attempt in stored("b").attempts] == ["FAILED", "COMPLETED"]


def test_the_environment_and_the_settings_stand_in_for_arguments(monkeypatch):
    @dataclasses.dataclass
    class Sizes:
        widths: tuple = (1, 2)

    for key, value in {"NAME": "a", "PROJECT": "p", "TAGS": "x,y", "RUN_GROUP": "lost", "NOTES": "lost"}.items():
        monkeypatch.setenv(f"WANDB_{key}", value)
    with wandb.init(notes="n", config=Sizes(), settings=wandb.Settings(run_group="g", start_method="fork")) as run:
        run.tags += ("z",)
        wandb.config.update({"widths": [1, 2]})
    assert (stored().project, list(stored().tags), stored().group, stored().notes) == ("p", [*"xyz"], "g", "n")
    assert stored().config == {"widths": [1, 2]}


def test_a_disabled_run_works_and_leaves_nothing(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    with wandb.init(config={"lr": 1}, tags=["x"]) as run:
        wandb.log({"loss": 1, "said": "this"})
        wandb.alert("title", "text")
        assert (wandb.config.lr, wandb.summary["loss"], run.step, run.tags) == (1, 1, 1, ("x",))
    assert not list(Path().iterdir())


def test_reinit_finishes_the_open_run_or_leaves_it_beside_the_new_one():
    first = wandb.init(name="a")
    second = wandb.init(name="b", reinit=True)
    with wandb.init(name="c", reinit="create_new"):
        assert wandb.run is second
        assert [stored(name).status for name in "abc"] == ["COMPLETED", "RUNNING", "RUNNING"]
    with pytest.raises(wandb.Error, match="is finished"):
        first.log({"loss": 1})
    wandb.finish()
    with pytest.raises(wandb.Error, match=r"call wandb.init\(\) before wandb.log"):
        wandb.log({"loss": 1})


def test_what_is_not_supported_is_named_once_and_breaks_nothing(capfd):
    from milepost.wandb.sdk.wandb_run import Run

    with wandb.init(name="a") as run:
        wandb.log({"val": {"loss": 1}})
        assert isinstance(run, Run) and run.summary["val"] == {"loss": 1}
        for _ in range(2):
            cloud = wandb.Object3D([])
            artifact = run.use_artifact("data:latest")
            with artifact.new_file("notes") as file:
                file.write("text")
            artifact.metadata["x"] = 1
            assert "unsupported" in f"{artifact.wait().size / 1e6:.1f}"
            line = wandb.plot.line(wandb.Table(columns=["x", "y"]), "x", "y")
            wandb.log({"cloud": cloud, "line": line, "videos": [wandb.Video("x.mp4")], "odd": object(), "loss": 1})
            assert isinstance(cloud, wandb.Object3D) and not isinstance(1, wandb.Object3D)
    said = re.findall(r"warning: (?:cannot log )?(\S+)", capfd.readouterr().err)
    assert said == ["wandb.Object3D", "wandb.run.use_artifact", "wandb.plot", "wandb.Video", "'odd':"]
    assert (stored().metrics, stored().status) == (["loss", "val/loss"], "COMPLETED")


def test_an_artifact_outlasts_its_temporary_files():
    Path("out/deep").mkdir(parents=True)
    Path("out/deep/vocabulary").write_text("words")
    Path("model.pt").write_text("weights")
    with wandb.init(name="a") as run:
        artifact = wandb.Artifact("model", type="model")
        artifact.add_file("model.pt")
        Path("model.pt").unlink()
        artifact.add_dir("out", name="more")
        with artifact.new_file("../notes") as file:
            file.write("text")
        wandb.log_artifact(artifact, aliases=["best"]).wait()
        run.log_model("out", name="last")
    assert dict(stored().artifacts) == {
        "model/model.pt": b"weights",
        "model/more/deep/vocabulary": b"words",
        "model/../notes": b"text",
        "last/deep/vocabulary": b"words",
    }


def test_tables_and_texts_are_kept_without_the_secrets_of_the_config():
    secret = "7c1e5a9b3d2f4a6c8e0d"
    with wandb.init(name="a", config={"api_key": secret}):
        table = wandb.Table(columns=["prompt"], data=[["a, b"]])
        table.add_data(secret)
        table.add_column("score", [torch.tensor(0.5), 1])
        wandb.log({"answers": table, "arguments": f"|api_key|{secret}|", "answer": "my password: none of yours"})
    assert {name: stored().media(name)[0].load() for name in stored().media_names} == {
        "answers": 'prompt,score\n"a, b",0.5\n***,1\n',
        "arguments": "|api_key|***|",
        "answer": "my password: none of yours",
    }


def test_saved_files_are_followed_to_the_end_and_restored():
    with wandb.init(name="a", id="x") as run:
        Path("notes.txt").write_text("first")
        wandb.save("*.txt")
        Path("notes.txt").write_text("the last")
        Path(run.dir, "own.txt").write_text("own")
        wandb.alert("Loss", "is high", level=wandb.AlertLevel.WARN)
        wandb.alert("Loss", "is still high")
    assert dict(stored().artifacts) == {"notes.txt": b"the last", "own.txt": b"own"}
    assert [(alert.title, alert.level) for alert in stored().alerts] == [("Loss", "warning")]
    with wandb.restore("notes.txt", run_path="team/project/x", root="back") as file:
        assert file.read() == "the last"


def test_a_watched_model_its_run_and_the_config_can_be_copied_and_pickled():
    model = torch.nn.Linear(2, 1)
    with wandb.init(name="a", config={"lr": 1}) as model.run:
        wandb.watch(model, log="all", log_freq=1)
        torch.save([model, wandb.config], io.BytesIO())
        copy.deepcopy(model)(torch.ones(2)).backward()
    assert not stored().media_names


def test_a_process_that_exits_gives_its_status_and_stores_no_key(tmp_path):
    keys = ["0123456789abcdef" * 2 + tail for tail in ("aaaaaaaa", "bbbbbbbb", "cccccccc")]
    Path("script.py").write_text(f"""
import sys
import milepost.wandb as wandb
wandb.login({keys[0]!r})
wandb.init(name="a", config={{"wandb_api_key": {keys[1]!r}}}, settings=wandb.Settings(api_key={keys[2]!r}))
print({keys[0]!r}, wandb.config.wandb_api_key)
wandb.log({{"loss": 1}}, step=3)
wandb.summary["best"] = wandb.summary["_step"]
sys.exit(3)
""")
    assert subprocess.run([sys.executable, "script.py"], capture_output=True).returncode == 3
    run = stored()
    assert (run.status, points(run), run.result) == ("FAILED", [(3, 1)], {"best": 3})
    contents = [path.read_bytes() for path in Path("runs").rglob("*") if path.is_file()]
    contents.append(run._source.read_source(run.attempts[-1], "script.py"))
    assert not [key for key in keys for content in contents if key.encode() in content]
