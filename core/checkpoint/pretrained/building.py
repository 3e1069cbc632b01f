"""Builds a described model without weights. Names in the description only ever select from the libraries' classes."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from milepost.core.checkpoint.pretrained.description import Configs, Description
from milepost.core.errors import StateError

IN_PEFT_MODEL = "base_model.model."
_WRAPPED = {"base_layer", "original_module", "token_adapter"}  # Where PEFT's layers hold the ones that they replace.

# With these, a config would make Transformers import, fetch or copy code.
_ABOUT_CODE = ("auto_map", "_auto_class", "custom_pipelines", "trust_remote_code")
_LAYERS = (nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.LayerNorm, nn.MultiheadAttention)


def library_model(description: Description, configs: Configs, keys: Collection[str]) -> Any:
    """The nearest class of Transformers, on the meta device. `keys` are those of the stored weights."""
    import transformers

    if description.library_class is None:
        raise StateError(f"it is a {description.own_class}, which derives from no model of Transformers")
    model_class = _class_named(description.library_class, transformers.PreTrainedModel)
    config_class = _class_named(description.config_class or "", transformers.PreTrainedConfig)
    with torch.device("meta"):
        model = model_class(config_class.from_dict(_without_code(configs.model)))
    if "pooler" in model._modules and not any("pooler" in key.split(".") for key in keys):
        model.pooler = None  # `add_pooling_layer=False` is no part of the config.
    return model


def _class_named(name: str, parent: type) -> Any:
    import transformers

    found = getattr(transformers, name, None)
    if not (isinstance(found, type) and issubclass(found, parent)):
        raise StateError(f"transformers {transformers.__version__} has no {parent.__name__} called {name!r:.80}")
    return found


def _without_code(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return {
        key: _without_code(value)
        for key, value in settings.items()
        if key not in _ABOUT_CODE and "attn_implementation" not in key and "experts_implementation" not in key
    }


def stand_in(description: Description, configs: Configs, keys: Collection[str]) -> nn.Module:
    """As much of the base model as PEFT needs: the library's class, if any, and the user's layers that it changes."""
    from transformers.pytorch_utils import Conv1D

    kinds = {kind.__name__: kind for kind in (*_LAYERS, Conv1D)}
    base = nn.Module()
    if description.library_class is not None:
        base = library_model(description, configs, keys)
    with torch.device("meta"):
        for name, (kind, arguments) in description.layers.items():
            if _WRAPPED.isdisjoint(name.split(".")):  # PEFT makes the others itself.
                path, _, last = name.rpartition(".")
                parent = _module_at(base, path)
                if last not in parent._modules:
                    parent.add_module(last, kinds[kind](*arguments))
        for name, key in base_keys(configs, keys).items():
            if ".original_module." in key:  # One of `modules_to_save`.
                path, _, last = name.rpartition(".")
                parent = _module_at(base, path)
                if not hasattr(parent, last):
                    parent.register_buffer(last, torch.empty(0))
    return base


def base_keys(configs: Configs, keys: Collection[str]) -> dict[str, str]:
    """A PeftModel's keys, by what they were called before the adapters came."""
    is_prompt = any(_adapter_config(one).is_prompt_learning for one in configs.adapters.values())
    prefix = "base_model." if is_prompt else IN_PEFT_MODEL
    return {
        ".".join(part for part in key.removeprefix(prefix).split(".") if part not in _WRAPPED): key
        for key in keys
        if key.startswith(prefix)
    }


def _module_at(module: nn.Module, path: str) -> nn.Module:
    for name in filter(None, path.split(".")):
        if name not in module._modules:
            module.add_module(name, nn.Module())
        module = module.get_submodule(name)
    return module


def with_adapters(base: nn.Module, adapters: Mapping[str, Mapping[str, Any]]) -> Any:
    """A PeftModel. The classes for tasks differ only in their `forward`, and in what they have added to the config."""
    import peft

    first, *others = adapters
    model = peft.PeftModel(base, _adapter_config(adapters[first]), first)
    for name in others:
        model.add_adapter(name, _adapter_config(adapters[name]))
    return model


def _adapter_config(stored: Mapping[str, Any]) -> Any:
    """Without what would import a module, load a tokenizer, or compute first values from the base model's."""
    import peft

    if stored["peft_type"] == "XLORA":
        raise StateError("X-LoRA loads its experts from other folders")
    harmless = {"auto_mapping": None, "megatron_config": None, "prompt_tuning_init": "RANDOM", "tokenizer_kwargs": None}
    if isinstance(stored.get("init_lora_weights"), str):
        harmless["init_lora_weights"] = "gaussian"
    return peft.PeftConfig.from_peft_type(**{key: harmless.get(key, value) for key, value in stored.items()})
