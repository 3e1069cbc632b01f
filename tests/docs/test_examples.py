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
    return made_once(tmp_path_factory, "manual", lambda folder: run_commands(lines, folder))


@pytest.fixture
def folder(made_by_the_manual, tmp_path):
    """A folder in which the commands of the README and of resume.md have run."""
    return shutil.copytree(made_by_the_manual, tmp_path / "copy")


def test_the_readmes_loop_learns_and_a_relaunch_repeats_nothing(tmp_path, capsys):
    for _ in range(2):
        model = run_python(blocks("README.md", "python"), tmp_path)["model"]
        assert torch.allclose(model.weight, torch.ones(1, 8), atol=1e-3)
    curve = milepost.open(tmp_path / "runs")["mine"].curve("loss")
    assert curve.steps.tolist() == list(range(1, 1001))
    assert capsys.readouterr().out.splitlines().count(str(curve.values[-1])) == 2


@pytest.mark.soak
def test_the_replay_finds_the_wrong_label(tmp_path, capsys):
    script, line, reading, _ = blocks("docs/how-to/replay.md", "python")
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
    printed, shown = capsys.readouterr().out.splitlines()[:9], blocks("docs/how-to/sweeps.md", "")[0].splitlines()[:9]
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
    snippets = blocks("docs/how-to/own-loop.md", "python")
    run_python(snippets, tmp_path)
    (tmp_path / "unbroken").mkdir()
    run_python(snippets[:1], tmp_path / "unbroken")
    runs = milepost.open(tmp_path / "runs")
    assert_same_run(runs["a"], milepost.open(tmp_path / "unbroken/runs")["a"])
    assert [tail.steps[0] for tail in runs["a"].tails("loss")] == [201]
    differs = runs["a"].curve("loss").values != runs["b"].curve("loss").values
    assert not differs[:201].any() and differs[201:].all()


def test_the_lines_extend_fork_rewind_and_replay(folder):
    runs = milepost.open(folder / "runs")
    assert (folder / "a.png").exists() and (folder / "samples.png").exists()
    assert runs["a"].curve("loss/total_loss").steps.tolist() == list(range(1, 41))
    assert [tail.steps[0] for tail in runs["a"].tails("loss/total_loss")] == [31]
    assert (runs["b"].parent.step, runs["b"].curve("lr/net").values[-1]) == (15, 1e-4)
    found = run_python(blocks("docs/how-to/resume.md", "python"), folder)
    assert found["layers"].loc[found["spike"]].notna().all() and found["layers"].shape[1] > 3


def test_the_analysis_page_reads_those_runs(folder):
    found = run_python(blocks("docs/how-to/analysis.md", "python"), folder)
    assert found["curve"].x.tolist() == [16 * step for step in range(1, 41)]
    assert found["table"]["model.net_optimizer.lr"].to_dict() == {"a": 4e-4, "b": 1e-4}
    assert set(found["band"].count) == {2}
    assert found["figure"].axes
    run_commands(commands("docs/how-to/analysis.md"), folder)
    assert "b,eval/fd,40," in (folder / "curves.csv").read_text()
    assert (folder / "curves.pdf").exists() and "<html" in (folder / "report.html").read_text()


def test_the_checkpoints_page_exports_and_loads(folder):
    # `export --as` needs another run: see tests/cli/test_export_pretrained.py.
    exports = [
        words for words in commands("docs/how-to/checkpoints.md") if words[1] == "export" and "--as" not in words
    ]
    run_commands(exports, folder)
    found = run_python(
        [one for one in blocks("docs/how-to/checkpoints.md", "python") if "from_pretrained" not in one], folder
    )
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


def test_pymongo_alone_reads_every_point(folder, mongo_url):
    documented = "mongodb://localhost/lab"
    [sync] = [words for words in commands("docs/how-to/mongodb.md") if words[1:] == ["sync", documented]]
    [snippet] = blocks("docs/how-to/mongodb.md", "python")
    assert snippet.count("mongodb://") == snippet.count(documented) == 1
    run_commands([[*sync[:-1], mongo_url]], folder)
    found = run_python([snippet.replace(documented, mongo_url)], folder)
    found["db"].client.close()
    assert np.array_equal(found["values"], milepost.open(folder / "runs")["a"].curve("loss/total_loss").values[:20])


def test_the_config_files_are_understood(launch, tmp_path):
    files = []
    for text in (block for page in PAGES if page.name != "hydra.md" for block in blocks(page, "yaml")):
        files.append(tmp_path / f"{len(files)}.yaml")
        files[-1].write_text(text)
    printed = launch("experiments/dmd2.py", "print_config", "with", "cfg", *files).expect().output
    values = set(re.findall(r"(\w+) = ([\d.]+)", printed))
    assert {("max_iter", "100000"), ("grad_norm", "1.0"), ("lr", "0.0001"), ("ema_snapshot_iter", "500")} <= values
    assert "gpu_stats" not in printed


def test_a_tracked_sacred_experiment_gets_a_run_folder(launch, tmp_path):
    script = tmp_path / "mine.py"
    script.write_text("\n\n".join(blocks("docs/how-to/coming-from/sacred.md", "python")))
    launch(script).expect()
    [run] = milepost.open(tmp_path / "runs").values()
    assert (run.status, run.curve("loss").values.tolist()) == ("COMPLETED", [0.5])
