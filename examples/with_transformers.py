"""Fine-tunes distilgpt2 with LoRA on Python's own manual. The lines marked `# +` adopt Milepost.

It needs `pip install transformers accelerate peft`, and downloads the model (350 MB) once.
"""

from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

import milepost  # +

BASE = "distilbert/distilgpt2"
LENGTH = 32

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(BASE)
tokenizer.pad_token = tokenizer.eos_token
lora = LoraConfig(task_type="CAUSAL_LM", r=4, lora_dropout=0.05, fan_in_fan_out=True)
model = get_peft_model(AutoModelForCausalLM.from_pretrained(BASE), lora)

text = " ".join(" ".join(topics.values()).split()[:4000])
ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"][: 98 * LENGTH])
rows = [{"input_ids": row, "labels": row} for row in ids.view(-1, LENGTH)]

arguments = TrainingArguments(
    num_train_epochs=2,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    learning_rate=2e-3,
    warmup_steps=5,
    logging_steps=4,
    eval_strategy="epoch",
    save_strategy="no",
    use_cpu=not torch.cuda.is_available(),
)
trainer = Trainer(model, arguments, train_dataset=rows[8:], eval_dataset=rows[:8], processing_class=tokenizer)
milepost.attach(trainer, "with_transformers", save_every=5)  # +
trainer.train()
