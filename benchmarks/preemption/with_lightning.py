"""Lightning's own checkpoints and resume, with W&B offline under one run id."""

from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import WandbLogger

from benchmarks.preemption import task

folder, save_every, weights = task.arguments()
model, loader = task.build()


class Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        values = self.model(batch)
        self.log_dict(values)
        return values["loss"]

    def optimizer_step(self, *arguments: Any, **keywords: Any) -> None:
        super().optimizer_step(*arguments, **keywords)
        task.announce(self.global_step + 1)  # Lightning has yet to count it.

    def configure_optimizers(self) -> Any:
        optimizer, scheduler = task.optimize(self.model)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


trainer = lightning.Trainer(
    accelerator="cpu",
    max_steps=task.EPOCHS * task.BATCHES,
    logger=WandbLogger(save_dir=folder, offline=True, id="a", project="preemption"),
    log_every_n_steps=1,
    callbacks=ModelCheckpoint(folder, "last", every_n_train_steps=save_every, enable_version_counter=False),
    enable_progress_bar=False,
    enable_model_summary=False,
)
last = folder / "last.ckpt"
trainer.fit(Module(), loader, ckpt_path=last if last.exists() else None)
torch.save(model.state_dict(), weights)
