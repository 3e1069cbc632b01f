"""Logs media in each way that a framework has: `lightning|transformers [KILL_STEP]`."""

import os
import signal
import sys

import torch

import milepost

framework, *kill = sys.argv[1:]
torch.manual_seed(0)
rows = [{"x": torch.randn(3), "labels": 0} for _ in range(8)]


def text():
    return milepost.Text("killed" if kill else "whole")


def with_lightning():
    import lightning as pl

    class Net(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(3, 1)

        def training_step(self, batch, index):
            self.log_dict({"step_text": text()})
            self.logger.log_metrics({"direct": text(), "number": 1.0})
            if str(run.step) in kill:
                run.wait()
                os.kill(os.getpid(), signal.SIGKILL)
            return self.layer(batch["x"]).square().mean()

        def validation_step(self, batch, index):
            self.log("validation", text())

        def test_step(self, batch, index):
            self.log(name="test", value=text())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    class Watching(pl.Callback):
        def on_train_epoch_end(self, trainer, module):
            self.log("epoch_text", text())

    loader = torch.utils.data.DataLoader(rows, 4)
    trainer = pl.Trainer(max_epochs=2, accelerator="cpu", callbacks=[Watching()], enable_progress_bar=False)
    run = milepost.attach(trainer, "a", save_every=2)
    model = Net()
    trainer.fit(model, loader, loader)
    trainer.test(model, loader)


def with_transformers():
    import transformers

    class Net(torch.nn.Linear):
        def forward(self, x, labels=None):
            return {"loss": super().forward(x).square().mean(), "logits": x}

    settings = transformers.TrainingArguments(
        "out", max_steps=4, eval_strategy="steps", eval_steps=2, save_steps=2, report_to="none", use_cpu=True
    )
    trainer = transformers.Trainer(
        Net(3, 1), settings, train_dataset=rows, eval_dataset=rows, compute_metrics=lambda _: {"answer": text()}
    )
    run = milepost.attach(trainer, "a")
    run.log({"early": text()})
    run.log({"own": {"early": 1}}, step=3)
    trainer.train()
    run.log({"late": text()})
    run.log({"own": {"late": 1}}, step=2)
    run.close()


with_lightning() if framework == "lightning" else with_transformers()
