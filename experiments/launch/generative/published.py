"""Reading a diffusers `UNet2DModel` from a folder or the Hugging Face Hub: its JSON files and weights, and no code."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from milepost.core.checkpoint.weights import Keep, file_digest, kept, read_pth, read_weights
from milepost.core.errors import NotFoundError, UsageError, require_extra
from milepost.core.networks.config import NetConfig
from milepost.core.networks.diffusers_config import DiffusersConfig, NoiseSchedule
from milepost.core.store.folder import RunFolder
from milepost.core.training.config_checks import validated

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.h5)(?<!\.hdf5)(?<!\.pth)(?<!\.pt)(?<!\.safetensors)", re.A | re.I)
_CONFIGS = ("config.json", "unet/config.json")
_SCHEDULERS = ("scheduler_config.json", "scheduler/scheduler_config.json")
_WEIGHTS = tuple(f"diffusion_pytorch_model.{end}" for end in ("safetensors", "fp16.safetensors", "bin"))
# Keys of some schedulers that change what the network is given, with the value at which they do not.
_NEUTRAL = {"timestep_type": "discrete", "snr_shift_scale": 1, "use_flow_sigmas": False, "predict_epsilon": True}
_OLD_ATTENTION = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


@dataclass(frozen=True)
class Published:
    """A model in `folder` or, without one, on the hub under `name`."""

    name: str
    folder: Path | None

    def network(self, null_class: int | None) -> dict[str, Any]:
        """The `model.net` that describes it."""
        unet = self._json(*_CONFIGS)
        scheduler = self._json(*_SCHEDULERS)
        try:
            if self._find("model_index.json") and {"vae", "vqvae"} & self._json("model_index.json").keys():
                raise UsageError("it draws the latents of an autoencoder, not images")
            values = {"unet": _architecture(unet), "scheduler": _schedule(scheduler), "null_class": null_class}
            config = validated(DiffusersConfig, values)
        except UsageError as error:
            raise UsageError(f"{self.name} cannot be a teacher: {error}") from None
        return NetConfig(
            type="diffusers",
            img_resolution=config.unet.sample_size,
            img_channels=config.unet.in_channels,
            num_classes=config.num_classes,
            diffusers=config,
        ).model_dump()

    def weights(self, keep: Keep | None = None) -> tuple[dict[str, Tensor], str]:
        """The weights under the names that our denoiser gives them, and the digest of their file."""
        config_name, _ = self._require(*_CONFIGS)
        place = config_name.removesuffix("config.json")  # The weights lie beside it.
        _, path = self._require(*(place + name for name in _WEIGHTS))
        if path.suffix == ".bin":
            weights = kept(read_pth(path, mapped=keep is not None), keep)
        else:
            weights = read_weights(path, keep=keep)
        if not all(isinstance(value, Tensor) for value in weights.values()):
            raise UsageError(f"{path} holds more than a network's weights")
        renamed = {
            "backbone.unet." + ".".join(_OLD_ATTENTION.get(part, part) for part in str(key).split(".")): value
            for key, value in weights.items()
        }
        return renamed, file_digest(path)

    def _json(self, *names: str) -> dict[str, Any]:
        _, path = self._require(*names)
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{path} is not JSON: {error}") from None
        if not isinstance(content, dict):
            raise UsageError(f"{path} holds a {type(content).__name__}, not a config")
        return content

    def _require(self, *names: str) -> tuple[str, Path]:
        found = self._find(*names)
        if found:
            return found
        if self.folder is not None:
            raise NotFoundError(f"the teacher's folder {self.name} has no {' or '.join(names)}")
        raise NotFoundError(
            f"the teacher {self.name!r} is no run or path here, and the Hugging Face Hub gave no {' or '.join(names)} "
            "for it. Check the name, the connection and your access, or name a folder that holds the model."
        )

    def _find(self, *names: str) -> tuple[str, Path] | None:
        for name in names:
            path = self._download(name) if self.folder is None else self.folder / name
            if path is not None and path.is_file():
                return name, path
        return None

    def _download(self, name: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name, name))
        except (errors.EntryNotFoundError, errors.HfHubHTTPError, errors.HFValidationError):
            return None


def find_published(root: Path, text: str) -> Published | None:
    """The diffusers model that `text` names, or None if it names a run or a checkpoint, or is a slip for one."""
    path = Path(text).expanduser()
    if RunFolder(root / text).exists() or RunFolder(path).exists():
        return None
    if any((path / name).is_file() for name in (*_CONFIGS, "model_index.json")):
        found = Published(text, path)
    elif _HUB_NAME.fullmatch(text) and not path.parent.exists() and not (root / path.parent).exists():
        found = Published(text, None)
    else:
        return None
    require_extra("diffusers", extra="diffusers", purpose=f"the teacher {text}")
    return found


def _architecture(config: Mapping[str, Any]) -> dict[str, Any]:
    kind = config.get("_class_name")
    if kind != "UNet2DModel":
        raise UsageError(f"its network is a {kind!r:.80}, and only a UNet2DModel is understood")
    unused = ("dropout", "num_train_timesteps")  # The first is `model.net.dropout`; the second sizes a refused table.
    values = {key: value for key, value in config.items() if not key.startswith("_") and key not in unused}
    size = values.get("sample_size")
    if isinstance(size, list) and len(size) == 2 and size[0] == size[1]:
        values["sample_size"] = size[0]
    return values


def _schedule(config: Mapping[str, Any]) -> dict[str, Any]:
    if config.get("beta_schedule") is None and config.get("trained_betas") is None:
        raise UsageError(f"its scheduler, a {config.get('_class_name')!r:.80}, has no schedule of betas")
    for key, neutral in _NEUTRAL.items():
        if config.get(key, neutral) != neutral:
            raise UsageError(f"its scheduler has {key}={config[key]!r:.80}, and only {neutral!r} is understood")
    values = {key: value for key, value in config.items() if key in NoiseSchedule.model_fields}
    if values.get("trained_betas") is not None:
        values.pop("beta_schedule", None)  # Diffusers ignores it then, whatever it says.
    return values
