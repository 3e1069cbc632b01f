"""Small trainings on CUDA if there is a GPU, and else on the CPU: `python on_device.py WAY PRECISION FORM NAME…`.

Each NAME is a run. `a:7` is killed in step 7, and `a:tampered` turns its gradients round.
"""

import copy
import os
import signal
import sys
import time
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import milepost
from milepost.core.methods.consistency import Consistency
from milepost.core.methods.dmd2 import DMD2
from milepost.core.ranks.group import current_ranks
from milepost.core.rng import seed_all
from milepost.core.store.journal.journal_writer import FLUSH_SECONDS

STEPS = 8
SAVE_EVERY = 4
WARM_STEPS = 2  # They allocate, compile and tune, and so may wait for the device.
HALVES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class Training:
    precision: str = "fp32"
    form: str = "plain"  # Or `compiled`, `captured`, `ddp`, `fsdp`, or `on_host` for ranks that leave the GPU alone.
    name: str = "a"
    event: str = ""
    root: object = None
    gpu: int | None = None
    forbids_waiting: bool = False

    @property
    def device(self):
        if not torch.cuda.is_available() or self.form == "on_host":
            return torch.device("cpu")
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) if self.gpu is None else self.gpu)

    def compile(self, function):
        if self.form != "compiled":
            return function
        return torch.compile(function, backend="inductor" if self.device.type == "cuda" else "aot_eager")

    def may_wait(self, allowed):
        if self.forbids_waiting and self.device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default" if allowed else "error")

    def meddle(self, step, wait):
        if self.event == str(step):
            wait()  # So that the resume has a tail to compare with.
            if dist.is_initialized():
                current_ranks().gather(None)
            signal.raise_signal(signal.SIGKILL)


class Average:
    """Takes over the tensors that it is given, as diffusers' `EMAModel` does. A relaunch has none to go by."""

    def __init__(self):
        self.means = []

    def update(self, model):
        self.means = self.means or [one.detach().clone() for one in model.parameters()]
        torch._foreach_lerp_(self.means, [one.detach() for one in model.parameters()], 0.1)

    def state_dict(self):
        return {"means": self.means}

    def load_state_dict(self, state):
        self.means = state["means"]


def own_loop(training):
    device = training.device
    half = HALVES[training.precision]
    seed_all(0)
    layer = nn.TransformerEncoderLayer(64, 1, 64, dropout=0.1, batch_first=True)
    model = nn.Sequential(nn.Linear(4, 64), layer, nn.Linear(64, 4)).to(device)
    captures = training.form == "captured" and device.type == "cuda"
    optimizer = torch.optim.Adam(model.parameters(), fused=True, capturable=captures)
    scaler = torch.amp.GradScaler(device.type, 256, growth_interval=3, enabled=half is torch.float16)
    data = torch.randn(STEPS, 4, 16, 4).to(device)
    state = {"model": model, "optimizer": optimizer, "scaler": scaler, "average": Average()}
    state["totals"] = totals = milepost.Values(loss=torch.zeros((), device=device), recent=[])
    if training.form == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
        seed_all(dist.get_rank())
    x = torch.zeros_like(data[0])

    with milepost.start(
        training.name, state=state, root=training.root, save_every=SAVE_EVERY, deterministic=True
    ) as run:

        @training.compile
        def forward():
            with torch.autocast(device.type, half, cache_enabled=False) if half else nullcontext():
                output = model(x + torch.randn_like(x))
            if training.form == "compiled":
                run.log({"output": output.detach().mean()})
            return (output.float() - x).square().mean()

        def update():
            optimizer.zero_grad()
            loss = forward()
            scaler.scale(-loss if training.event == "tampered" else loss).backward()
            scaler.step(optimizer)
            scaler.update()
            return loss.detach()

        if training.form == "captured":
            update = captured(update, run, device)
        for step in run.steps(STEPS):
            training.may_wait(step <= WARM_STEPS)
            x.copy_(data[step - 1])
            loss = update()
            state["average"].update(state["model"])
            totals.loss = totals.loss + loss
            totals.recent = [*totals.recent[-2:], loss.clone()]
            run.log({"loss": loss, "total": totals.loss, "recent": torch.stack(totals.recent).sum()})
            training.meddle(step, run.wait)
            training.may_wait(step % SAVE_EVERY == 0)  # A loss scaler reads its scale when it is asked for its state.


