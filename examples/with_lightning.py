"""A Lightning module that learns to read digits. The lines marked `# +` adopt Milepost.

It needs `pip install lightning`. The digits come with scikit-learn.
"""

import lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics import Accuracy

import milepost  # +


class Reader(lightning.LightningModule):
    def __init__(self, width=64, lr=0.01):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(64, width), nn.GELU(), nn.Dropout(0.2), nn.Linear(width, 10))
        self.accuracy = Accuracy("multiclass", num_classes=10)

    def training_step(self, batch):
        images, labels = batch
        loss = F.cross_entropy(self.net(images + 0.1 * torch.randn_like(images)), labels)
        self.log("loss", loss)
        self.log("mean_loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        images, labels = batch
        self.accuracy.update(self.net(images), labels)
        self.log("val/accuracy", self.accuracy)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


lightning.seed_everything(0)
images, labels = load_digits(return_X_y=True)
training, validation = random_split(TensorDataset(torch.tensor(images / 16).float(), torch.tensor(labels)), [0.8, 0.2])

trainer = lightning.Trainer(
    max_epochs=10,
    accumulate_grad_batches=2,
    callbacks=[EarlyStopping("val/accuracy", mode="max")],
    log_every_n_steps=1,
    logger=False,
    enable_checkpointing=False,
)
milepost.attach(trainer, "with_lightning", save_every=20)  # +
trainer.fit(Reader(), DataLoader(training, batch_size=32, shuffle=True), DataLoader(validation, batch_size=128))
