"""Flow matching (Liu et al. 2023): train a flow from noise to images, which takes a few Euler steps to follow."""

from milepost.core.methods.flow import FlowMatching
from milepost.experiments.launch.generative.image_experiment import ImageExperiment

ex = ImageExperiment("flow", FlowMatching)


@ex.named_config
def cfg() -> None:
    """The digits."""
    trainer = {
        "max_iter": 2000,
        "validation_iter": 500,
        "save_ckpt_iter": 500,
        "ema_snapshot_iter": 100,
        "callbacks": {
            "ema": {"type": "power", "gamma": 6.94},
            "ema_short": {"_target_": "milepost.EMACallback", "type": "power", "gamma": 16.97, "ema_name": "ema_short"},
        },
    }
    model = {
        "net_optimizer": {"lr": 3e-3, "betas": [0.9, 0.99], "warmup_iter": 50, "decay": "linear"},
        "log_sigma_mean": 0.0,
        "log_sigma_std": 1.4,
    }


@ex.named_config
def tiny() -> None:
    """A check that takes seconds."""
    trainer = {
        "max_iter": 20,
        "validation_iter": 10,
        "save_ckpt_iter": 10,
        "callbacks": {"ema": {"type": "power", "gamma": 6.94}, "sample_quality": {"num_samples": 100}},
    }
    dataloader_train = {"batch_size": 16}
    model = {"net": {"model_channels": 8, "channel_mult": [1, 2]}, "net_optimizer": {"lr": 3e-3}, "sample_steps": 4}


@ex.named_config
def fashion() -> None:
    """Fashion-MNIST, where Debian's dataset-fashion-mnist puts it, in minutes on a CPU."""
    trainer = {
        "max_iter": 3000,
        "validation_iter": 3000,
        "callbacks": {"ema": {"type": "power", "gamma": 6.94}, "sample_quality": {"num_samples": 1000}},
    }
    dataloader_train = {"path": "/usr/share/datasets/fashion-mnist", "batch_size": 32}
    model = {
        "net": {"channel_mult": [1, 2, 2]},
        "net_optimizer": {"lr": 4e-3, "betas": [0.9, 0.99], "warmup_iter": 50, "decay": "linear"},
        "log_sigma_mean": 0.3,
        "log_sigma_std": 1.4,
    }


@ex.automain
def main() -> float | None:
    return ex.train_generator()
