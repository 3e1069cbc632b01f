"""A diffusers teacher without `dataloader_train.path`: it was not trained on the digits, so the run has no data."""

from milepost.core.data.blanks import Blanks
from milepost.core.errors import UsageError
from milepost.core.methods.dmd2 import DMD2Config
from milepost.core.methods.fdistill import FDistillConfig
from milepost.core.methods.generative import GenerativeConfig
from milepost.core.notices import logger
from milepost.core.store.plain_data.plain import flatten
from milepost.core.training.config import Config
from milepost.experiments.launch.planning import Plan

_GAN_WEIGHT = "model.gan_loss_weight_gen"


def lacks_data(config: Config) -> bool:
    is_published = isinstance(config.model, GenerativeConfig) and config.model.net.diffusers is not None
    return is_published and config.dataloader_train.path is None


def blanks_for(config: Config) -> Blanks | None:
    """What the run trains on, if it lacks data."""
    if not lacks_data(config):
        return None
    net = config.model_dump()["model"]["net"]
    return Blanks((net["img_channels"], net["img_resolution"], net["img_resolution"]), net["num_classes"])


def fitted_to_no_data(plan: Plan) -> Plan:
    """The plan without the defaults that need real images. What the user asked for is refused, never dropped."""
    model = plan.config.model
    if not lacks_data(plan.config):
        return plan
    if not isinstance(model, DMD2Config) or isinstance(model, FDistillConfig):
        raise _needs_data("this method")
    if model.student_sample_steps > 1:
        raise _needs_data(f"model.student_sample_steps={model.student_sample_steps}", "model.student_sample_steps")
    if model.student_steps > 1:
        raise _needs_data("more than one level in model.student_sample_sigmas", "model.student_sample_sigmas")
    asked = any(_GAN_WEIGHT in flatten(layer.values) for layer in plan.layers if not layer.is_preset)
    if asked and model.gan_loss_weight_gen:
        raise _needs_data(f"{_GAN_WEIGHT}={model.gan_loss_weight_gen}", _GAN_WEIGHT)
    if plan.request.stored is None:
        logger.info(
            "there is no dataloader_train.path, so the student learns from the teacher alone: "
            "without the GAN term, and with sample grids but no scores"
        )
    values: dict[str, dict[str, object]] = {"model": {"gan_loss_weight_gen": 0.0}}
    if (plan.config.trainer.best_metric or "").startswith("eval/"):
        values["trainer"] = {"best_metric": None}
    return plan.with_values(values)


def _needs_data(what: str, *keys: str) -> UsageError:
    return UsageError(f"{what} needs real images. Set dataloader_train.path to images like the teacher's.", keys=keys)
