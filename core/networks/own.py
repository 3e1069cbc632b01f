"""A user's network, which `model.net._target_` names: its config, and how a denoiser calls it."""

import inspect
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Annotated, Any, ClassVar

import torch
from pydantic import (
    ConfigDict,
    PlainValidator,
    SerializationInfo,
    SerializeAsAny,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)
from torch import Tensor, nn
from torch.nn import functional as F

from milepost.core.errors import UsageError
from milepost.core.networks.config import ImageConfig, NetConfig
from milepost.core.training.dry_passes import lazy_layers, make_lazy_layers
from milepost.core.training.targets import TARGET, checked_arguments, failure, is_plain, resolve_class, spelling

TARGET_KEY = f"model.net.{TARGET}"
_FROM_THE_DATA = ("img_resolution", "img_channels", "num_classes")
_PATCH = 4


def network_class(target: Any, key: str = TARGET_KEY) -> type[nn.Module]:
    cls = resolve_class(target, key)
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise UsageError(f"{key}={target!r:.200} is not a subclass of torch.nn.Module", keys=[key])
    if cls.__module__.startswith("diffusers."):
        raise UsageError(
            f"{key}={target!r:.200} takes other arguments than a network gets here. "
            "For a UNet2DModel, which `export --as diffusers` can write, set model.net.type=diffusers instead",
            keys=[key],
        )
    return cls


def _is_data(value: Any) -> bool:
    """Whether a run stores it as it is, so that a command can give it to the constructor again."""
    if isinstance(value, Mapping):
        return all(isinstance(key, str) and _is_data(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_data, value))
    return is_plain(value)


def _defaults(cls: type) -> dict[str, Any]:
    parameters = inspect.signature(cls).parameters
    return {name: one.default for name, one in parameters.items() if _is_data(one.default)}


def _is_same(value: Any, default: Any) -> bool:
    """A tuple comes back from a file as a list."""
    if isinstance(value, list | tuple) and isinstance(default, list | tuple):
        return len(value) == len(default) and all(map(_is_same, value, default))
    return type(value) is type(default) and bool(value == default)


class OwnNetConfig(ImageConfig):
    """`_target_` and its constructor's arguments are the extra keys. Validating this imports the class."""

    model_config = ConfigDict(extra="allow")
    type: ClassVar[str] = "own"
    diffusers: ClassVar[None] = None

    @property
    def target(self) -> Any:
        return (self.model_extra or {})[TARGET]

    def arguments(self) -> dict[str, Any]:
        """For the constructor, converted by its annotations."""
        return _arguments(network_class(self.target), dict(self))

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """They are written down, so that a stored run keeps its values when the code's defaults change."""
        network = network_class(values[TARGET])
        target = values[TARGET]
        # A class that was defined in a function has no name to be found by, and stays a class.
        if isinstance(target, str) or getattr(sys.modules.get(network.__module__), network.__name__, None) is network:
            target = spelling(target)
        parameters = inspect.signature(network).parameters
        standard = NetConfig().model_dump()
        filled = {key: standard[key] for key in parameters if key in standard}
        filled |= {key: value for key, value in _defaults(network).items() if key not in _FROM_THE_DATA}
        filled |= {**values, TARGET: target}
        for key, value in filled.items():
            if key != TARGET and not _is_data(value):
                raise UsageError(
                    f"{key} is a {type(value).__name__}, which a checkpoint could not give back. "
                    "Give the network numbers, text, lists and dicts",
                    keys=[key],
                )
        _arguments(network, {**ImageConfig().model_dump(), **filled})
        return filled

    @model_serializer(mode="wrap")
    def _without_defaults(self, handler: SerializerFunctionWrapHandler, info: SerializationInfo) -> dict[str, Any]:
        """A resume asks which keys are at their defaults: one that the constructor has gained since is no change."""
        values: dict[str, Any] = handler(self)
        if not info.exclude_defaults:
            return values
        defaults = _defaults(network_class(self.target))
        return {key: value for key, value in values.items() if not _is_same(value, defaults.get(key, self))}


