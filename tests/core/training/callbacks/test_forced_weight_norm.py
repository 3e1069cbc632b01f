from types import SimpleNamespace

import pytest
import torch

import milepost
from milepost.core.data.digits import Digits
from milepost.core.methods.dmd2 import DMD2
from milepost.core.methods.edm import EDM
from tests.support.denoisers import small_method
from tests.support.weight_norms import RowError, row_error


def test_it_works_by_hand_and_does_not_change_what_the_net_computes():
    net, x = small_method(EDM, net={"type": "edm2"}).net, torch.randn(2, 1, 8, 8)
    before = net(x, 1.0)
    assert row_error(net.parameters()) > 0.1
    milepost.ForcedWeightNormCallback().on_training_accum_step_begin(SimpleNamespace(net=net), None)
    assert row_error(net.parameters()) < 1e-3
    torch.testing.assert_close(net(x, 1.0), before, rtol=0, atol=1e-3)


@pytest.mark.parametrize("precision", ["fp32", "amp_bf16", "pure_bf16", "pure_fp16"])
def test_what_the_optimizers_step_has_unit_rows_and_the_teacher_is_left_alone(tmp_path, precision):
    fast = {"lr": 0.1}
    model = small_method(DMD2, {"type": "edm2"}, student_update_freq=2, net_optimizer=fast, fake_score_optimizer=fast)
    config = {"name": "a", "trainer": {"max_iter": 4}, "dataloader_train": {"batch_size": 4}}
    config["strategy"] = {"precision": precision, "recompute": True}
    callbacks = [milepost.ForcedWeightNormCallback(), RowError()]
    milepost.Trainer(config, callbacks=callbacks, root=tmp_path).run(model, Digits())
    run = milepost.open(tmp_path)["a"]
    assert run.curve("row_error/stepped").values.max() < 1e-3
    assert run.curve("row_error/used").values.max() < 1e-2
    assert row_error(model.teacher.parameters()) > 0.1


def test_a_net_without_the_method_gets_one_warning(capsys):
    callback, model = milepost.ForcedWeightNormCallback(), small_method(EDM)
    for step in (1, 2, 3):
        callback.on_training_accum_step_begin(model, None, iteration=step)
    assert capsys.readouterr().err.count("no forced_weight_normalization") == 1
