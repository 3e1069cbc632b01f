"""`attach` beside the frameworks' own saving: the stall of a save, the disk for LoRA, and the cost to a step."""

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import lightning
import peft
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

import milepost
from benchmarks.measure import Row, listed, rounded

DISTILGPT2 = {"n_layer": 6}  # With random weights, since only its shapes matter.
SMALL = {"n_layer": 2, "n_embd": 128, "n_head": 4, "vocab_size": 1000, "bos_token_id": 0, "eos_token_id": 0}
ROUNDS = 9
CHECKPOINTS = 20
PAIRS = 1500


class Training(NamedTuple):
    """`attach` gets the trainer. `before` is called as an update begins, and `after` as it ends."""

    folder: Path
    model: Any
    steps: int
    tokens: tuple[int, int] = (1, 16)
    own_saves_every: int | None = None
    attach: Callable[[Any], object] = lambda trainer: None
    before: Callable[[], None] = lambda: None
    after: Callable[[], None] = lambda: None

    def rows(self) -> list[dict[str, torch.Tensor]]:
        ids = torch.randint(1000, (self.steps * self.tokens[0], self.tokens[1]))
        return [{"input_ids": row, "labels": row} for row in ids]


def with_transformers(training: Training) -> None:
    class Hooks(transformers.TrainerCallback):
        def on_step_begin(self, *unused: Any, **others: Any) -> None:
            training.before()

        def on_step_end(self, *unused: Any, **others: Any) -> None:
            training.after()

    arguments = transformers.TrainingArguments(
        str(training.folder / "own"),
        max_steps=training.steps,
        per_device_train_batch_size=training.tokens[0],
        logging_steps=1,
        save_strategy="steps" if training.own_saves_every else "no",
        save_steps=training.own_saves_every or 500,
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(training.model, arguments, train_dataset=training.rows(), callbacks=[Hooks()])
    trainer.remove_callback(transformers.PrinterCallback)
    training.attach(trainer)
    trainer.train()


def with_lightning(training: Training) -> None:
    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = training.model

        def training_step(self, batch: Any, index: int) -> Any:
            loss = self.net(**batch).loss
            self.log("loss", loss)
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW([one for one in self.parameters() if one.requires_grad], 5e-5, fused=True)

    class Hooks(lightning.Callback):
        def on_train_batch_start(self, *unused: Any) -> None:
            training.before()

        def on_train_batch_end(self, *unused: Any) -> None:
            training.after()

    callbacks: list[lightning.Callback] = [Hooks()]
    if training.own_saves_every:
        callbacks.append(
            ModelCheckpoint(training.folder / "own", every_n_train_steps=training.own_saves_every, save_top_k=-1)
        )
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_steps=training.steps,
        logger=False,
        log_every_n_steps=1,
        callbacks=callbacks,
        enable_checkpointing=bool(training.own_saves_every),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    training.attach(trainer)
    trainer.fit(Module(), DataLoader(training.rows(), training.tokens[0]))  # type: ignore[arg-type]


FRAMEWORKS = {"Transformers": with_transformers, "Lightning": with_lightning}


def _gpt2(shape: dict[str, int]) -> Any:
    transformers.set_seed(0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape))


def _bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


class _Gaps:
    """The time between two updates. Of each three, ours saves after the first, and the framework after the third."""

    def __init__(self, folder: Path) -> None:
        self.seconds: list[float] = []
        self._folder = folder
        self._ended: float | None = None

    def attach(self, trainer: Any) -> None:
        self._run = milepost.attach(trainer, "a", root=self._folder, keep_last=1)

    def before(self) -> None:
        if self._ended is not None:
            self.seconds.append(time.perf_counter() - self._ended)
        self._run.wait()  # Each finds an idle disk.
        os.sync()
        if len(self.seconds) % 3 == 0:
            self._run.save()

    def after(self) -> None:
        self._ended = time.perf_counter()


