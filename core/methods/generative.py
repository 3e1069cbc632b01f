"""The contract of a method that draws images, what such methods share, and the check of that contract."""

import inspect
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from milepost.core.errors import MilepostError, StateError, UsageError
from milepost.core.networks.config import NetConfig
from milepost.core.networks.denoiser import Denoiser, build_denoiser
from milepost.core.networks.noise_draws import SigmaDistribution, draw_sigmas
from milepost.core.networks.own import AnyNetConfig, OwnNetConfig, described, network_class
from milepost.core.networks.sampling import SIGMA_RANGE, SigmaRange
from milepost.core.networks.span import with_own_span
from milepost.core.rng import private_rng
from milepost.core.training.config import Float, MethodConfig, NonNegativeFloat
from milepost.core.training.evaluation import eval_mode
from milepost.core.training.method import Method
from milepost.core.training.targets import class_record, failure


class GenerativeConfig(MethodConfig):
    """By default, training draws its noise levels as ln σ ~ N(`log_sigma_mean`, `log_sigma_std`²)."""

    net: AnyNetConfig = NetConfig()
    sigma_distribution: SigmaDistribution = "lognormal"
    log_sigma_mean: Float = -1.2
    log_sigma_std: NonNegativeFloat = 1.2

    def check_guidance(self, scale: float) -> None:
        """Guidance compares the estimates with and without a label, so the network must be able to give both."""
        if scale == 1:
            return
        if not self.net.num_classes:
            raise UsageError(
                f"guidance_scale={scale} needs classes, but the network is unconditional. Leave it at 1",
                keys=["guidance_scale", "net.num_classes"],
            )
        if self.net.diffusers is not None and self.net.diffusers.null_class is None:
            raise UsageError(
                f"guidance_scale={scale} needs a teacher that can do without a label. "
                "If one of its class embeddings was trained for that, name it in model.teacher_null_class",
                keys=["guidance_scale"],
            )


class _NoNet(nn.Module):
    """Under `model.net.type=method`, this is `net` until the method assigns its own."""


