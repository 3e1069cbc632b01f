"""Describes the Transformers and PEFT models in a state, so that a checkpoint can be exported without the script.

Neither library is imported here: whoever has one of their models has them.
"""

import json
import pickle
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import msgspec
from torch import nn

from milepost.core.checkpoint.encode import KeyPath
from milepost.core.checkpoint.pretrained.settings import plain_settings
from milepost.core.checkpoint.state import objects_in
from milepost.core.checkpoint.wrappers import plain_key, unwrap
from milepost.core.store.plain_data.redaction import redact_text

ENTRY = "pretrained"  # In the checkpoint's reserved part.

# By model: its pickled configs, and their text. Configs change in training, but seldom, and may have 20,000 labels.
_known_configs: WeakKeyDictionary[nn.Module, tuple[bytes, str]] = WeakKeyDictionary()


class Configs(msgspec.Struct, frozen=True):
    model: dict[str, Any] | None
    generation: dict[str, Any] | None
    adapters: dict[str, dict[str, Any]]


class Description(msgspec.Struct, frozen=True):
    """One model, as docs/reference/formats.md has it. Under adapters, the classes are those of the base model."""

    place: KeyPath  # Of the module in the state that holds the model.
    prefix: str  # Of the model's keys in that module's state dict.
    problem: str = ""  # Why there is no more than that.
    own_class: str = ""
    library_class: str | None = None
    config_class: str | None = None
    configs: str = ""  # `Configs`, as JSON.
    is_peft_model: bool = False  # Adapters can also be put into a model without that wrapper.
    active: list[str] = []
    is_merged: bool = False
    is_resized: bool = False  # Whether the vocabulary is no longer the base model's.
    changed: list[str] = []  # The keys of all that may differ from the base model as it was loaded.
    layers: dict[str, tuple[str, list[Any]]] = {}  # If the class is the user's: the layers that have adapters.

    @property
    def name(self) -> str:
        return ".".join([*map(str, self.place), self.prefix]).rstrip(".")

    @property
    def is_library_model(self) -> bool:
        return self.own_class == f"transformers.{self.library_class}"

    def read_configs(self) -> Configs:
        return msgspec.convert(json.loads(self.configs), Configs)  # Not msgspec's JSON, which has no infinity.


def describe_models(objects: Mapping[Any, Any]) -> list[dict[str, Any]]:
    """Plain data for a checkpoint. Whatever a model is like, this must not fail a save."""
    if "transformers.modeling_utils" not in sys.modules:  # PEFT imports it too.
        return []
    found: dict[int, Description] = {}
    for place, target in objects_in(objects):
        if not isinstance(target, nn.Module):
            continue
        for prefix, model in _models_in(target, "", set()):
            if id(model) in found:
                continue
            try:
                found[id(model)] = _describe(model, place, prefix)
            except Exception as error:
                found[id(model)] = Description(place, prefix, problem=redact_text(f"{error!r:.300}"))
    return [msgspec.structs.asdict(one) for one in found.values()]


def _is(value: Any, module: str, class_name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))


def _is_pretrained(module: nn.Module) -> bool:
    return _is(module, "transformers.modeling_utils", "PreTrainedModel")


def _models_in(module: nn.Module, prefix: str, covered: set[int]) -> Iterator[tuple[str, nn.Module]]:
    """Outermost first. The parts of a library's model are `covered` by it; a user's class may need taking apart."""
    module = unwrap(module)
    if _is(module, "peft", "PeftModel"):
        yield prefix, module
        covered.add(id(_base_of(module)))
    elif (_is_pretrained(module) or _adapters_of(module)) and id(module) not in covered:
        yield prefix, module
    is_whole = id(module) in covered or _is_pretrained(module)
    for name, child in module.named_children():
        if is_whole and type(module).__module__.startswith("transformers.") and not _adapters_of(unwrap(child)):
            covered.add(id(unwrap(child)))
        yield from _models_in(child, f"{prefix}{name}.", covered)


def _base_of(model: Any) -> Any:
    if _is(model, "peft", "PeftModel"):
        return unwrap(model.get_base_model())
    return model


def _adapters_of(model: Any) -> dict[str, Any]:
    if _is(model, "peft", "PeftModel"):
        return model.peft_config
    if _is(model, "peft.tuners.tuners_utils", "BaseTuner"):  # The model inside it has them too.
        return {}
    found = vars(model).get("peft_config")  # A module of the user's may keep a single config under that name.
    if isinstance(found, dict) and all(_is(one, "peft", "PeftConfig") for one in found.values()):
        return found
    return {}


