"""Images as the features that FID and KID are measured in: those of torch-fidelity's Inception."""

import hashlib
import importlib
import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from milepost.core.errors import UsageError, concerning, require_extra
from milepost.core.notices import logger
from milepost.core.rng import private_rng
from milepost.core.store.files import local_path

_NAME = "inception"
# Of weights-inception-2015-12-05-6726825d.pth, TensorFlow's weights as torch-fidelity publishes them.
_PAPERS_SHA256 = "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2"
_LAYER = "2048"
_MAX_BYTES = 2**28  # The weights take 96 MB.
_TORCHVISION = ("torchvision", "torchvision.datasets", "torchvision.transforms", "torchvision.transforms.functional")


def is_inception(features: str | None) -> bool:
    """Whether `features` is `inception`, or `inception:FILE`."""
    return features is not None and features.partition(":")[0] == _NAME


def inception_label(features: str) -> str:
    """What a metric's name says about the weights: nothing for the papers', and the hash of any others."""
    path = _named_file(features)
    if path is None or not _is_custom(path):
        return ""
    return _custom_label(hashlib.sha256(_read(path)).hexdigest())


def quantised(images: Tensor) -> Tensor:
    """NCHW images in −1…1 as 8-bit RGB, rounded as the papers do."""
    if images.ndim != 4 or images.shape[1] not in (1, 3):
        shape = "×".join(map(str, images.shape[1:]))
        raise UsageError(f"FID needs grey or RGB images, with the channels first, but these are {shape}")
    return (images.float().nan_to_num(0) * 127.5 + 128).clamp(0, 255).to(torch.uint8).expand(-1, 3, -1, -1)


class Inception:
    """The pooled features. `label` is for the names of metrics, and `identity` tells its features from all others."""

    def __init__(self, features: str) -> None:
        fidelity = torch_fidelity()
        with concerning("trainer.callbacks.*.features"):
            path = _named_file(features) or _downloaded(fidelity.feature_extractor_inceptionv3.URL_INCEPTION_V3)
            content = _read(path)
            digest = hashlib.sha256(content).hexdigest()
            if not _is_custom(path) and digest != _PAPERS_SHA256:
                raise UsageError(
                    f"{path} does not hold the papers' Inception weights: its SHA-256 is {digest}, not "
                    f"{_PAPERS_SHA256}. Get it again. Weights of your own must be a .safetensors file"
                )
            self._model = _build(fidelity, path, content)
        self.label = _custom_label(digest) if _is_custom(path) else ""
        self.identity = f"inception {digest} {_LAYER}"
        self.width = int(_LAYER)

    @contextmanager
    def on(self, device: torch.device | str) -> Iterator[Callable[[Tensor], Tensor]]:
        """A function from images to a row each, on the CPU. An image that is not finite gives NaN."""

        def extract(images: Tensor) -> Tensor:
            with _without_tf32():
                [rows] = self._model(quantised(images).to(device))
            return rows.cpu().masked_fill(~images.isfinite().flatten(1).all(dim=1, keepdim=True).cpu(), torch.nan)

        try:
            self._model.to(device)
            yield extract
        finally:
            self._model.cpu()  # Training needs the GPU's memory more.


def torch_fidelity() -> Any:
    """The library, also where torchvision is missing or was built for another torch.

    It imports torchvision for its own data sets and its other extractors, none of which is used here.
    """
    if sys.modules.get("torch_fidelity") is not None:
        return sys.modules["torch_fidelity"]
    require_extra("torch_fidelity", extra="fid", purpose="FID")
    try:
        importlib.import_module("torchvision")
    except (ImportError, RuntimeError, OSError, AttributeError):  # The last, if it has failed to load before.
        with _empty_torchvision():
            return importlib.import_module("torch_fidelity")
    return importlib.import_module("torch_fidelity")


@contextmanager
def _empty_torchvision() -> Iterator[None]:
    empty: Any = SimpleNamespace(CIFAR10=object, CIFAR100=object, STL10=object)  # torch-fidelity subclasses these.
    empty.transforms = empty
    empty.functional = empty
    sys.modules.update(dict.fromkeys(_TORCHVISION, empty))
    try:
        yield
    finally:
        for name in _TORCHVISION:  # Or other libraries would take it for the real one.
            del sys.modules[name]


@contextmanager
def _without_tf32() -> Iterator[None]:
    """cuDNN's convolutions keep only ten bits of each input unless they are told otherwise."""
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    precision = convolutions.fp32_precision
    convolutions.fp32_precision = "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = precision


def _named_file(features: str) -> Path | None:
    if features == _NAME:
        return None
    return local_path(features.partition(":")[2], "the Inception weights")


def _is_custom(path: Path) -> bool:
    return path.suffix.lower() == ".safetensors"


def _custom_label(digest: str) -> str:
    return f"_custom_{digest[:8]}"


def _downloaded(url: str) -> Path:
    """It lies where torch-fidelity itself would put it, so one copy serves both."""
    path = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    if not path.exists():
        logger.info(f"downloading the Inception weights to {path}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(path), hash_prefix=_PAPERS_SHA256, progress=False)
        except (OSError, RuntimeError, HTTPException) as error:
            raise UsageError(
                f"cannot download {url}: {error}\nPut a copy at {path}, or name one: inception:FILE"
            ) from error
    return path


def _read(path: Path) -> bytes:
    try:
        if not path.is_file() or path.stat().st_size > _MAX_BYTES:
            raise UsageError(f"{path} is no file of Inception weights. Give inception, or inception:FILE")
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read the Inception weights {path}: {error.strerror}") from error


def _build(fidelity: Any, path: Path, content: bytes) -> Any:
    """torch-fidelity unpickles freely, so it gets the very bytes that were hashed, or a pickle that is made here."""
    try:
        if _is_custom(path):
            pickled = io.BytesIO()
            torch.save(safetensors.torch.load(content), pickled)
            pickled.seek(0)
        else:
            pickled = io.BytesIO(content)
        with private_rng():  # The layers draw weights before they get the file's.
            return fidelity.FeatureExtractorInceptionV3(_NAME, [_LAYER], feature_extractor_weights_path=pickled)
    except (safetensors.SafetensorError, RuntimeError) as error:
        cause = " ".join(str(error).split())
        raise UsageError(f"{path} does not fit torch-fidelity's Inception: {cause:.200}") from error
