"""Measuring how far weight vectors are from unit RMS."""

import milepost
from milepost.core.checkpoint.shards import whole


def row_error(tensors):
    rows = [whole(one.detach()).float().flatten(1) for one in tensors if one.ndim > 1]
    return max((one.square().mean(dim=1).sqrt() - 1).abs().max().item() for one in rows)


class RowError(milepost.Callback):
    """Logs it for the denoisers' weights that the optimizers are about to step, and for those that were used."""

    def on_optimizer_step_begin(self, model, iteration=0):
        names = [name for name in model.optimizer_dict if name != "discriminator"]
        groups = [group for name in names for group in model.optimizer_dict[name].param_groups]
        self.log("row_error/stepped", row_error(one for group in groups for one in group["params"]))
        self.log("row_error/used", row_error(one for name in names for one in model.model_dict[name].parameters()))
