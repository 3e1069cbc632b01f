"""Exports a checkpoint's model as a folder that a library's `from_pretrained` loads."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import msgspec
import safetensors.torch
import torch

from milepost.core.checkpoint.decode import StoredState
from milepost.core.checkpoint.pretrained.building import (
    IN_PEFT_MODEL,
    base_keys,
    library_model,
    stand_in,
    with_adapters,
)
from milepost.core.checkpoint.pretrained.description import ENTRY, Description
from milepost.core.checkpoint.pretrained.processor import write_processor
from milepost.core.checkpoint.state import RESERVED
from milepost.core.checkpoint.weights import WITH_AVERAGE, is_ours
from milepost.core.errors import (
    DamageError,
    MilepostError,
    NotFoundError,
    StateError,
    UsageError,
    listed,
    require_extra,
    suggest,
)
from milepost.core.notices import logger
from milepost.core.store.files import filling_folder
from milepost.core.store.names import artifact_file_name


class StoredModel:
    """A model in an open checkpoint. If it has adapters, its keys are those of a PeftModel."""

    def __init__(self, state: StoredState, description: Description) -> None:
        self.description = description
        self.configs = description.read_configs()
        self._state = state
        self._place: Sequence[Any] = description.place
        has_average = WITH_AVERAGE in state.keys() and state.keys([WITH_AVERAGE])  # noqa: SIM118  # It is no dict.
        if has_average and list(description.place) == ["model"]:
            self._place = [WITH_AVERAGE]
        wrapper = IN_PEFT_MODEL if self.configs.adapters and not description.is_peft_model else ""
        own = [key for key in state.keys(description.place) if key.startswith(description.prefix)]
        self.keys = {wrapper + key.removeprefix(description.prefix): key for key in own}
        self.changed = [wrapper + key for key in description.changed]

    def read(self, key: str) -> torch.Tensor:
        """A tensor of its own, also if it was tied to another."""
        return self._state.load((*self._place, self.keys[key]))


def export_folder(src: Path, folder: Path, library: str, module: str | None = None) -> None:
    """Make `folder` for one of `WRITERS`. `module` chooses among several models."""
    require_extra(library, extra=library, purpose=f"`--as {library}`")
    with ExitStack() as closing:
        if not is_ours(src) and not src.is_dir():
            raise UsageError(f"{src} has only weights. `--as {library}` needs a checkpoint of a run")
        state = StoredState(src, closing)
        description = _choose(_descriptions(state, src), module, library, src)
        with filling_folder(folder) as temporary, _offline(), torch.no_grad():
            try:
                if description.problem:
                    raise StateError(f"it could not be described when it was saved: {description.problem}")
                # A tokenizer takes megabytes, and an adapter can use that of its base model.
                if library != "peft" or description.is_resized:
                    write_processor(src, temporary)  # First, so that none of its files replaces one of the model's.
                WRITERS[library](StoredModel(state, description), temporary)
            except Exception as error:  # The libraries refuse a config in many ways.
                if isinstance(error, MilepostError | OSError) and not isinstance(error, StateError):
                    raise
                cause = str(error) if isinstance(error, StateError) else f"{error!r:.500}"
                raise StateError(f"cannot export {description.name!r} of {src} as {library}: {cause}") from error


def _descriptions(state: StoredState, src: Path) -> list[Description]:
    if RESERVED not in state.keys() or ENTRY not in state.keys([RESERVED]):  # noqa: SIM118  # It is no dict.
        raise UsageError(
            f"{src} describes no model of Transformers or PEFT. A run's checkpoint does if its `state` has one. "
            "Other weights can be exported to a .safetensors file"
        )
    try:
        return msgspec.convert(state.load((RESERVED, ENTRY)), list[Description])
    except msgspec.ValidationError as error:
        raise DamageError(f"{src} is damaged: the description of its models is not valid: {error}") from error


def _choose(models: list[Description], module: str | None, library: str, src: Path) -> Description:
    """`module` is a model's name, or some of its dotted parts. Of models that hold each other, the outer one counts."""
    if module is not None:
        names = [one.name for one in models]
        named = [one for one in models if one.name == module]
        models = named or [one for one in models if f".{module}." in f".{one.name}."]
        if not models:
            raise NotFoundError(f"{src} has no model {module!r} of Transformers or PEFT.{suggest(module, names)}")
    if library == "peft":
        models = [one for one in models if one.active or one.problem]
        if not models:
            raise UsageError(f"{module or 'the model'} in {src} has no adapter. Export it with `--as transformers`")
    outer = [one for one in models if not any(one.name.startswith(f"{other.name}.") for other in models)]
    if len(outer) != 1:
        raise UsageError(
            f"{src} holds several models; give --module one of {listed([repr(one.name) for one in outer])}"
        )
    return outer[0]