class GenerativeMethod(Method):
    """A method that draws images. A subclass defines `training_step` and `run_sampler`, and may extend `Config`.

    A batch is a dict of `real` (images in −1…1), `condition` (integer labels, −1 for none) and `neg_condition` (all
    −1). `net` is the denoiser that `model.net` describes, so that `net(x, sigma, labels)` estimates the clean images,
    unless the subclass overrides `build_net` or assigns another module.
    """

    Config: ClassVar[type[GenerativeConfig]] = GenerativeConfig
    _base_config: ClassVar[type[GenerativeConfig]] = GenerativeConfig  # What a subclass's `Config` must extend.
    config: Any
    net: Denoiser
    casts_inputs = True

    def __init__(self, config: Any = None) -> None:
        self._check_config_class()
        super().__init__(config)
        self.net = self.build_net()

    def build_net(self) -> Any:
        """The module that is trained, averaged and sampled from."""
        if self.config.net.type == "method":
            return _NoNet()
        return build_denoiser(self.config.net)

    def _lacks_net(self) -> bool:
        return any(isinstance(module, _NoNet) for module in self.modules())

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """Channels, height and width. Like the classes it comes from the config, so `net` may be any module."""
        net = self.config.net
        return net.img_channels, net.img_resolution, net.img_resolution

    @property
    def num_classes(self) -> int:
        """The number of classes, which is 0 for data without labels."""
        return int(self.config.net.num_classes)

    @property
    def sigma_range(self) -> SigmaRange:
        """The least and the most noise that `net` is asked to remove."""
        return getattr(self.net, "sigma_range", SIGMA_RANGE)

    def sample(self, net: nn.Module, noise: Tensor, labels: Tensor | None, steps: int | None = None) -> Tensor:
        """Images in −1…1 from unit-normal noise, by this method's sampler with `net` (its own, or an EMA)."""
        with torch.no_grad():
            images = self.run_sampler(net, noise.float(), labels, steps)
        if not isinstance(images, Tensor) or images.shape != noise.shape:
            raise UsageError(
                f"{type(self).__name__}.run_sampler must return a tensor shaped like the noise, {tuple(noise.shape)}, "
                f"but it returned {described(images)}"
            )
        return images.float().clamp(-1, 1)

    def run_sampler(self, net: nn.Module, noise: Tensor, labels: Tensor | None, steps: int | None) -> Tensor:
        """Turn unit-normal `noise` into images of the same shape.

        It must call the `net` that it is given, which may be an EMA. `labels` are integers, all 0 if there are no
        classes. `steps` is None unless the user chose a number.
        """
        raise NotImplementedError(f"{type(self).__name__} must define run_sampler")

    def draw_sigma(self, x: Tensor) -> Tensor:
        """A training noise level for each image of `x`."""
        config = self.config
        return draw_sigmas(x, config.sigma_distribution, self.sigma_range, config.log_sigma_mean, config.log_sigma_std)

    def denoising_loss(self, denoised: Tensor, clean: Tensor, sigma: Tensor) -> Tensor:
        """EDM's loss between `denoised` and `clean` images at the noise levels `sigma`.

        It is the mean of (D − x)² / c_out², which weighs every noise level alike at the start of training.
        """
        weight = sigma**-2 + self.config.net.sigma_data**-2
        if isinstance(self.net, Denoiser):  # It may have another preconditioning.
            weight = self.net.loss_weight(sigma)
        return (weight * (denoised - clean).square()).mean()

    def _fitted_to_net(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        return with_own_span(self.net, weights)

    @classmethod
    def _class_records(cls, config: Any) -> dict[str, dict[str, Any]]:
        records = {"method": {**class_record(cls), "generative": True}}
        if isinstance(config.net, OwnNetConfig):
            records["net"] = class_record(network_class(config.net.target))
        return records

    @classmethod
    def _check_config_class(cls) -> None:
        base = cls._base_config
        if not (isinstance(cls.Config, type) and issubclass(cls.Config, base)):
            raise UsageError(f"{cls.__name__}.Config must be a subclass of milepost.{base.__name__}")

    @classmethod
    def _check_class(cls) -> None:
        """The part of the contract that needs no model."""
        cls._check_config_class()
        for name in ("training_step", "run_sampler"):
            undefined = getattr(GenerativeMethod, name)
            parameters = list(inspect.signature(undefined).parameters)
            wanted = f"{name}({', '.join(parameters)})"
            if getattr(cls, name) is undefined:
                raise UsageError(f"{cls.__name__} must define {wanted}")
            if isinstance(inspect.getattr_static(cls, name), staticmethod | classmethod):
                parameters = parameters[1:]
            try:
                inspect.signature(getattr(cls, name)).bind(*parameters)
            except TypeError as error:
                raise UsageError(f"{cls.__name__}.{name} must have the form {wanted}: {error}") from None

    @classmethod
    def _runs_own_code(cls, config: Any) -> bool:
        return cls.__module__.rpartition(".")[0] != __package__ or isinstance(config.net, OwnNetConfig)

    def _check_contract(self) -> None:
        """Draw two images. A sampler that first failed at a validation would leave the run without scores."""
        self._check_class()
        name = type(self).__name__
        if self._lacks_net():
            raise UsageError(
                f"model.net.type=method is for a method that builds a net of its own, which {name} does not",
                keys=["model.net.type"],
            )
        net = getattr(self, "net", None)
        if not isinstance(net, nn.Module) or next(net.parameters(), None) is None:
            raise UsageError(f"{name}.net must be a torch.nn.Module with parameters")
        if isinstance(net, Denoiser) and not self._runs_own_code(self.config):
            return
        labels = torch.tensor([0, max(self.num_classes - 1, 0)], device=self.device)
        try:
            with private_rng(), eval_mode(self):
                self.sample(net, torch.randn(2, *self.image_shape, device=self.device), labels)
        except MilepostError:
            raise
        except Exception as error:
            hint = ""
            if not isinstance(net, Denoiser) and self.run_sampler.__module__.startswith("milepost."):
                hint = (
                    ". This sampler needs a denoiser. To have a network wrapped in one, name it in model.net._target_"
                )
            raise UsageError(
                f"{name} cannot sample 2 images of shape {self.image_shape}: {failure(error)}{hint}"
            ) from error


def load_weights(net: nn.Module, weights: Mapping[str, Tensor], what: str) -> None:
    """Load all of `weights` or, if any name or shape differs from the network's, none of them."""
    own = net.state_dict()
    faults = [f"{name} is missing" for name in own if name not in weights]
    for name, value in weights.items():
        if name not in own:
            faults.append(f"{name} is not in the network")
        elif value.shape != own[name].shape:
            faults.append(f"{name} has shape {tuple(value.shape)}, not {tuple(own[name].shape)}")
    if faults:
        more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise StateError(
            f"{what} do not fit model.net: {'; '.join(faults[:3])}{more}. "
            "Give model.net the settings that they were trained with."
        )
    net.load_state_dict(weights)
