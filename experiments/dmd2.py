"""DMD2 (Yin et al. 2024): distil a teacher into a generator that needs one step."""

from milepost.core.methods.dmd2 import DMD2
from milepost.experiments.generative import GenerativeExperiment

ex = GenerativeExperiment("dmd2", DMD2)

_DIGITS = {
    "net_optimizer": {"lr": 4e-4, "betas": [0.0, 0.99]},
    "fake_score_optimizer": {"lr": 6e-4, "betas": [0.0, 0.99]},
    "discriminator_optimizer": {"lr": 6e-4, "betas": [0.0, 0.99]},
    "log_sigma_mean": -0.2,
    "log_sigma_std": 1.2,
    "gan_loss_weight_gen": 0.003,
}


@ex.named_config
def cfg() -> None:
    """The digits demo."""
    trainer = {
        "max_iter": 1000,
        "validation_iter": 100,
        "save_ckpt_iter": 500,
        "ema_snapshot_iter": 50,
        "callbacks": {
            "ema": {"type": "power", "gamma": 6.94},
            "ema_short": {"_target_": "milepost.EMACallback", "type": "power", "gamma": 16.97, "ema_name": "ema_short"},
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
        "callbacks": {"ema": {"type": "power", "gamma": 6.94}, "sample_quality": {"num_samples": 100}},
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
        "callbacks": {"ema": {"type": "power", "gamma": 6.94}, "sample_quality": {"num_samples": 1000}},
    }
    dataloader_train = {"path": "/usr/share/datasets/fashion-mnist", "batch_size": 32}
    model = {**_DIGITS, "net": {"channel_mult": [1, 2, 2]}, "log_sigma_mean": 0.3}


@ex.named_config
def cifar10() -> None:
    """Distils google/ddpm-cifar10-32, on a GPU. The GAN term and the scores need dataloader_train.path."""
    trainer = {
        "max_iter": 50_000,
        "validation_iter": 2500,
        "save_ckpt_iter": 2500,
        "keep_last": 2,
        "callbacks": {"ema": {"type": "power", "gamma": 6.94}},
    }
    model = {
        "teacher": "google/ddpm-cifar10-32",
        "net_optimizer": {"lr": 1e-5, "betas": [0.0, 0.99]},
        "fake_score_optimizer": {"lr": 1e-5, "betas": [0.0, 0.99]},
        "discriminator_optimizer": {"lr": 1e-4, "betas": [0.0, 0.99]},
        "log_sigma_mean": 0.0,
        "log_sigma_std": 1.6,
        "gan_loss_weight_gen": 0.003,
    }


@ex.automain
def main() -> float | None:
    return ex.train_generator()
