"""The size of each module."""

from typing import Any

from torch.nn.parameter import is_lazy

from milepost.core.checkpoint.shards import local
from milepost.core.notices import logger
from milepost.core.ranks.group import place
from milepost.core.training.callbacks.models import modules_of
from milepost.core.training.hooks.callback import Callback


class ParamCountCallback(Callback):
    """Prints and logs `param_count/<module>/{total,trainable}`; this rank's share goes under `system/`."""

    steers = False
    _keeps_generators = True

    def on_train_begin(self, model: Any, iteration: int = 0) -> None:
        parts = []
        for name, module in modules_of(model).items():
            parameters = [p for p in module.parameters() if not is_lazy(p)]  # Set-up has made all that it could.
            total = sum(p.numel() for p in parameters)
            trainable = sum(p.numel() for p in parameters if p.requires_grad)
            own = sum(local(p).numel() for p in parameters)
            if iteration == 0:  # A resumed run must have the same points as an unbroken one.
                self.log(f"param_count/{name}/total", total)
                self.log(f"param_count/{name}/trainable", trainable)
            self.log(f"system/param_count/{name}/local", own)
            if trainable == total:
                parts.append(f"{name} {total:,}")
            elif trainable:
                parts.append(f"{name} {total:,} ({trainable:,} trainable)")
            else:
                parts.append(f"{name} {total:,} (frozen)")
        if not place()[0]:
            logger.info(f"parameters: {', '.join(parts)}")