def captured(update, run, device):
    """`update` as a CUDA graph, captured while Milepost's threads have points and a save to see to."""
    if device.type != "cuda":
        update()  # The warm-up changes the state all the same, and a resume must take that back.
        return update
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            loss = update()
        run.log({"warm-up": loss})
        run.save()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):  # The stream that their copies have used.
        loss = update()
        run.log({"during the capture": loss})
        time.sleep(2 * FLUSH_SECONDS)

    def replay():
        graph.replay()
        return loss

    return replay


class Meddler(milepost.Callback):
    def __init__(self, training):
        self.training = training

    def on_training_step_begin(self, model, iteration=0):
        self.training.may_wait(iteration <= WARM_STEPS)

    def on_backward_begin(self, model, data_batch, output_batch, loss_dict, iteration=0, accum_iter=0):
        labelled = (data_batch["condition"] > 0).sum()
        self.log("weighed", loss_dict["total_loss"], on_epoch=True, batch_size=labelled)

    def on_optimizer_step_begin(self, model, iteration=0):
        self.training.meddle(iteration, self.trainer.attempt.wait)

    def on_training_step_end(self, model, data_batch, output_batch, loss_dict, iteration=0):
        if iteration % SAVE_EVERY == 0:  # A validation and a save are next.
            self.training.may_wait(True)


def through_trainer(training, kind, callbacks=(), **config):
    seed_all(0)
    net = {"model_channels": 16, "channel_mult": [1], "attn_resolutions": [8], "dropout": 0.1, **config.pop("net")}
    method = kind({"net": net, **config})
    for parameter in method.parameters():  # Some start at zero, and would hide the layers behind them.
        nn.init.normal_(parameter, std=0.05)
    if "teacher" in method.model_dict:
        method.load_teacher(copy.deepcopy(method.net.state_dict()))
    method.ema = copy.deepcopy(method.net)  # Before the compiler has its hands on the net.
    if training.form == "compiled":  # One block has every kind of layer, and the whole net would take minutes.
        block = method.net.backbone.encoder[0][0]
        block.forward = training.compile(block.forward)
    images = [{"real": torch.rand(1, 8, 8) * 2 - 1, "condition": torch.tensor(index % 10)} for index in range(24)]
    settings = {
        "max_iter": STEPS,
        "save_ckpt_iter": SAVE_EVERY,
        "validation_iter": SAVE_EVERY,
        "logging_iter": 1,
        "device": "auto" if training.form in ("ddp", "fsdp") else str(training.device),
        "ddp": training.form in ("ddp", "on_host"),
        "fsdp": training.form == "fsdp",
    }
    precision = {"fp32": "fp32", "bf16": "amp_bf16", "fp16": "amp_fp16"}[training.precision]
    callbacks = [
        *callbacks,
        milepost.EMACallback(type="power"),
        milepost.GradClipCallback(max_skips=STEPS - 1),
        milepost.TrainProfilerCallback(),
        milepost.GPUStatsCallback(),
        milepost.ProgressCallback(),
        Meddler(training),
    ]
    config = {"name": training.name, "trainer": settings, "strategy": {"precision": precision}}
    trainer = milepost.Trainer(
        {**config, "dataloader_train": {"batch_size": 4}}, callbacks=callbacks, root=training.root
    )
    trainer.run(method, images, DataLoader(images[:4], 4))


def dmd2(training):
    through_trainer(training, DMD2, net={"type": "unet"}, student_update_freq=2, student_sample_steps=2)


def consistency(training):
    callbacks = [milepost.CTScheduleCallback(kimg_per_stage=0.012), milepost.ForcedWeightNormCallback()]
    through_trainer(training, Consistency, callbacks, net={"type": "edm2"})


WAYS = {"dmd2": dmd2, "consistency": consistency, "own_loop": own_loop}

if __name__ == "__main__":
    way, precision, form, *names = sys.argv[1:]
    given = Training(precision, form)
    if way == "own_loop" and form == "ddp":
        if given.device.type == "cuda":
            torch.cuda.set_device(given.device)
        dist.init_process_group("nccl" if given.device.type == "cuda" else "gloo")
    for word in names:
        name, _, event = word.partition(":")
        WAYS[way](replace(given, name=name, event=event))
