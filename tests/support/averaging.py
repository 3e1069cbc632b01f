"""Power EMAs for toy runs. As a script, a run that is killed: SECONDS_PER_SNAPSHOT TRAINER_SETTINGS_AS_JSON."""

import json
import os
import signal
import sys
import time

import milepost
from milepost.analysis.scoring.ema_profiles import gamma_of


def power_ema(name, sigma_rel, **more):
    gamma = gamma_of(sigma_rel)
    return {"_target_": "milepost.EMACallback", "type": "power", "gamma": gamma, "ema_name": name, **more}


def two_emas(**more):
    return {"ema": power_ema("ema", 0.10, **more), "short": power_ema("short", 0.05, **more)}


def snapshot_files(run_path):
    return sorted(path.name for path in (run_path / "ema-snapshots").glob("*.h5"))


class KillAtCommit(milepost.Callback):
    """Kills the process the moment that the checkpoint of step 4 exists, on a disk that is slow to take snapshots."""

    steers = False

    def on_training_step_begin(self, model, iteration=0):
        while iteration == 5 and not list(self.trainer.attempt.view.folder.path.glob("checkpoints/step-00000004-*")):
            time.sleep(0.001)
        if iteration == 5:
            os.kill(os.getpid(), signal.SIGKILL)


def _slow_snapshots(event, arguments):
    if event == "os.rename" and "ema-snapshots" in str(arguments[0]):
        time.sleep(float(sys.argv[1]))


if __name__ == "__main__":
    from tests.support.toys import Regression, regression_data

    sys.addaudithook(_slow_snapshots)
    trainer = {**json.loads(sys.argv[2]), "callbacks": two_emas(), "validation_iter": None}
    config = {"name": "a", "trainer": trainer, "dataloader_train": {"batch_size": 8}}
    milepost.Trainer(config, callbacks=[KillAtCommit()]).run(Regression(), regression_data())
