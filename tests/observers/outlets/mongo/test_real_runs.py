"""What real runs leave in the database."""

import shutil
import subprocess
import zipfile

import bson
import numpy as np
import pytest
from pymongo import MongoClient

import milepost
from tests.support import own_loop
from tests.support.mongod import Mongod

SCRIPT = """
import os
from milepost.experiments.edm import ex

print("mirroring to", os.environ["URL"])
ex.run_commandline()
"""


def test_million_steps_read_back_equal_without_the_folder(tmp_path, used_url, db):
    values = np.random.default_rng(0).normal(size=1_000_000)
    values[654_320] = 99
    logged = values.tolist()
    with milepost.start("a", root=tmp_path / "runs", mongo=used_url) as run:
        for step in run.steps(len(logged)):
            run.log({"loss": logged[step - 1]})
    times = milepost.open(tmp_path / "runs")["a"].curve("loss").times
    shutil.rmtree(tmp_path / "runs")

    curve = milepost.open(used_url)["a"].curve("loss")
    assert np.array_equal(curve.steps, np.arange(1, 1_000_001))
    assert (curve.values.tobytes(), curve.times.tobytes()) == (values.tobytes(), times.tobytes())
    [document] = db.metrics.find()
    drawn = list(zip(document["steps"], document["values"], strict=True))
    assert 1000 < len(drawn) <= 4000
    assert drawn == [(step, logged[step - 1]) for step in sorted(set(document["steps"]))]
    assert (654_321, 99) in drawn
    assert (drawn[0][0], drawn[-1][0]) == (1, 1_000_000)


def test_resumed_forked_and_rewound_runs_each_draw_the_curve_of_an_unbroken_run(tmp_path, used_url, db):
    unbroken = own_loop.train(root=tmp_path / "plain").curve("loss").values.tolist()
    options = {"root": tmp_path / "runs", "mongo": used_url}

    def drawn(name):
        [run] = db.runs.find({"milepost.name": name})
        [curve] = db.metrics.find({"run_id": run["_id"], "name": "loss"})
        assert curve["steps"] == list(range(1, len(curve["steps"]) + 1))
        return curve["values"]

    def fail(run, step, state):
        if step == 7:
            raise RuntimeError("out of luck")

    with pytest.raises(RuntimeError):
        own_loop.train(during=fail, **options)
    assert "out of luck" in "".join(db.runs.find_one()["fail_trace"])
    db.runs.update_one({}, {"$set": {"omniboard.notes": "mine"}})
    own_loop.train(**options)
    assert drawn("a") == unbroken

    fork = own_loop.train("b", lr=0.5, last=10, fork="a@8", **options)
    assert drawn("b") == fork.curve("loss").values.tolist()
    assert (drawn("b")[:8], len(drawn("b"))) == (unbroken[:8], 10)
    assert db.runs.find_one(2)["milepost"]["parent"]["name"] == "a"

    own_loop.train(last=6, rewind=4, **options)
    assert drawn("a") == unbroken[:6]
    assert db.runs.find_one(1)["omniboard"]["notes"] == "mine"


def test_no_credential_reaches_a_file_a_document_or_the_output(mongod, tmp_path, launch):
    project = tmp_path / "project"
    project.mkdir()
    (project / "train.py").write_text(SCRIPT)
    for words in ("init -q", "remote add origin https://me:swordfish@git.invalid/a.git", "commit -qm a --allow-empty"):
        subprocess.run(["git", "-c", "user.name=a", "-c", "user.email=a@b", *words.split()], cwd=project, check=True)
    with Mongod(tmp_path / "server", "--auth") as server:
        url = server.url("lab?authSource=admin").replace("//", "//me:it's-swordfish@")
        with MongoClient(server.url("lab")) as client:
            client.admin.command("createUser", "me", pwd="it's-swordfish", roles=["root"])
        words = ["with", "tiny", "name=a", "trainer.max_iter=2", "-m", url, "-F", "stock"]
        output = launch(project / "train.py", *words, env={"URL": url}).expect().output
        with MongoClient(url) as client:
            assert client.lab.runs.find_one()["experiment"]["repositories"][0]["url"] == "https://***@git.invalid/a.git"
            stored = {name: client.lab[name].find() for name in client.lab.list_collection_names()}
            contents = {name: b"".join(map(bson.encode, found)) for name, found in stored.items()}
    for path in [*(tmp_path / "runs").rglob("*"), *(tmp_path / "stock").rglob("*")]:
        if path.suffix == ".zip":
            with zipfile.ZipFile(path) as archive:
                contents[path] = b"".join(map(archive.read, archive.namelist()))
        elif path.is_file():
            contents[path] = path.read_bytes()
    assert tmp_path / "stock" / "1" / "run.json" in contents
    assert [place for place, content in contents.items() if b"swordfish" in content] == []
    assert [line for line in output.splitlines() if "swordfish" in line] == [f"mirroring to {url}"]
