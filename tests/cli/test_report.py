import html
import io
import math
import re
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from PIL import Image

import milepost
from milepost.analysis.pages.advice import fork_advice
from tests.observers.outlets.board import conftest as board
from tests.support.meddlers import Signal, callback

page = board.page

HOSTILE = "<img src=x onerror=document.title=1> {{7*7}} \"'&amp;"
OWN_SCRIPT = """
import milepost
from milepost.core.methods.edm import EDM
from milepost.experiments.generative import GenerativeExperiment


class Spoil(milepost.Callback):
    def on_backward_begin(self, model, *arguments, iteration=0, **keywords):
        if iteration >= 4:
            self.hook = next(model.net.parameters()).register_hook(lambda grad: grad * float("nan"))


ex = GenerativeExperiment("mine", EDM, {"spoil": {"_target_": "__main__.Spoil"}})


@ex.automain
def main():
    ex.train_generator()
"""
QUICK = ("trainer.validation_iter=None", "trainer.callbacks.sample_quality=None", "dataloader_train.batch_size=8")


def commands(path):
    return [html.unescape(found) for found in re.findall("<pre>(.*?)</pre>", Path(path).read_text())]


def kinds(path):
    return re.findall('<div><span class="badge[^>]*>(.*?)<', Path(path).read_text())


def png(grey):
    content = io.BytesIO()
    Image.new("L", (8, 8), grey).save(content, "PNG")
    return content.getvalue()


@pytest.mark.usefixtures("quick_interpreters")
def test_a_printed_replay_runs_in_a_shell_and_is_the_same_from_mongodb(cli, launch, tmp_path, mongo_url):
    name, script = "it's $HOME; #1", "experiments/edm.py"
    words = ("with", "tiny", f"name={name}", *QUICK)
    launch(script, *words, *callback("kill", Signal, steps=[15])).expect(-signal.SIGKILL)
    launch(script, *words, "trainer.callbacks.kill=None").expect()
    launch(script, "with", f"fork={name}@20", "name=b", "trainer.max_iter=22").expect()
    assert cli("sync", mongo_url).code == 0

    def timeless(path):
        return re.sub("report of [-0-9: ]+", "", Path(path).read_text())

    assert cli("report", name, "b").code == cli("report", name, "b", "--root", mongo_url, "-o", "mongo.html").code == 0
    assert timeless("report.html") == timeless("mongo.html")
    assert kinds("report.html") == ["lost work"]
    assert "at step 20" in timeless("report.html") and "checkpoint 10" in timeless("report.html")
    (tmp_path / "elsewhere").mkdir()
    [command] = commands("report.html")
    done = subprocess.run(command, shell=True, cwd=tmp_path / "elsewhere", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    run = milepost.open(tmp_path / "runs")[name]
    layer = next(metric for metric in run.metrics if metric.startswith("layer_grad/"))
    assert run.curve(layer).steps.tolist() == list(range(11, 17))


def test_each_finding_of_a_failed_run_replays_through_the_users_script(cli, launch, tmp_path):
    (tmp_path / "mine.py").write_text(OWN_SCRIPT)
    words = ("name=a", "model.net.model_channels=8", "trainer.callbacks.grad_clip.max_skips=3", *QUICK)
    launch(tmp_path / "mine.py", "with", *words).expect(1)
    assert cli("report").code == 0
    assert kinds("report.html") == ["failed", "not finite", "skipped"]
    assert len(commands("report.html")) == 3
    for command in set(commands("report.html")):
        _, _, script, *arguments = shlex.split(command.partition(" && ")[2])
        assert "matches the record" in launch(script, *arguments).expect().output


def test_a_killed_run_is_told_the_command_that_resumes_it(cli, launch, tmp_path):
    words = ("with", "tiny", "name=a", *QUICK, *callback("kill", Signal, steps=[15]))
    launch("experiments/edm.py", *words).expect(-signal.SIGKILL)
    assert cli("report").code == 0
    assert kinds("report.html") == ["killed"]
    [command] = commands("report.html")
    *_, module, _, word = shlex.split(command)
    assert module == "milepost.experiments.edm"
    launch("experiments/edm.py", "with", word, "trainer.callbacks.kill=None").expect()
    assert [one.status for one in milepost.open(tmp_path / "runs")["a"].attempts] == ["DEAD", "COMPLETED"]

    run = milepost.open((tmp_path / "runs").rename(tmp_path / "moved"))["a"]
    fork = fork_advice(run, run.checkpoints[-1], taken=["a-from-20"]).command
    assert f"MILEPOST_ROOT={tmp_path / 'moved'} " in fork and fork.endswith("name=a-from-20-2")


def test_the_table_has_the_settings_that_differ_and_the_leading_metrics(cli):
    for lr in (0.25, 0.5):
        with milepost.start(f"lr{lr}", {"lr": lr, "width": 8, "out_dir": f"out/{lr}"}) as run:
            for step in run.steps(2):
                run.log({"val/loss": lr / step, "other": 1})
    assert cli("report", "lr*", "-m", "val").code == 0
    table = re.search('<section id="runs">.*?</section>', Path("report.html").read_text(), re.DOTALL)[0]
    rows = [re.sub("<.*?>", " ", row).split() for row in re.findall("<tr>.*?</tr>", table, re.DOTALL)]
    assert rows[0] == ["run", "status", "step", "val/loss", "lr", "created"]
    assert rows[2][:5] == ["lr0.25", "completed", "2", "0.125", "0.25"]
    assert cli("report", "lr0.5").code == 0
    assert Path("report.html").read_text().count("out/0.5") == 2  # A lone run has its config in the table, and below.


def test_an_own_loop_is_told_the_range_to_replay(cli, root):
    assert cli("report", "a", "--root", root).code == 0
    assert kinds("report.html") == ["not finite"]
    assert f"milepost replay {root / 'a'}@1..4" in html.unescape(Path("report.html").read_text())


def test_a_damaged_run_is_named_and_hides_no_other(cli, root):
    (root / "a" / "attempts" / "0001" / "attempt.json").write_text("[]")
    code, _, err = cli("report", "--root", root)
    text = Path("report.html").read_text()
    assert code == 0 and "cannot read run 'a'" in err
    assert text.count(">unreadable<") == 1 and "score is nan" in text and "data:image/png" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["report", "aa"], "Did you mean 'a'"),
        (["report", "-m", "los"], "Did you mean 'loss'"),
        (["report", "--out", "x.pdf"], "must end in .html"),
        (["report", "--root", "."], "there are no runs"),
        (["plot", "a", "--x", "epoch"], "'step', 'images' or 'time'"),
        (["plot", "a", "--smooth", "1"], "less than 1"),
        (["plot", "a", "--band"], "at least two runs"),
    ],
)
def test_bad_usage_is_named(cli, root, arguments, message):
    code, _, err = cli("--root", root, *arguments)
    assert code == 2 and message in err


