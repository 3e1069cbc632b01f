"""Runs that name every built-in callback by its class, and the recording of them by Milepost 0.1.0.

The fixture callbacks-by-module/ was made with that release on the path, and is never recorded again:

    export RECORDING=1 PYTHONPATH=RELEASE/src
    python tests/release/record_callbacks.py record tests/release/callbacks-by-module

Otherwise this is the script that trains them: `trainer NAME STEPS`, `loop NAME STEPS`, or an experiment's `with …`.
"""

import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import milepost
from milepost.core.methods.edm import EDM

MODEL = {"net": {"model_channels": 4, "channel_mult": [1], "num_blocks": 1}, "sample_steps": 2}
CALLBACKS = {
    "ema": {"_target_": milepost.EMACallback, "beta": 0.5},
    "grad_clip": {"_target_": milepost.GradClipCallback},
    "ct_schedule": {"_target_": milepost.CTScheduleCallback},
    "weight_norm": {"_target_": milepost.ForcedWeightNormCallback},
    "early_stopping": {
        "_target_": milepost.EarlyStopping,
        "monitor": "val/total_loss",
        "patience": 9,
        "min_delta": 1e9,
    },
    "gpu_stats": {"_target_": milepost.GPUStatsCallback},
    "layer_norms": {"_target_": milepost.LayerNormsProbe},
    "param_count": {"_target_": milepost.ParamCountCallback},
    "train_profiler": {"_target_": milepost.TrainProfilerCallback},
    "progress": {"_target_": milepost.ProgressCallback},
    "samples": {"_target_": milepost.SampleQualityCallback, "num_samples": 4, "num_real": 8},
    "board": {"_target_": milepost.TensorBoardCallback},
    "wandb": {"_target_": milepost.WandbCallback, "mode": "disabled"},
}
CADENCES = {"max_iter": 4, "validation_iter": 2, "save_ckpt_iter": 2, "keep_last": 1}
NO_TELEMETRY = {"WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false"}
STORED = 4
CONTINUED = 6


def images():
    pixels = torch.rand(8, 1, 8, 8, generator=torch.Generator().manual_seed(1)) * 2 - 1
    return [{"real": one, "condition": index} for index, one in enumerate(pixels)]


def validation():
    return torch.utils.data.DataLoader(images(), batch_size=8)


def trainer(name, steps):
    torch.manual_seed(0)
    settings = {**CADENCES, "max_iter": steps, "callbacks": CALLBACKS}
    config = {"name": name, "trainer": settings, "dataloader_train": {"batch_size": 4}}
    milepost.Trainer(config).run(EDM(MODEL), images(), validation())


def loop(name, steps):
    """A loop of one's own may keep a class, or an object, under any key."""
    config = {"averaging": [milepost.EMACallback], "clipping": milepost.GradClipCallback()}
    with milepost.start(name, config, {}) as run:
        for step in run.steps(steps):
            run.log({"loss/total_loss": 1 / step})


def experiment():
    forwarding = {"board": None, "wandb": None}  # Each starts a process, and the trainer's run has them.
    ex = milepost.Experiment("by_class", EDM, {**CALLBACKS, **forwarding})
    ex.add_config(trainer=CADENCES, model=MODEL, dataloader_train={"batch_size": 4})

    @ex.main
    def main():
        ex.train(images(), validation())

    ex.run_commandline()


def carried(run):
    """What only a resume that has kept its callbacks' state ends with."""
    state = milepost.load_checkpoint(run.checkpoints[-1].path)
    return {
        "waited": state["callbacks"]["early_stopping"]["waited"],
        "best": state["callbacks"]["early_stopping"]["best"],
        "ema": sum(float(weights.abs().sum()) for weights in state["model"]["ema"].values()),
        "losses": run.curve("loss/total_loss").values.tolist(),
    }


def record(target, scratch):
    from bson import json_util
    from pymongo import MongoClient

    sys.path.append(str(Path(__file__).parents[2]))
    from tests.support.mongod import Mongod

    def python(*words):
        environment = {**os.environ, **NO_TELEMETRY, "OMP_NUM_THREADS": "1"}
        subprocess.run([sys.executable, *map(str, words)], cwd=scratch, env=environment, check=True)

    script = shutil.copy(__file__, scratch)
    python(script, "trainer", "trainer", STORED)
    python(script, "loop", "loop", STORED)
    python(script, "with", "name=experiment")
    python("-m", "milepost", "export", "experiment", target / "experiment.h5")
    with Mongod(scratch / "mongod") as server, MongoClient(server.url("runs")) as client:
        python("-m", "milepost", "sync", server.url("runs"))
        database = client.get_default_database()
        documents = {name: list(database[name].find()) for name in sorted(database.list_collection_names())}
    text = json_util.dumps(documents, json_options=json_util.CANONICAL_JSON_OPTIONS)
    (target / "mongodb.json").write_text(text.replace(str(scratch), "") + "\n")
    left_out = shutil.ignore_patterns("lock", "tensorboard", "wandb", "output.log")
    shutil.copytree(scratch / "runs", target / "runs", ignore=left_out)

    python(script, "trainer", "trainer", CONTINUED)
    python(script, "with", "resume=experiment", f"trainer.max_iter={CONTINUED}")
    runs = milepost.open(scratch / "runs")
    expected = {name: carried(runs[name]) for name in ("trainer", "experiment")}
    (target / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


def leave_out_this_machine():
    platform.node = lambda: "host"
    platform.platform = lambda: "Linux"
    from milepost.core.store import provenance  # Where the release has it.

    provenance.describe_repository = lambda folder: []
    sys.orig_argv = ["python", "record_callbacks.py", *sys.argv[1:]]
    provenance.MAX_SOURCE_BYTES = 1300  # Enough of the release's files to tell it from a later version.


if __name__ == "__main__":
    if "RECORDING" in os.environ:
        leave_out_this_machine()
    if sys.argv[1] == "record":
        with tempfile.TemporaryDirectory() as folder:
            Path(sys.argv[2]).mkdir()
            record(Path(sys.argv[2]).resolve(), Path(folder))
    elif sys.argv[1] == "trainer":
        trainer(sys.argv[2], int(sys.argv[3]))
    elif sys.argv[1] == "loop":
        loop(sys.argv[2], int(sys.argv[3]))
    else:
        experiment()