@contextmanager
def _offline() -> Iterator[None]:
    """Some configs and models look a backbone or a kernel up on the hub as they are constructed."""
    from huggingface_hub import constants

    before = constants.HF_HUB_OFFLINE
    constants.HF_HUB_OFFLINE = True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


def _write_transformers(stored: StoredModel, folder: Path) -> None:
    """The whole model, with its active adapters merged into it."""
    import transformers

    description = stored.description
    model = library_model(description, stored.configs, stored.keys)
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    if stored.configs.adapters:
        model = _merged(model, stored)
    else:
        _load_whole(model, stored)
    weights = model.state_dict()
    # Training may have untied them, and so does an adapter that is merged into one of the two.
    if all(torch.equal(weights[copy], weights[source]) for copy, source in ties.items()):
        weights.update({copy: weights[source] for copy, source in ties.items()})
    else:
        for part in model.modules():
            if isinstance(part, transformers.PreTrainedModel):
                part.config.tie_word_embeddings = False
    # `save_pretrained` refuses settings that `generate` and `from_pretrained` accept, such as an unused temperature.
    model.generation_config = transformers.GenerationConfig()
    model.save_pretrained(folder, state_dict=weights)
    if stored.configs.generation is not None:
        (folder / "generation_config.json").write_text(json.dumps(stored.configs.generation, indent=2))
    if not description.is_library_model:
        logger.warning(f"the export is a {description.library_class}, without the code of {description.own_class}")


def _merged(base: Any, stored: StoredModel) -> Any:
    require_extra("peft", extra="peft", purpose="merging an adapter")
    _load_base(base, stored)
    model = with_adapters(base, stored.configs.adapters)
    if model.active_peft_config.is_prompt_learning or model.active_peft_config.is_adaption_prompt:
        raise StateError("a learned prompt cannot be merged into the weights. Export it with `--as peft`")
    model.base_model.set_adapter(stored.description.active)
    _load_whole(model, stored)
    # Each weight has been read by itself, so PEFT would warn that it unties them. The caller decides that.
    is_tied = getattr(base.config, "tie_word_embeddings", False)
    if is_tied:
        base.config.tie_word_embeddings = False
    if stored.description.is_merged:
        merged = model.unload()
    else:
        merged = model.merge_and_unload()
    if is_tied:
        merged.config.tie_word_embeddings = True
    return merged


def _load_base(base: torch.nn.Module, stored: StoredModel) -> None:
    """Some adapters make tensors that no state dict holds: on the device of the base model's, or from their values."""
    wanted = base.state_dict()
    weights = {name: stored.read(key) for name, key in base_keys(stored.configs, stored.keys).items() if name in wanted}
    fitting = {key: tensor for key, tensor in weights.items() if tensor.shape == wanted[key].shape}
    base.load_state_dict(fitting, assign=True, strict=False)


