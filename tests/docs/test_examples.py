"""The manual's quick commands and snippets, run as they stand in its pages."""

import re
import runpy
import shutil
import sys

import numpy as np
import pytest
import torch

import milepost
from milepost.analysis.scoring.sampling import generator_with
from milepost.cli import main
from milepost.core.methods.stored import OwnClasses
from tests.support.compare import assert_same_run
from tests.support.manual import PAGES, blocks, commands
from tests.support.processes import Process
from tests.support.shared import made_once
from tests.support.toys import Regression, train


def run_commands(lines, folder):
    assert lines
    for program, *words in lines:
        if program == "python":
            Process(*words, cwd=folder).expect()
            continue
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stop:
            patch.chdir(folder)
            main(words)
        assert stop.value.code == 0, words


def run_python(snippets, folder):
    """Runs them as one script, and returns its variables."""
    script = folder / "snippets.py"
    script.write_text("\n\n".join(snippets))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return runpy.run_path(str(script))


@pytest.fixture(scope="module")
def made_by_the_manual(tmp_path_factory):
    first = commands("README.md")
    lines = first + [words for words in commands("docs/how-to/resume.md") if words not in first]
    lines += [words for words in commands("docs/how-to/replay.md") if words[0] == "python"]
    lines += [words for words in commands("docs/how-to/checkpoints.md") if words[1] != "export"]
    return made_once(tmp_path_factory, "manual", lambda folder: run_commands(lines, folder))


@pytest.fixture
def folder(made_by_the_manual, tmp_path):
    """A folder in which the commands of the README and of resume.md have run."""
    return shutil.copytree(made_by_the_manual, tmp_path / "copy")


def test_the_readmes_loop_learns_and_a_relaunch_repeats_nothing(tmp_path):
    [script] = blocks("README.md", "python")
    script = script.replace("run.epochs(300)", "run.epochs(10)")  # The page's lasts long enough to be killed by hand.
    for _ in range(2):
        model = run_python([script], tmp_path)["model"]
        assert torch.allclose(model.weight, torch.ones(1, 8), atol=1e-3)
    curve = milepost.open(tmp_path / "runs")["mine"].curve("loss")
    assert curve.steps.tolist() == list(range(1, 1001))


@pytest.mark.soak
def test_the_replay_finds_the_wrong_label(tmp_path, capsys):
    script, line, reading, *_ = blocks("docs/how-to/replay.md", "python")
    run_python([script], tmp_path)
    (tmp_path / "train.py").write_text(script + line)
    run_commands([["milepost", "replay", "a", "--jobs", "2", "--", sys.executable, "train.py"]], tmp_path)
    run_python(["import milepost", reading], tmp_path)
    rows = [row.split() for row in capsys.readouterr().out.splitlines()[-2:]]
    assert [(row[0], row[2]) for row in rows] == [("59", "1234.0"), ("257", "1234.0")]


@pytest.mark.soak
def test_the_sweep_prints_the_pages_ranking(tmp_path, capsys):
    [script] = blocks("docs/how-to/sweeps.md", "python")
    (tmp_path / "train.py").write_text(script)
    Process(tmp_path / "train.py", "--steps", 100, cwd=tmp_path).expect()
    lines = [
        [sys.executable if word == "python" else word for word in words] for words in commands("docs/how-to/sweeps.md")
    ]
    run_commands(lines[:1], tmp_path)
    printed, shown = (
        capsys.readouterr().out.splitlines()[:9],
        blocks("docs/how-to/sweeps.md", "text")[0].splitlines()[:9],
    )
    assert [(row.split()[:3], row.split()[4:]) for row in printed] == [
        (row.split()[:3], row.split()[4:]) for row in shown
    ]
    run_commands(lines[1:3], tmp_path)
    assert [milepost.open(tmp_path / "runs")[name].step for name in ("s-7", "s-5")] == [900, 1200]


def test_the_own_generator_is_trained_scored_and_exported(tmp_path, monkeypatch):
    page = "docs/how-to/experiments/own-generator.md"
    for code in blocks(page, "python"):
        (tmp_path / code.split()[1]).write_text(code.replace("in enumerate(", "in zip(range(40), "))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    runpy.run_path("make_images.py")
    scorer = "trainer.callbacks.sample_quality.num_samples=12"
    quick = ["trainer.max_iter=2", "trainer.ema_snapshot_iter=1", "dataloader_train.batch_size=20", scorer]
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        words = line.replace("-m milepost.experiments.dmd2", "experiments/dmd2.py").split()
        if words[1] == "experiments/dmd2.py":
            words += [*quick, f"teacher_config=cfg {' '.join(quick)}"]
        elif words[0] == "python":
            words = ["python", tmp_path / words[1], *words[2:], *quick]
        run_commands([words], tmp_path)
    assert milepost.open("runs")["flow"].curve("eval/fd_steps16").steps.tolist() == [2]
    found = runpy.run_path("generate.py")
    method = generator_with(tmp_path / "best.h5", "ema", OwnClasses(net="mynet:MyNet")).cpu()
    torch.testing.assert_close(found["images"], method.sample(method.net, found["noise"], torch.arange(10)))
    del sys.modules["mynet"], sys.modules["straight"]


