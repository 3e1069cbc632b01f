"""sCM (Lu and Song 2025): distil a teacher into a consistency model in continuous time."""

from milepost.core.methods.scm import SCM
from milepost.experiments.generative import GenerativeExperiment

ex = GenerativeExperiment("scm", SCM)

# The target holds the network's derivative by the noise level, and training is unstable where that is large.
_SMOOTH = {"noise_level_scale": 0.125}
_TUNED = {
    "mode": "distillation",
    "net_optimizer": {"lr": 2e-3, "betas": [0.9, 0.99], "warmup_iter": 30, "decay": "linear"},
    "log_weight_optimizer": {"lr": 5e-5},  # Faster, it cancels the weight 1/σ before the low levels are learned.
    "log_sigma_mean": 0.0,
    "log_sigma_std": 1.8,
    "tangent_warmup_iter": 50,
    "student_sample_sigmas": [20.0],
}


@ex.named_config
def cfg() -> None:
    """The digits."""
    trainer = {
        "max_iter": 1200,
        "validation_iter": 200,
        "save_ckpt_iter": 400,
        "ema_snapshot_iter": 50,
        "callbacks": {
            "ema": {"type": "power", "gamma": 6.94},
            "ema_short": {"_target_": "milepost.EMACallback", "type": "power", "gamma": 16.97, "ema_name": "ema_short"},
        },
    }
    model = {**_TUNED, "net": _SMOOTH}


@ex.named_config
def tiny() -> None:
    """A check that takes seconds."""
    teacher_config = "tiny"
    trainer = {
        "max_iter": 20,
        "validation_iter": 10,
        "save_ckpt_iter": 10,
        "callbacks": {"ema": {"type": "power", "gamma": 6.94}, "sample_quality": {"num_samples": 100}},
    }
    dataloader_train = {"batch_size": 16}
    model = {**_TUNED, "net": {**_SMOOTH, "model_channels": 8, "channel_mult": [1, 2]}}


@ex.named_config
def fashion() -> None:
    """Fashion-MNIST, where Debian's dataset-fashion-mnist puts it, in minutes on a CPU."""
    teacher_config = "fashion"
    trainer = {
        "max_iter": 1000,
        "validation_iter": 500,
        "callbacks": {"ema": {"type": "power", "gamma": 6.94}, "sample_quality": {"num_samples": 1000}},
    }
    dataloader_train = {"path": "/usr/share/datasets/fashion-mnist", "batch_size": 32}
    model = {
        **_TUNED,
        "net": {**_SMOOTH, "channel_mult": [1, 2, 2]},
        "net_optimizer": {"lr": 1e-3, "betas": [0.9, 0.99], "warmup_iter": 30, "decay": "linear"},
        "log_weight_optimizer": {"lr": 2e-5},
        "log_sigma_mean": 0.3,
        "student_sample_sigmas": [40.0],
    }


@ex.automain
def main() -> float | None:
    return ex.train_generator()
