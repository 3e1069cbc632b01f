import pytest
import torch

import milepost
from tests.support.toys import Regression, train


class Spiking(Regression):
    """At step 4, the first layer's gradient is a thousand times what it should be."""

    def training_step(self, data_batch, iteration):
        losses, output = super().training_step(data_batch, iteration)
        return {"total_loss": losses["total_loss"] + 1000 * (iteration == 4) * self.net[0].bias.sum()}, output


def test_the_probe_finds_the_layer_behind_a_clipped_spike(tmp_path):
    callbacks = [milepost.GradClipCallback(1.0), milepost.LayerNormsProbe()]
    run = train(tmp_path, model=Spiking(), callbacks=callbacks, save_ckpt_iter=1)

    grads = run.frame(["layer_grad/net/0", "layer_grad/net/3"])
    assert grads.loc[4, "layer_grad/net/0"] == pytest.approx(1000 * 8**0.5, rel=1e-3)
    assert grads.loc[4, "layer_grad/net/3"] < 10
    assert (grads**2).sum(axis=1).to_numpy() ** 0.5 == pytest.approx(run.curve("grad_norm/net").values, rel=1e-5)
    before, after = (milepost.load_checkpoint(run.checkpoints[step].path)["model"]["net"] for step in (3, 4))
    moved = torch.cat([(after[key] - before[key]).flatten() for key in ("3.weight", "3.bias")]).norm()
    assert run.curve("layer_update/net/3").values[3] == pytest.approx(moved.item(), rel=1e-5)


def test_a_pattern_chooses_the_layers(tmp_path):
    run = train(tmp_path, callbacks=[milepost.LayerNormsProbe("net/3")])
    assert [name for name in run.metrics if name.startswith("layer_")] == ["layer_grad/net/3", "layer_update/net/3"]
