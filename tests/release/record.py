"""Records what today's code stores, as a fixture: `python -m tests.release.record FOLDER`.

Run it when a format gets a new version, into a new folder. A fixture that has been released is never recorded again.
"""

import hashlib
import json
import os
import platform
import shutil
import signal
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from bson import json_util
from pymongo import MongoClient

import milepost
from milepost.cli import app
from milepost.core.run.guarding import sentry
from milepost.core.run.opening import recorded
from milepost.core.store.code import provenance
from milepost.core.training.looping.updater import Updater
from tests.support.compare import final_state
from tests.support.mongod import Mongod
from tests.support.processes import Process
from tests.support.ranks import World

SCRIPT = "tests/release/record.py"
SMALL = (
    *("tiny", "model.net.model_channels=4", "model.net.channel_mult=[1]", "model.net.num_blocks=1"),
    *("trainer.max_iter=8", "trainer.save_ckpt_iter=4", "trainer.validation_iter=4", "trainer.ema_snapshot_iter=8"),
    *("trainer.callbacks.sample_quality.num_samples=10", "trainer.keep_last=2", "trainer.keep_first=False"),
)
CONTINUED = {"a": 10, "b": 10, "sharded": 4}  # The runs that tests resume, and up to which step.


def own_loop(root, last):
    model = torch.nn.Linear(2, 1)
    torch.nn.init.ones_(model.weight), torch.nn.init.zeros_(model.bias)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    batches = milepost.Batches(torch.arange(12.0).view(6, 2) / 12, batch_size=2)
    with milepost.start(
        "loop", {"lr": 0.1}, {"model": model, "optimizer": optimizer, "data": batches}, root=root
    ) as run:
        for _ in run.steps(last):
            optimizer.zero_grad()
            (loss := model(next(batches)).square().mean()).backward()
            optimizer.step()
            run.log({"loss/total_loss": loss, "odd": float("nan")})


def described(run):
    """What a reader sees of a run, as JSON keeps it."""
    return {
        "status": run.status,
        "parent": run.parent and [run.parent.name, run.parent.step],
        "attempts": [[one.status, one.base and one.base.step] for one in run.attempts],
        "config": run.config,
        "checkpoints": [one.step for one in run.checkpoints],
        "artifacts": {name: hashlib.sha256(content).hexdigest() for name, content in run.artifacts.items()},
        "tails": [tail.steps.tolist() for tail in run.tails("loss/total_loss")],
        "curves": {
            name: repr(
                list(zip(*(part.tolist() for part in (run.curve(name).steps, run.curve(name).values)), strict=True))
            )
            for name in run.metrics
        },
    }


def state_digest(run):
    leaves = {key: leaf[-1] if isinstance(leaf, tuple) else leaf for key, leaf in final_state(run).items()}
    return hashlib.sha256(repr(sorted(leaves.items())).encode()).hexdigest()


def leave_out_this_machine(*command):
    platform.node, platform.platform = lambda: "host", lambda: "Linux"
    provenance.describe_repository, provenance.MAX_SOURCE_BYTES = lambda folder: [], 200
    sys.orig_argv = ["python", *command]
    sentry.socket = SimpleNamespace(gethostname=lambda: "host")
    invocation = recorded.stored_invocation
    recorded.stored_invocation = lambda *given: invocation(*given) | {"directory": "/project", "python": "python"}


def train_edm(kill_at):
    from milepost.experiments.edm import ex

    def begin(self, step, real=Updater.begin):
        if step == kill_at:
            ex._current[1].attempt.wait()
            os.kill(os.getpid(), signal.SIGKILL)
        real(self, step)

    Updater.begin = begin
    ex.run_commandline(sys.orig_argv[1:])


def dump_database(url, file):
    with MongoClient(url) as client:
        database = client.get_default_database()
        documents = {name: list(database[name].find()) for name in sorted(database.list_collection_names())}
    text = json_util.dumps(documents, json_options=json_util.CANONICAL_JSON_OPTIONS)
    file.write_text(text + "\n")


def load_database(file, url):
    with MongoClient(url) as client:
        for name, documents in json_util.loads(file.read_text()).items():
            if documents:
                client.get_default_database()[name].insert_many(documents)


def record(target, scratch):
    launch, root = partial(Process, cwd=scratch), scratch / "runs"
    launch(SCRIPT, 7, "with", *SMALL, "name=a").expect(-signal.SIGKILL)
    launch(SCRIPT, 0, "with", "resume=a").expect()
    launch(SCRIPT, 0, "with", "fork=a@4", "name=b", "model.net_optimizer.lr=1e-4", "trainer.keep_last=1").expect()
    sharded = ("name=sharded", "trainer.fsdp=True", "trainer.max_iter=2", "trainer.keep_last=1")
    World(launch, 2, SCRIPT, (0, "with", *SMALL, *sharded, "trainer.ema_snapshot_iter=None")).expect()
    own_loop(root, 3)
    with Mongod(scratch / "mongod") as server:
        for words in (["pin", "a@4"], ["export", "b", target / "b.h5"], ["sync", server.url("runs")]):
            app([*map(str, words), "--root", str(root)], standalone_mode=False)
        dump_database(server.url("runs"), target / "mongodb.json")
    shutil.copytree(root, target / "runs", ignore=shutil.ignore_patterns("lock", "*.lease", ".mirrors"))

    runs = milepost.open(root)
    expected = {name: {"run": described(run), "state": state_digest(run)} for name, run in runs.items()}
    for name in ("a", "b"):
        launch(SCRIPT, 0, "with", f"resume={name}", f"trainer.max_iter={CONTINUED[name]}").expect()
    World(launch, 2, SCRIPT, (0, "with", "resume=sharded", f"trainer.max_iter={CONTINUED['sharded']}")).expect()
    own_loop(root, 6)
    for name, run in runs.items():
        expected[name]["continued"] = run.curve("loss/total_loss").values.tolist()
    (target / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    leave_out_this_machine("experiments/edm.py", *sys.argv[2:])
    if sys.argv[1].isdigit():  # One of the launches above.
        train_edm(int(sys.argv[1]))
    else:
        os.environ["OMP_NUM_THREADS"] = "1"
        with tempfile.TemporaryDirectory() as folder:
            Path(sys.argv[1]).mkdir()
            record(Path(sys.argv[1]).resolve(), Path(folder))