def _load_whole(model: torch.nn.Module, stored: StoredModel) -> None:
    shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
    problems = [f"it has no {key}" for key in stored.keys if key not in shapes]
    problems += [f"{key} is not stored" for key in shapes if key not in stored.keys]
    weights = {}
    if not problems:
        weights = {key: stored.read(key) for key in shapes}
    for key, tensor in weights.items():
        if tensor.shape != shapes[key]:
            problems.append(f"its {key} is {list(shapes[key])}, not {list(tensor.shape)}")
    if problems:
        description = stored.description
        raise StateError(
            f"the weights of this {description.own_class} do not fit the {description.library_class} that its config "
            f"describes: {listed(problems, 4)}. Export them to a .safetensors file"
        )
    model.load_state_dict(weights, assign=True)


def _write_peft(stored: StoredModel, folder: Path) -> None:
    """The active adapter, and if there are several, each in a folder of its own. The frozen weights are not read."""
    description = stored.description
    adapters = stored.configs.adapters
    try:
        model, added = _adapt(stand_in(description, stored.configs, stored.keys), stored)
    except NotImplementedError:  # On the meta device. A few methods, such as SHiRA, need values to be constructed.
        base = stand_in(description, stored.configs, stored.keys)
        _load_base(base, stored)
        model, added = _adapt(base, stored)
    missing = sorted(added - stored.keys.keys())
    if missing:
        raise StateError(f"the checkpoint lacks weights that the adapter's config asks for: {listed(missing, 4)}")
    # A config may ask for the base model's biases.
    weights = {key: stored.read(key) for key in stored.keys if key in added or key.endswith("bias")}
    if model.active_peft_config.is_prompt_learning:  # What is written is the encoder's output.
        model.load_state_dict({key: weights[key] for key in added}, assign=True, strict=False)
    # PEFT loads any key of the model from an adapter's file. A module to save takes the place of its original.
    changed = [key for key in stored.changed if key in stored.keys and key not in added]
    beside = {key: stored.read(key) for key in changed if ".original_module." not in key}

    model.eval()
    _write_adapter(model, description.active[0], stored, weights, beside, folder)
    if len(adapters) > 1:
        for name in adapters:
            _write_adapter(model, name, stored, weights, beside, folder / artifact_file_name(name))
    if len(description.active) > 1:
        logger.warning(f"several adapters were active: load each of {listed(description.active)} from its subfolder")


def _adapt(base: torch.nn.Module, stored: StoredModel) -> tuple[Any, set[str]]:
    """The PeftModel, and the keys of the tensors that `base` did not have."""
    frozen = {id(tensor): tensor for tensor in base.state_dict(keep_vars=True).values()}  # Held, so no id is reused.
    model = with_adapters(base, stored.configs.adapters)
    return model, {key for key, tensor in model.state_dict(keep_vars=True).items() if id(tensor) not in frozen}


def _write_adapter(
    model: Any, name: str, stored: StoredModel, weights: Mapping[str, Any], beside: Mapping[str, Any], folder: Path
) -> None:
    import peft

    own = peft.get_peft_model_state_dict(model, weights, name, save_embedding_layers=False)
    config = model.peft_config[name]
    config.inference_mode = True
    if "init_lora_weights" in stored.configs.adapters[name]:  # PiSSA and its like change the base model on loading.
        config.init_lora_weights = stored.configs.adapters[name]["init_lora_weights"]
    if not config.base_model_name_or_path:
        config.base_model_name_or_path = (stored.configs.model or {}).get("_name_or_path") or None
    auto_mapping = None
    if config.task_type is None and stored.description.is_library_model:  # `AutoPeftModel` finds the class by it.
        base_class = type(model.get_base_model())
        auto_mapping = {"base_model_class": base_class.__name__, "parent_library": base_class.__module__}
    config.save_pretrained(folder, auto_mapping_dict=auto_mapping)
    tensors = {key: tensor.contiguous() for key, tensor in {**beside, **own}.items()}
    safetensors.torch.save_file(tensors, folder / peft.utils.SAFETENSORS_WEIGHTS_NAME, metadata={"format": "pt"})


# By the name of the library, which is also that of its extra and of the choice in `milepost export --as`.
WRITERS: dict[str, Callable[[StoredModel, Path], None]] = {"transformers": _write_transformers, "peft": _write_peft}