def _stall(name: str, folder: Path) -> Row:
    gaps = _Gaps(folder)
    model = _gpt2(DISTILGPT2)
    hooks: dict[str, Any] = {"attach": gaps.attach, "before": gaps.before, "after": gaps.after}
    FRAMEWORKS[name](Training(folder, model, 3 * ROUNDS + 1, own_saves_every=3, **hooks))
    ours, idle, theirs = (statistics.median(gaps.seconds[start::3]) for start in range(3))
    ratio = (theirs - idle) / (ours - idle)
    stalls = {"Milepost": ours - idle, "its first with Adam's state": gaps.seconds[0] - idle, name: theirs - idle}
    return Row(
        f"stall per save under {name}, full training of distilgpt2's shape (1 GB)",
        f"{rounded(ratio)}× shorter than its own",
        "5× shorter",
        ratio >= 5,
        listed(stalls, "ms", 1e3),
    )


def _lora_disk(name: str, folder: Path) -> Row:
    model = peft.get_peft_model(_gpt2(DISTILGPT2), peft.LoraConfig(fan_in_fan_out=True))
    base = sum(one.nbytes for one in model.parameters() if not one.requires_grad)
    trained = 3 * sum(one.nbytes for one in model.parameters() if one.requires_grad)  # With Adam's two moments.

    def attach(trainer: Any) -> None:
        milepost.attach(trainer, "a", root=folder, save_every=1, keep_first=False)

    FRAMEWORKS[name](Training(folder, model, CHECKPOINTS, own_saves_every=1, attach=attach))
    if len([one for one in milepost.open(folder)["a"].checkpoints if one.step]) != CHECKPOINTS:
        raise AssertionError("Milepost did not keep every checkpoint")
    least = base + CHECKPOINTS * trained
    sizes = {"Milepost": _bytes_in(folder / "a"), name: _bytes_in(folder / "own"), "base and trained state": least}
    ratio = sizes["Milepost"] / least
    return Row(
        f"disk for {CHECKPOINTS} LoRA checkpoints of it under {name}",
        f"{ratio:.3f}× one base model and their trained state",
        "within 1.2×",
        ratio <= 1.2,
        listed(sizes, "MB", 1e-6),
    )


def _take_turns(name: str, folder: Path, is_attached: bool, judge: Connection) -> None:
    """Does one step whenever it is told to, and answers with its time."""
    began = None

    def before() -> None:
        nonlocal began
        if began is not None:
            judge.send(time.perf_counter() - began)
        judge.recv()
        began = time.perf_counter()

    def attach(trainer: Any) -> None:
        if is_attached:
            milepost.attach(trainer, "a", root=folder)

    torch.set_num_threads(1)
    model = _gpt2(SMALL)
    FRAMEWORKS[name](Training(folder, model, PAIRS + 1, (8, 32), attach=attach, before=before))
    judge.send(sum(one.double().sum().item() for one in model.parameters()))


def _step_cost(name: str, folder: Path) -> Row:
    context = multiprocessing.get_context("spawn")
    ends = {}
    processes = []
    for is_attached in (True, False):
        ends[is_attached], theirs = context.Pipe()
        processes.append(context.Process(target=_take_turns, args=(name, folder, is_attached, theirs)))
        processes[-1].start()
        theirs.close()
    answers: dict[bool, list[float]] = {True: [], False: []}
    for pair in range(PAIRS + 1):
        for is_attached in (pair % 2 == 0, pair % 2 == 1):
            ends[is_attached].send(None)
            answers[is_attached].append(ends[is_attached].recv())
    for process in processes:
        process.join()
    if answers[True].pop() != answers[False].pop():
        raise AssertionError("the attached trainer and the plain one have different weights")
    added = [ours / plain - 1 for ours, plain in zip(answers[True], answers[False], strict=True)]
    low, median, high = statistics.quantiles(added, n=4)
    steps = {"attached": statistics.median(answers[True]), "plain": statistics.median(answers[False])}
    return Row(
        f"a step of a small GPT-2 under {name}, logged every time",
        f"{median:+.1%} with `attach`, with the same weights",
        "under 2%",
        median < 0.02,
        f"{listed(steps, 'ms', 1e3)}; quartiles {low:+.1%} and {high:+.1%}",
    )


def rows() -> Iterator[Row]:
    for measure in (_stall, _lora_disk, _step_cost):
        for name in FRAMEWORKS:
            with tempfile.TemporaryDirectory() as folder:
                yield measure(name, Path(folder))
