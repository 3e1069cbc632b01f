"""A tiny model under `transformers.Trainer`: `python transformers_training.py NAME FEATURE… key=value…`.

With the name `plain` it trains without Milepost. A key is one of `TrainingArguments`, or else an option of `attach`.
With `on_nan` it has a guard, and `tests.support.faults` says which steps have a NaN.
`AT="5 SIGKILL"` sends that signal as step 5 ends. The last line of output sums up the weights and the log history.
"""

import ast
import contextlib
import dataclasses
import hashlib
import json
import multiprocessing
import os
import random
import signal
import sys

import torch
import transformers
from torch.utils.data import DataLoader, Dataset, IterableDataset

import milepost
from milepost.core.store.volatile import is_volatile
from tests.support.faults import strikes

name, *words = sys.argv[1:]
features = {word for word in words if "=" not in word}
settings = {key: ast.literal_eval(value) for key, _, value in (word.partition("=") for word in words) if value}
fields = {one.name for one in dataclasses.fields(transformers.Seq2SeqTrainingArguments)}
multiprocessing.current_process().name = "MainProcess"  # Or a collator takes a test's process for a loader's worker.
transformers.set_seed(0)
IDS = torch.randint(3, 50, (36, 8))


def row(ids):
    return {"input_ids": ids, "labels": ids}


class Augmented(Dataset):
    shift = 0

    def __len__(self):
        return len(IDS)

    def __getitem__(self, index):
        return row((IDS[index].roll(random.randrange(8)) + torch.randint(2, (8,)) + self.shift) % 50)


class Stream(IterableDataset):
    def __init__(self):
        self.given = 0

    def __iter__(self):
        for index in torch.randperm(len(IDS))[:32]:
            self.given += 1
            yield row((IDS[index].roll(random.randrange(8)) + self.given) % 50)