def test_the_own_loop_forks_and_rewinds(tmp_path):
    script = blocks("docs/how-to/own-loop.md", "python")[0]
    [start] = re.findall(r"milepost\.start\(.*\)", script)
    fork, rewind = (script.replace(start, line.strip()) for line in blocks("docs/how-to/resume.md", "python"))
    run_python([script, fork.replace("lr = 0.01", "lr = 0.001"), rewind], tmp_path)
    (tmp_path / "unbroken").mkdir()
    run_python([script], tmp_path / "unbroken")
    runs = milepost.open(tmp_path / "runs")
    assert_same_run(runs["a"], milepost.open(tmp_path / "unbroken/runs")["a"])
    assert [tail.steps[0] for tail in runs["a"].tails("loss")] == [201]
    differs = runs["a"].curve("loss").values != runs["b"].curve("loss").values
    assert not differs[:201].any() and differs[201:].all()


def test_the_guard_meets_the_pages_incidents(tmp_path, monkeypatch, capsys):
    script, reading = blocks("docs/how-to/guard.md", "python")
    monkeypatch.setenv("COSMIC_RAY", "1")
    with pytest.raises(milepost.MilepostError, match="Step 77 is saved"):
        run_python([script], tmp_path)
    run_python([script.replace('Guard("loss")', 'Guard("loss", on_nan="skip")'), reading], tmp_path)
    assert capsys.readouterr().out == blocks("docs/how-to/guard.md", "text")[-1]


@pytest.mark.soak
@pytest.mark.parametrize(("page", "last"), [("transformers", 50), ("lightning", 150)])
def test_a_frameworks_page_trains_and_exports(tmp_path, page, last):
    script = tmp_path / "train.py"
    script.write_text(blocks(f"docs/how-to/{page}.md", "python")[0])
    Process(script, cwd=tmp_path).expect()
    run_commands(commands(f"docs/how-to/{page}.md"), tmp_path)
    loss = milepost.open(tmp_path / "runs")["a"].curve("loss")
    assert loss.steps[-1] == last and loss.values[-1] < 0.8 * loss.values[0]
    assert list(tmp_path.rglob("model.safetensors"))


def test_the_lines_extend_fork_rewind_and_replay(folder):
    runs = milepost.open(folder / "runs")
    assert (folder / "a.png").exists() and (folder / "samples.png").exists()
    assert runs["a"].curve("loss/total_loss").steps.tolist() == list(range(1, 41))
    assert [tail.steps[0] for tail in runs["a"].tails("loss/total_loss")] == [31]
    assert (runs["b"].parent.step, runs["b"].curve("lr/net").values[-1]) == (15, 1e-4)
    found = run_python(blocks("docs/how-to/replay.md", "python")[-1:], folder)
    assert found["layers"].loc[found["spike"]].notna().all() and found["layers"].shape[1] > 3


def test_the_checkpoints_page_exports_and_loads(folder):
    # `export --as` needs another run: see tests/cli/test_export_pretrained.py.
    exports = [
        words for words in commands("docs/how-to/checkpoints.md") if words[1] == "export" and "--as" not in words
    ]
    run_commands(exports, folder)
    snippets = blocks("docs/how-to/checkpoints.md", "python") + blocks("docs/reference/checkpoints.md", "python")
    found = run_python([one for one in snippets if "from_pretrained" not in one], folder)
    runs = milepost.open(folder / "runs")
    assert found["weights"].keys() == found["ema"].keys() == torch.load(folder / "net.pth")["model"]["net"].keys()
    assert found["iteration"] == 500
    assert np.array_equal(found["values"], runs["a"].curve("loss/total_loss").values[:20])


def test_the_eval_lines_attach_scores(folder):
    lines = [
        words
        for words in commands("docs/how-to/experiments/evaluation.md")
        if words[1] == "eval" and "--features" not in words
    ]
    run_commands(lines, folder)
    run = milepost.open(folder / "runs")["a"]
    assert run.curve("eval/fd_net_steps4").steps.tolist() == [40]
    assert run.curve("eval/fd").steps.tolist() == [checkpoint.step for checkpoint in run.checkpoints]


def test_the_callback_of_the_page_logs_the_weights_norm(tmp_path):
    callback = run_python(blocks("docs/how-to/experiments/callbacks.md", "python"), tmp_path)["WeightNorm"]()
    model = Regression()
    run = train(tmp_path, model=model, callbacks=[callback])
    weights = torch.cat([parameter.flatten() for parameter in model.net.parameters()])
    assert run.curve("weight_norm").values[-1] == pytest.approx(weights.norm().item())


def test_the_config_files_are_understood(launch, tmp_path):
    files = []
    for text in (block for page in PAGES if page.name != "hydra.md" for block in blocks(page, "yaml")):
        files.append(tmp_path / f"{len(files)}.yaml")
        files[-1].write_text(text)
    printed = launch("experiments/dmd2.py", "print_config", "with", "cfg", *files).expect().output
    values = set(re.findall(r"(\w+) = ([\d.]+)", printed))
    assert {("max_iter", "100000"), ("grad_norm", "1.0"), ("lr", "0.0001"), ("ema_snapshot_iter", "500")} <= values
    assert "gpu_stats" not in printed