def test_a_browser_shows_hostile_names_as_text_and_requests_nothing(cli, tmp_path, page):
    for name, value in ((HOSTILE, f"</td></table>{HOSTILE}"), ("plain", 1)):
        with milepost.start(name, {HOSTILE: value, "tags": [HOSTILE]}) as run:
            for step in run.steps(9):
                run.log({HOSTILE: math.nan if step == 2 else step})
                run.add_artifact(f"{HOSTILE}{step}.png", b"<svg onload=x>" if step == 9 else png(step))
    assert cli("report").code == 0
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto((tmp_path / "report.html").as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [page.url] and not complaints
    assert HOSTILE in page.title() and page.locator("script, svg, [onerror]").count() == 0
    for section in ("runs", "findings", "media", "config", "lineage"):
        assert HOSTILE in page.inner_text(f"#{section}")
    assert f"</td></table>{HOSTILE}" in page.inner_text("#config")
    assert page.locator("figcaption").all_inner_texts()[:5] == [f"step {step}" for step in (1, 3, 5, 7, 9)]
    assert "This image cannot be read" in page.locator("figure").nth(4).inner_text()
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert widths[0] > 500 and widths[1:] == [480] * 8


def test_a_killed_attempt_got_as_far_as_any_of_its_metrics(cli, tmp_path):
    with milepost.start("a", state={"model": torch.nn.Linear(1, 1)}, save_every=4) as run:
        for step in run.steps(8):
            run.log({"train/loss": 1} | ({f"eval/{name}": 1 for name in "abc"} if step == 4 else {}))
            if step == 7:
                run.wait()
                shutil.copytree(run.path, tmp_path / "left" / "a")  # As a kill leaves it.
    with milepost.start("a", state={"model": torch.nn.Linear(1, 1)}, root="left") as run:
        list(run.steps(8))
    assert cli("report", "--root", "left").code == 0
    assert kinds("report.html") == ["lost work"] and "had reached step 7" in Path("report.html").read_text()