class Killer(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        at, _, event = os.environ.get("AT", "0").partition(" ")
        if state.global_step == int(at):
            if run is not None:
                run.wait()
            os.environ["AT"] = "0"
            if event == "interrupt":
                raise KeyboardInterrupt
            signal.raise_signal(signal.Signals[event])


class Meddler(transformers.TrainerCallback):
    """All that it does to the training depends on attributes that it does not export."""

    def __init__(self):
        self.epochs = 0
        self.noise = torch.Generator().manual_seed(1)

    def on_train_begin(self, args, state, control, model, **_):
        self.parameters = [one for one in model.parameters() if one.requires_grad]
        self.averages = [one.detach().clone() for one in self.parameters]

    def on_epoch_begin(self, args, state, control, **_):
        self.epochs += 1
        os.environ["PULL"] = str(0.1 * self.epochs)  # No checkpoint has this, so the hook must set it as it did.
        if not isinstance(data, list):
            data.shift = state.global_step

    def on_step_end(self, args, state, control, model, **_):
        next(one for one in model.modules() if isinstance(one, torch.nn.Dropout)).p *= 1.1
        if "subclass" not in features:  # Which a test trains twice in one process, where this changes the config.
            args.max_grad_norm *= 0.9
        for parameter, average in zip(self.parameters, self.averages, strict=True):
            average.data.lerp_(parameter.data, 0.5)
            parameter.data.lerp_(average, float(os.environ["PULL"]) * torch.rand((), generator=self.noise))


class LateAverage(transformers.TrainerCallback):
    average = None

    def on_step_end(self, args, state, control, model, **_):
        self.average = self.average or torch.optim.swa_utils.AveragedModel(model)
        self.average.update_parameters(model)


class Counting(transformers.Trainer):
    """Keeps a running mean of its own, and reads from a loader that Accelerate has not prepared."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.sums = {"first_id": []}

    def get_train_dataloader(self):
        generator = torch.Generator().manual_seed(3)
        return DataLoader(self.train_dataset, 4, shuffle=True, generator=generator)

    def compute_loss(self, model, inputs, *arguments, **options):
        if model.training:
            self.sums["first_id"].append(inputs["input_ids"][0, 0].item())
        return super().compute_loss(model, inputs, *arguments, **options)

    def log(self, logs, *arguments):
        if "loss" in logs:
            logs |= {key: sum(values) / len(values) for key, values in self.sums.items()} | {"text": "no number"}
            self.sums = {"first_id": []}
        super().log(logs, *arguments)


def build_model():
    if "seq2seq" in features:
        sizes = {"vocab_size": 50, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
        return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))
    config = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=8, n_layer=1, n_head=2, eos_token_id=1)
    model = transformers.GPT2LMHeadModel(config)
    if "lora" in features:
        import peft

        return peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True))
    return model


def build_data():
    if "datasets" in features:
        import datasets

        rows = datasets.Dataset.from_list([row(ids.tolist()) for ids in IDS[:32]])
        return rows.to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=6)
    if "fixed" in features:
        return [row(ids) for ids in IDS]
    return Stream() if "stream" in features else Augmented()


def masking_collator():
    import tokenizers

    vocabulary = {word: number for number, word in enumerate(["[PAD]", "[MASK]", *map(str, range(48))])}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "0")),
        pad_token="[PAD]",
        mask_token="[MASK]",
    )
    return transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.6, seed=5)


data = build_data()
arguments = {
    "output_dir": f"out-{name}",
    "num_train_epochs": 3,
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 2,  # An epoch has five steps, of which the last has one batch.
    "learning_rate": 0.01,
    "warmup_steps": 2,
    "logging_steps": 3,
    "eval_strategy": "steps",
    "eval_steps": 4,
    "save_strategy": "no",
    "use_cpu": True,
    "dataloader_pin_memory": False,
    "disable_tqdm": True,
} | {key: value for key, value in settings.items() if key in fields}
callbacks = [Killer()] if "calm" in features else [Meddler(), Killer()]
if "late_average" in features:
    callbacks.append(LateAverage())
if "early" in features:
    callbacks.append(transformers.EarlyStoppingCallback(3, early_stopping_threshold=10))
kind = Counting if "subclass" in features else transformers.Trainer
trainer = (transformers.Seq2SeqTrainer if "seq2seq" in features else kind)(
    model=None if "model_init" in features else build_model(),
    model_init=(lambda: build_model()) if "model_init" in features else None,
    args=transformers.Seq2SeqTrainingArguments(**arguments),
    data_collator=masking_collator() if "masking" in features else None,
    train_dataset=data,
    eval_dataset=[row(ids) for ids in IDS[:4]],
    callbacks=callbacks,
)
if "scaler" in features:  # Accelerate makes one only for a GPU. This one overflows at first, and often grows.
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, growth_interval=3)


def spoil(model, inputs, output):
    if model.training and strikes(trainer.state.global_step + 1):
        output["loss"] = output["loss"] * float("nan")


run = None
if name != "plain":
    options = {"save_every": 2} | {key: value for key, value in settings.items() if key not in fields}
    if "on_nan" in options:
        options["guard"] = milepost.Guard("loss", options.pop("on_nan"))
        trainer.model.register_forward_hook(spoil)
    run = milepost.attach(trainer, name, **options)
if "notebook" in features:
    with contextlib.suppress(KeyboardInterrupt):
        trainer.train()
output = trainer.train(resume_from_checkpoint=arguments.get("resume_from_checkpoint"))
scores = trainer.evaluate(metric_key_prefix="final")

weights = b"".join(one.detach().float().numpy().tobytes() for one in trainer.model.state_dict().values())
summary = {
    "weights": hashlib.sha256(weights).hexdigest(),
    "output": output[:2],
    "history": [{key: one[key] for key in one if not is_volatile(key)} for one in trainer.state.log_history],
    "next draw": torch.rand(()).item(),
}
print("summary", json.dumps(summary))
