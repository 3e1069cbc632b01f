"""One EMA update of a Transformer with 30 million parameters, beside ema-pytorch and a plain copy."""

import copy
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace

import torch
from ema_pytorch import EMA
from torch import nn

import milepost
from benchmarks.measure import Row, listed, seconds, side_by_side

BETA, ROUNDS = 0.999, 100


def rows() -> Iterator[Row]:
    net = nn.Sequential(*(nn.TransformerEncoderLayer(320, 5, 1280) for _ in range(24)))
    model, callback = SimpleNamespace(net=net, ema=copy.deepcopy(net)), milepost.EMACallback(beta=BETA)
    callback.on_model_init_end(model)
    # Their warm-up is switched off by a least β that equals the greatest.
    options = {"beta": BETA, "min_value": BETA, "update_after_step": -1, "update_every": 1}
    peers = {"ema-pytorch": EMA(net, **options), "ema-pytorch with foreach": EMA(net, **options, use_foreach=True)}
    for peer in peers.values():
        peer.update()  # The first one only copies.
        peer.update()
    sources = [parameter.detach() for parameter in net.parameters()]
    copies = [source.clone() for source in sources]
    torch._foreach_add_(sources, 1.0)  # So that the averages have somewhere to go.
    updates = {
        "Milepost": partial(callback.on_training_step_end, model, iteration=1),
        **{name: peer.update for name, peer in peers.items()},
        "copy": partial(torch._foreach_copy_, copies, sources),
    }
    times = side_by_side({name: partial(seconds, update) for name, update in updates.items()}, ROUNDS)
    for peer in peers.values():
        torch.testing.assert_close(peer.ema_model.state_dict(), model.ema.state_dict())
    lead, cost = min(times[name] for name in peers) / times["Milepost"], times["Milepost"] / times["copy"]
    yield Row(
        f"EMA update, {sum(map(torch.numel, sources)) / 1e6:.0f}M parameters",
        f"{lead:.2f}× as fast as ema-pytorch; {cost:.2f}× a copy",
        "ahead of it; within 1.15×",
        lead > 1 and cost <= 1.15,
        listed(times, "ms", 1e3),
    )
