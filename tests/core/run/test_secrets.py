"""No way into a run stores a secret, and no secret stands in the way of a resume."""

import collections
import re
import uuid
import zipfile

import pymongo
import pytest
from omegaconf import OmegaConf

import milepost
from milepost.cli import main
from tests.support.own_loop import open_launch

OWN_LOOP = """
import os, sys, torch, milepost
config = {"db": {"PGPASSWORD": "IN_SOURCE"}, "argv": sys.argv, "hub": os.environ["HF_TOKEN"]}
with milepost.start("a", config, {"net": torch.nn.Linear(1, 1)}, save_every=1) as run:
    print(config, sys.argv[2], "the end")
    list(run.steps(2))
    run.result = {"accessToken": os.environ["OTHER"]}
    if os.environ["FAIL"]:
        raise RuntimeError(f"{sys.argv[2]} was refused")
"""

CALLBACK = """
import os, sys, milepost
from tests.support.toys import Regression, regression_data

class Upload(milepost.Callback):
    def __init__(self, apiKey, command=()):
        self.key = apiKey

    def on_training_step_end(self, model, data_batch, output_batch, loss_dict, iteration=0):
        print(self.config, self.key, "the end")
        if os.environ["FAIL"]:
            raise RuntimeError(f"{self.key} was refused")

upload = {"_target_": Upload, "apiKey": "IN_SOURCE", "command": ("put", "--token", os.environ["OTHER"])}
"""

TRAINER = f"""{CALLBACK}
config = dict(name="a", trainer=dict(max_iter=2, callbacks=dict(upload=upload)))
milepost.Trainer(config).run(Regression(), regression_data(40))
"""

EXPERIMENT = f"""{CALLBACK}
ex = milepost.Experiment("mine", Regression, dict(upload=upload))
ex.add_config(dbPassword=None, trainer=dict(max_iter=2))

@ex.automain
def main(_run, dbPassword):
    _run.info["env"] = [f"PGPASSWORD={{dbPassword}}"]
    ex.train(regression_data(40))
"""

TRACKED = """
import os, sacred, milepost
ex = sacred.Experiment("stock", save_git_info=False)
ex.add_config(dbPassword="IN_SOURCE", hub=os.environ["HF_TOKEN"], other={"clientSecret": "IN_SOURCE"})
milepost.track(ex)

@ex.automain
def main(_run, _config, dbPassword):
    print(_config, dbPassword, "the end")
    _run.add_artifact("note.txt", metadata={"headers": [("Authorization", os.environ["OTHER"])]})
    _run.info["request"] = {"X-Api-Key": os.environ["OTHER"]}
    if os.environ["FAIL"]:
        raise RuntimeError(f"{dbPassword} was refused")
    return {"sessionToken": os.environ["OTHER"]}
"""


def stored_bytes(folder):
    for path in folder.rglob("*"):
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                yield from ((f"{path.name}/{name}", archive.read(name)) for name in archive.namelist())
        elif path.is_file():
            yield path.name, path.read_bytes()


def mirrored_bytes(url):
    with pymongo.MongoClient(url) as client:
        database = client.get_default_database()
        for name in database.list_collection_names():
            yield name, b"".join(database[name].find_raw_batches())


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (OWN_LOOP, "--hf-token {} +db.password={}"),
        (TRAINER, "--api-key={}"),
        (EXPERIMENT, "with name=a dbPassword={} trainer.callbacks.upload.apiKey={}"),
        (TRACKED, "with dbPassword={} other={{'clientSecret':'{}'}}"),
    ],
    ids=["start", "Trainer", "Experiment", "track"],
)
def test_no_stored_byte_holds_a_secret(launch, tmp_path, mongo_url, script, words):
    def secret():
        return f"leak{uuid.uuid4().hex}"

    (tmp_path / "note.txt").touch()
    for fail, code in (("yes", 1), ("", 0)):  # The second launch has other secrets throughout.
        (tmp_path / "script.py").write_text(script.replace("IN_SOURCE", secret()))
        env = {"FAIL": fail, "HF_TOKEN": secret(), "OTHER": secret()}
        launch(tmp_path / "script.py", *words.format(secret(), secret()).split(), env=env).expect(code)
    with pytest.raises(SystemExit, match="0"):
        main(["sync", mongo_url, "--root", str(tmp_path / "runs")])

    for stored in (list(stored_bytes(tmp_path / "runs")), list(mirrored_bytes(mongo_url))):
        assert [name for name, content in stored if re.search(rb"leak[0-9a-f]{32}", content)] == []
        everything = b"".join(content for _, content in stored)
        assert b"*** the end" in everything and b"RuntimeError: *** was refused" in everything


def train(config, last):
    with milepost.start("a", config) as run:
        list(run.steps(last))


def test_only_a_changed_setting_refuses_a_resume():
    train({"eos_token": "</s>", "api_key": None, "secrets": {"a": "x"}, "db": [{"password": "x", "port": 1}]}, 1)
    config = {"eos_token": "</s>", "api_key": "x", "secrets": {"b": ["y"]}, "db": [{"password": None, "port": 1}]}
    train(config, 2)
    with pytest.raises(milepost.UsageError, match=r"started with eos_token='</s>', not '<eos>'\. To"):
        train({**config, "eos_token": "<eos>"}, 3)
    with pytest.raises(milepost.UsageError, match=r"'port': 1}], not .*'port': 2"):
        train({**config, "db": [{"password": "z", "port": 2}]}, 3)


class Schedule:
    def __init__(self, warmup):
        self.warmup = warmup


def test_a_run_that_stored_text_and_secrets_resumes(tmp_path, stored):
    def config(secret, width=32, warmup=5):
        return {
            "accessToken": secret,
            "dsn": f"password={secret} host=db",
            "hydra": OmegaConf.create({"w": 64, "layers": [width, "${w}"], "loggers": [{"api_key": secret}]}),
            "betas": collections.namedtuple("Betas", "first second")(0.9, 0.99),
            "schedule": Schedule(warmup),
        }

    format_1 = {
        "accessToken": "old-one",
        "dsn": "password=***",
        "hydra": {"w": 64, "layers": "[32, '${w}']", "loggers": "[{'api_key': 'old-one'}]"},
        "betas": [0.9, 0.99],
        "schedule": f"<{__name__}.Schedule object>",
    }
    with open_launch(config=format_1, root=tmp_path / "runs") as run:
        list(run.steps(1))
    with pytest.raises(
        milepost.UsageError, match=r"started with hydra.layers=\"\[32, [^;]*48[^;]* To change"
    ) as refusal:
        train(config("new-one", width=48), 2)
    assert "-one" not in str(refusal.value)

    train(config("new-one"), 2)
    assert "-one" not in repr(stored().attempts[-1])
    with pytest.raises(milepost.UsageError, match=r"started with schedule\.warmup=5, not 6\. To"):
        train(config("new-one", warmup=6), 3)
