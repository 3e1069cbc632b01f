from types import SimpleNamespace

from torch import nn

from milepost.observers.param_count import ParamCountCallback
from tests.support.by_hand import logged_by


def test_counts_are_printed_and_a_resume_adds_only_system_points(capsys):
    model, callback = SimpleNamespace(net=nn.Linear(100, 10), ema=None), ParamCountCallback()
    model.net.bias.requires_grad_(False)
    points = logged_by(callback)
    callback.on_train_begin(model)
    assert capsys.readouterr().err == "milepost: parameters: net 1,010 (1,000 trainable)\n"
    callback.on_train_begin(model, iteration=5)
    assert points == {
        "param_count/net/total": [1010],
        "param_count/net/trainable": [1000],
        "system/param_count/net/local": [1010, 1010],
    }
