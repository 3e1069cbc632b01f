"""Ranks that train an adapter of a sharded GPT-2 behind torch.compile, and leave its base and its outputs behind."""

import peft
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import milepost

dist.init_process_group("gloo")
if dist.get_rank() == 0:
    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained("base")
dist.barrier()
base = transformers.GPT2LMHeadModel.from_pretrained("base")
model = peft.get_peft_model(base, peft.LoraConfig(r=2))
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
for part in (*base.transformer.h, base, model):
    fully_shard(part, mesh=mesh)
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
ids = torch.tensor([[3, 1, 4, 1, 5, 9], [2, 6, 5, 3, 5, 8]])
with milepost.start("a", state={"model": torch.compile(model, backend="eager"), "optimizer": optimizer}) as run:
    for _ in run.steps(2):
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
with torch.no_grad():
    outputs = model.eval()(input_ids=ids).logits
if dist.get_rank() == 0:
    torch.save(outputs, "outputs.pt")
dist.destroy_process_group()
