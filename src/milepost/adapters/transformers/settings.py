"""A `transformers.Trainer`'s settings: the run's config, what of it may change, and what cannot be made exact."""

import dataclasses
from typing import Any

import transformers
from packaging.version import Version
from transformers import Trainer

from milepost.core.errors import UsageError
from milepost.core.store.plain_data.plain import flatten, to_plain

OLDEST = "5.3"  # Before it, the running loss was a local variable of the Trainer's loop.

_WHERE = """
    output_dir logging_dir run_name project report_to trackio_space_id trackio_bucket_id trackio_static_space_id
    push_to_hub hub_token hub_private_repo hub_model_id hub_strategy hub_always_push hub_revision
    log_level log_level_replica log_on_each_node disable_tqdm skip_memory_metrics
    use_cpu local_rank ddp_backend ddp_timeout
    dataloader_num_workers dataloader_pin_memory dataloader_prefetch_factor dataloader_multiprocessing_context
    model._name_or_path model.transformers_version model.architectures model.dtype
    peft.base_model_name_or_path peft.peft_version
"""
_HOW_OFTEN = """
    logging_strategy logging_steps logging_first_step eval_strategy eval_steps eval_delay eval_on_start
    eval_accumulation_steps torch_empty_cache_steps do_train do_eval do_predict
    save_strategy save_steps save_total_limit save_only_model save_on_each_node enable_jit_checkpoint
    resume_from_checkpoint ignore_data_skip restore_callback_states_from_checkpoint
"""
FREE_KEYS = (*_WHERE.split(), *_HOW_OFTEN.split())


def describe_model(model: Any) -> dict[str, Any]:
    """The model's config under `model`, and that of its active adapter under `peft`."""
    config = {}
    if isinstance(getattr(model, "config", None), transformers.PretrainedConfig):
        config["model"] = {**model.config.to_diff_dict(), "_name_or_path": model.config.name_or_path}
    adapters = getattr(model, "peft_config", None)
    if isinstance(adapters, dict) and adapters:
        config["peft"] = adapters.get(getattr(model, "active_adapter", None), next(iter(adapters.values()))).to_dict()
    return to_plain(config, "the model's config")


def describe_arguments(trainer: Trainer) -> dict[str, Any]:
    return to_plain(trainer.args.to_dict(), "the trainer's arguments")


def default_keys(trainer: Trainer, model: dict[str, Any]) -> list[str]:
    """An upgrade of the libraries adds keys, which is no reason to refuse a resume."""
    args = trainer.args
    untouched = [one.name for one in dataclasses.fields(args) if getattr(args, one.name, None) == one.default]
    return [*untouched, *flatten(model)]


def best_metric(trainer: Trainer) -> tuple[str, str] | None:
    name = trainer.args.metric_for_best_model
    if name is None:
        return None
    mode = "max" if trainer.args.greater_is_better else "min"
    return f"eval_{name.removeprefix('eval_')}", mode


def refuse_inexact(trainer: Trainer) -> None:
    if Version(transformers.__version__).release < Version(OLDEST).release:
        raise UsageError(f"attach() needs transformers {OLDEST} or newer, and this is {transformers.__version__}")
    args = trainer.args
    kind = trainer.accelerator.distributed_type.value
    optimizer = getattr(args.optim, "value", args.optim)
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    is_split = parallelism is not None and parallelism.total_size != parallelism.dp_replicate_size
    causes = {
        "DeepSpeed, which keeps the optimizer's state to itself": args.deepspeed or trainer.is_deepspeed_enabled,
        "FSDP, where only DDP is supported": args.fsdp or trainer.is_fsdp_enabled,
        f"the {kind} backend": kind in ("XLA", "MEGATRON_LM"),
        "a model that is split among ranks": is_split or getattr(trainer.model, "_device_mesh", None) is not None,
        "auto_find_batch_size, which starts training over when memory runs out": args.auto_find_batch_size,
        f"optim={optimizer!r}, whose state no state_dict holds": optimizer.endswith(("layerwise", "adalomo")),
        "dataloader_in_order=False, which leaves the order of batches to chance": (
            args.dataloader_num_workers > 1 and not getattr(args, "dataloader_in_order", True)
        ),
    }
    found = [cause for cause, applies in causes.items() if applies]
    if found:
        raise UsageError(f"attach() cannot make this trainer exact, since it uses {', and '.join(found)}")
