"""Consistency tuning (Geng et al. 2024): tune a teacher, stage by stage, until one step is enough."""

from milepost.core.methods.consistency import Consistency
from milepost.experiments.generative import GenerativeExperiment

ex = GenerativeExperiment("consistency", Consistency, {"ct_schedule": {"_target_": "milepost.CTScheduleCallback"}})

_DIGITS = {"net_optimizer": {"lr": 5e-4, "betas": [0.9, 0.99]}, "log_sigma_mean": -0.2, "log_sigma_std": 2.0}


@ex.named_config
def cfg() -> None:
    """The digits demo, with a new stage every 125 steps."""
    trainer = {
        "max_iter": 1000,
        "validation_iter": 100,
        "save_ckpt_iter": 500,
        "ema_snapshot_iter": 50,
        "callbacks": {
            "ema": {"type": "power", "gamma": 6.94},
            "ema_short": {"_target_": "milepost.EMACallback", "type": "power", "gamma": 16.97, "ema_name": "ema_short"},
            "ct_schedule": {"kimg_per_stage": 8.0},
        },
    }
    model = _DIGITS


@ex.named_config
def tiny() -> None:
    """A check that takes seconds."""
    teacher_config = "tiny"
    trainer = {
        "max_iter": 20,
        "validation_iter": 10,
        "save_ckpt_iter": 10,
        "callbacks": {
            "ema": {"type": "power", "gamma": 6.94},
            "ct_schedule": {"kimg_per_stage": 0.08},
            "sample_quality": {"num_samples": 100},
        },
    }
    dataloader_train = {"batch_size": 16}
    model = {**_DIGITS, "net": {"model_channels": 8, "channel_mult": [1, 2]}}


@ex.named_config
def fashion() -> None:
    """Fashion-MNIST, where Debian's dataset-fashion-mnist puts it, in minutes on a CPU."""
    teacher_config = "fashion"
    trainer = {
        "max_iter": 1500,
        "validation_iter": 500,
        "callbacks": {
            "ema": {"type": "power", "gamma": 6.94},
            "ct_schedule": {"kimg_per_stage": 8.0},
            "sample_quality": {"num_samples": 1000},
        },
    }
    dataloader_train = {"path": "/usr/share/datasets/fashion-mnist", "batch_size": 32}
    model = {
        **_DIGITS,
        "net": {"channel_mult": [1, 2, 2]},
        "net_optimizer": {"lr": 5e-4, "betas": [0.9, 0.99], "decay": "linear"},
    }


@ex.automain
def main() -> float | None:
    return ex.train_generator()
