"""What follows from other keys in the config of an experiment that generates images, unless the user says otherwise."""

from milepost.core.checkpoint.weights import is_ours
from milepost.core.errors import UsageError
from milepost.core.methods.generative import GenerativeConfig
from milepost.core.store.checkpoints.checkpoint_file import read_meta
from milepost.core.store.plain_data.plain import flatten
from milepost.core.store.references import find_checkpoint
from milepost.core.training.callbacks.forced_weight_norm import ForcedWeightNormCallback
from milepost.core.training.hooks.callback_specs import parse_spec
from milepost.core.training.targets import TARGET
from milepost.experiments.launch.config_layers import stack, user_values
from milepost.experiments.launch.planning import Plan
from milepost.observers.samples import configured_lead, was_lead

WEIGHT_NORM = "forced_weight_norm"


def with_best_metric(plan: Plan) -> Plan:
    """The best checkpoint is judged by the score that leads in validation, also after a resume has changed that."""
    followed = was_lead(plan.config.trainer.best_metric, plan.request.stored or {})
    if not followed or "trainer.best_metric" in flatten(stack(plan.layers)):
        return plan
    return plan.with_values({"trainer": {"best_metric": configured_lead(plan.config.model_dump())}})


def with_warm_start_scale(plan: Plan) -> Plan:
    """Under a named config's `noise_level_scale`, the weights of a warm start would misread every noise level."""
    reference = plan.config.trainer.warm_start
    asked = flatten(user_values(plan.layers))
    if reference is None or "model.net.noise_level_scale" in asked:
        return plan
    config = plan.request.stored
    if config is None:
        path = find_checkpoint(plan.request.root, reference)
        if not is_ours(path):
            return plan
        config = read_meta(path).get("config", {})
    trained = flatten(config)
    if "model.net.sigma_data" not in trained:  # The file does not describe a denoiser.
        return plan
    return plan.with_values({"model": {"net": {"noise_level_scale": trained.get("model.net.noise_level_scale", 1.0)}}})


def with_weight_norm(plan: Plan) -> Plan:
    """A new run of the EDM2 network gets its callback."""
    model = plan.config.model
    if not isinstance(model, GenerativeConfig) or model.net.type != "edm2":
        return plan
    if plan.config.strategy.qat:
        raise UsageError(
            "strategy.qat cannot quantise the layers of model.net.type=edm2. Leave out one of the two",
            keys=["strategy.qat", "model.net.type"],
        )
    classes = [parse_spec(name, entry).cls for name, entry in plan.config.trainer.callbacks.items()]
    decided = f"trainer.callbacks.{WEIGHT_NORM}" in flatten(stack(plan.layers)) or plan.request.stored is not None
    if decided or any(issubclass(one, ForcedWeightNormCallback) for one in classes):
        return plan
    return plan.with_values({"trainer": {"callbacks": {WEIGHT_NORM: {TARGET: "milepost.ForcedWeightNormCallback"}}}})