def _describe(model: Any, place: KeyPath, prefix: str) -> Description:
    base = _base_of(model)
    # FSDP gives a module a class of its own making.
    own = next((kind for kind in type(base).__mro__ if not kind.__module__.startswith("torch.distributed")), nn.Module)
    package = "transformers" if own.__module__.startswith("transformers.") else own.__module__
    library_class = None
    config_class = None
    if _is_pretrained(base):
        library_class = _library_class(base)
        config_class = _library_class(base.config)
    description = Description(
        place,
        prefix,
        own_class=f"{package}.{own.__name__}",
        library_class=library_class,
        config_class=config_class,
        configs=_configs_text(model),
    )
    if not _adapters_of(model):
        return description
    tuned = {name: one for name, one in base.named_modules() if _is(one, "peft.tuners.tuners_utils", "BaseTunerLayer")}
    layers = {}
    if not description.is_library_model:
        layers = {plain_key(base, name): _outline(layer) for name, layer in tuned.items()}
    is_peft_model = _is(model, "peft", "PeftModel")
    is_resized = _is_pretrained(base) and _is_resized(base)
    knows_active = model if is_peft_model else next(iter(tuned.values()))
    return msgspec.structs.replace(
        description,
        is_peft_model=is_peft_model,
        active=list(knows_active.active_adapters),
        is_merged=any(layer.merged for layer in tuned.values()),
        is_resized=is_resized,
        changed=_changed_keys(model, base, is_resized=is_resized),
        layers=layers,
    )


def _library_class(value: Any) -> str | None:
    return next(
        (kind.__name__ for kind in type(value).__mro__ if kind.__module__.startswith("transformers.models.")), None
    )


def _configs_text(model: nn.Module) -> str:
    base = _base_of(model)
    config = None
    generation = None
    if _is_pretrained(base):
        config = base.config
        generation = vars(base).get("generation_config")
    adapters = _adapters_of(model)
    pickled = b""
    with suppress(Exception):  # A config may hold anything.
        pickled = pickle.dumps((config, generation, adapters))
    if pickled and model in _known_configs and _known_configs[model][0] == pickled:
        return _known_configs[model][1]
    configs: dict[str, Any] = {"model": None, "generation": None}
    if config is not None:
        configs["model"] = plain_settings(config.to_dict())
    if generation is not None:
        configs["generation"] = plain_settings(json.loads(generation.to_json_string()))
    configs["adapters"] = {name: plain_settings(one.to_dict()) for name, one in adapters.items()}
    _known_configs[model] = (pickled, json.dumps(configs))
    return _known_configs[model][1]


def _outline(tuned: Any) -> tuple[str, list[Any]]:
    """A layer's class and arguments, to which PEFT gives the same adapter as to this layer."""
    layer = tuned.get_base_layer()
    for kind in (nn.Conv1d, nn.Conv2d, nn.Conv3d):
        if isinstance(layer, kind):
            return kind.__name__, [layer.in_channels, layer.out_channels, layer.kernel_size, 1, 0, 1, layer.groups]
    if isinstance(layer, nn.Embedding):
        return "Embedding", [layer.num_embeddings, layer.embedding_dim]
    if isinstance(layer, nn.MultiheadAttention):
        return "MultiheadAttention", [layer.embed_dim, layer.num_heads]
    if isinstance(layer, nn.LayerNorm):
        return "LayerNorm", [layer.normalized_shape]
    if _is(layer, "transformers.pytorch_utils", "Conv1D"):
        return "Conv1D", [layer.nf, layer.nx]
    return "Linear", [getattr(tuned, "in_features", None), getattr(tuned, "out_features", None)]


def _changed_keys(model: nn.Module, base: Any, *, is_resized: bool) -> list[str]:
    """What is trained, the statistics of batch norms, and embeddings that were resized."""
    changed = {id(parameter) for parameter in model.parameters() if parameter.requires_grad}
    for layer in base.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            changed.update(map(id, layer.buffers()))
    if is_resized:
        for layer in (base.get_input_embeddings(), base.get_output_embeddings()):
            if layer is not None:
                changed.update(map(id, layer.parameters()))
    tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers())
    return [plain_key(model, key) for key, tensor in tensors if id(tensor) in changed]


def _is_resized(model: Any) -> bool:
    now = getattr(model.config.get_text_config(), "vocab_size", None)
    loaded = _vocabulary_at(model.config.__class__, str(model.config.name_or_path))
    if loaded is not None:
        return now != loaded
    if "vocab_size" not in vars(model):  # `resize_token_embeddings` leaves it there, but so do some constructors.
        return False
    # Their inner model then still has the size that it was constructed with.
    return model.base_model is model or vars(model.base_model).get("vocab_size") != now


@cache
def _vocabulary_at(config_class: Any, name: str) -> int | None:
    """That of the model in a folder or in the hub's cache. PEFT would ask the hub, and take silence for no change."""
    if name:
        with suppress(Exception):
            settings, _ = config_class.get_config_dict(name, local_files_only=True)
            if settings:
                return config_class.from_dict(settings).get_text_config().vocab_size
    return None