def _arguments(cls: type, values: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(cls).parameters
    defaults = _defaults(cls)
    given = {}
    for key, value in values.items():
        is_only_ours = key == TARGET or (key in ImageConfig.model_fields and key not in parameters)
        # A default need not fit its own annotation, as in `heads: int = None`.
        is_default = key in defaults and _is_same(value, defaults[key])
        if not is_only_ours and not is_default:
            given[key] = value
    return checked_arguments(cls, given, "model.net.")


def _net_config(value: Any) -> NetConfig | OwnNetConfig:
    if isinstance(value, OwnNetConfig):
        return value
    if isinstance(value, Mapping):
        if value.get(TARGET) is not None:
            return OwnNetConfig.model_validate(value)
        value = {key: item for key, item in value.items() if key != TARGET}
        for key in value:
            if "target" in str(key).lower():
                raise UsageError(f"unknown key {key!r:.200}. Did you mean {TARGET!r}?", keys=[key])
    return NetConfig.model_validate(value)


# A union that pydantic chose from itself would report each mistake once for each member.
AnyNetConfig = SerializeAsAny[Annotated[NetConfig | OwnNetConfig, PlainValidator(_net_config)]]


class OwnBackbone(nn.Module):
    """Holds a `network` with `forward(x, noise_level, labels)`, and gives it all that a denoiser asks of a backbone."""

    def __init__(self, config: OwnNetConfig) -> None:
        super().__init__()
        cls = network_class(config.target)
        self._name = cls.__name__
        self._num_classes = config.num_classes
        arguments = config.arguments()
        try:
            self.network: Any = cls(**arguments)
        except (TypeError, ValueError, AssertionError) as error:
            raise UsageError(
                f"{self._name} cannot be built from model.net: {failure(error)}", keys=["model.net"]
            ) from error
        self._check_network()
        keywords = inspect.signature(self.network.forward).parameters
        self._takes_span = "span" in keywords
        self._has_features = "return_features" in keywords and hasattr(self.network, "feature_channels")
        self.feature_channels: Any = 2 * config.img_channels * _PATCH**2
        if self._has_features:
            self.feature_channels = self.network.feature_channels
        if lazy_layers(self):  # Now, since a teacher's or a checkpoint's weights may be loaded next.
            x = torch.zeros(2, config.img_channels, config.img_resolution, config.img_resolution)
            make_lazy_layers(self, lambda: self(x, torch.zeros(2), None))

    def _check_network(self) -> None:
        if type(self.network).forward is nn.Module.forward:
            raise UsageError(f"{self._name} needs a forward(self, x, noise_level, labels)", keys=[TARGET_KEY])
        signature = inspect.signature(self.network.forward)
        try:
            signature.bind(None, None, None, **dict.fromkeys({"span"} & signature.parameters.keys()))
        except TypeError as error:
            raise UsageError(
                f"{self._name}.forward must take (x, noise_level, labels), but it takes "
                f"({', '.join(signature.parameters)}): {error}",
                keys=[TARGET_KEY],
            ) from None
        if next(self.network.parameters(), None) is None:
            raise UsageError(f"{self._name} has no parameters to train", keys=[TARGET_KEY])

    def add_span_input(self) -> None:
        """The network has that input from the start, or not at all."""
        if not self._takes_span:
            raise UsageError(
                f"this method tells the network how far one call is to go, but {self._name}.forward has no keyword "
                "`span`. Write forward(self, x, noise_level, labels, span), and embed the span like the noise level",
                keys=[TARGET_KEY],
            )

    def forward(
        self, x: Tensor, c_noise: Tensor, labels: Tensor | None, decode: bool = True, span: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The network never sees None for a label or a span that it has weights for, but zeros."""
        if labels is None and self._num_classes:
            labels = x.new_zeros(len(x), self._num_classes)
        keywords: dict[str, Any] = {}
        if self._takes_span:
            keywords["span"] = torch.zeros_like(c_noise) if span is None else span
        if self._has_features:
            keywords["return_features"] = True
        dtype = next((one.dtype for one in self.network.parameters() if one.is_floating_point()), x.dtype)
        if labels is not None:
            labels = labels.to(dtype)
        casting: AbstractContextManager[Any] = nullcontext()
        # The noise level stays in float32 beside half weights, since half precision cannot tell near levels apart.
        if dtype in (torch.bfloat16, torch.float16):
            casting = torch.autocast(x.device.type, dtype, cache_enabled=False)
        with casting:
            result = self.network(x.to(dtype), c_noise, labels, **keywords)
        if self._has_features:
            return self._checked_pair(result, x)
        output = self._checked(result, x)
        return output, _patches(x, output)

    def _checked(self, output: Any, x: Tensor) -> Tensor:
        """A wrong shape might broadcast against x, and train without complaint."""
        if not isinstance(output, Tensor) or output.shape != x.shape:
            raise UsageError(
                f"{self._name}.forward must return a tensor shaped like x, {tuple(x.shape)}, "
                f"but it returned {described(output)}",
                keys=[TARGET_KEY],
            )
        return output

    def _checked_pair(self, result: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        features = None
        if isinstance(result, tuple) and len(result) == 2:
            features = result[1]
        if not isinstance(features, Tensor) or features.ndim != 4 or features.shape[1] != self.feature_channels:
            raise UsageError(
                f"with return_features=True, {self._name}.forward must return its output and a tensor of shape "
                f"(N, {self.feature_channels}, H, W), as its feature_channels says",
                keys=[TARGET_KEY],
            )
        return self._checked(result[0], x), features


def described(value: Any) -> str:
    """What a user's function returned, for a message."""
    if isinstance(value, Tensor):
        return f"one of shape {tuple(value.shape)}"
    if value is None:
        return "None"
    return f"a {type(value).__name__}"


def _patches(x: Tensor, output: Tensor) -> Tensor:
    """Features that any network has: its input beside its output. In patches, since their channels size a critic."""
    both = torch.cat([x, output.to(x.dtype)], dim=1)
    rest = -x.shape[-1] % _PATCH
    return F.pixel_unshuffle(F.pad(both, (0, rest, 0, rest)), _PATCH)
