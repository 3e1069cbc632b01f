from types import SimpleNamespace

import pytest

import milepost


class Counting(milepost.Callback):
    order = []  # noqa: RUF012

    def __init__(self, label: str = "x", count: int = 0):
        self.label, self.count = label, count

    def on_train_begin(self, model, iteration=0):
        self.order.append((self.label, model, iteration))

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state_dict):
        self.count = state_dict["count"]


class Misspelt(milepost.Callback):
    def on_train_start(self, model, iteration=0):
        pass


def build(callbacks):
    return milepost.CallbackDict(SimpleNamespace(trainer=SimpleNamespace(callbacks=callbacks)), trainer="the trainer")


def test_callbacks_are_called_in_order_and_see_config_and_trainer():
    callbacks = build(
        {"b": {"_target_": Counting, "label": "b"}, "gone": None, "a": {"_target_": Counting, "label": "a"}}
    )
    Counting.order.clear()
    callbacks.on_train_begin("model", iteration=7)

    assert Counting.order == [("b", "model", 7), ("a", "model", 7)]
    assert callbacks["a"].trainer == "the trainer" and "gone" in callbacks["a"].config.trainer.callbacks


def test_a_list_is_named_by_position_and_state_is_kept_under_the_names():
    callbacks = build([{"_target_": Counting, "count": 1e2}, {"_target_": "milepost.ParamCountCallback"}])
    assert callbacks.state_dict() == {"callback_0": {"count": 100}, "callback_1": {}}

    callbacks.load_state_dict({"callback_0": {"count": 5}})
    assert callbacks["callback_0"].count == 5
    with pytest.raises(milepost.MilepostError, match="callback_0"):
        callbacks.load_state_dict({"callback_1": {}})


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"label": "a"}, "trainer.callbacks.mine has no _target_"),
        ({"_target_": "collections.OrderedDict"}, "OrderedDict.* is not a subclass of milepost.Callback"),
        ({"_target_": "milepost.EmaCallback"}, "Did you mean 'EMACallback'"),
        ({"_target_": "no_such_module.Probe"}, "cannot be imported"),
        ({"_target_": Misspelt}, "Misspelt.on_train_start matches no hook"),
        ({"_target_": Counting, "lable": "a"}, "'trainer.callbacks.mine.lable'. Did you mean 'label'"),
        ({"_target_": "milepost.EMACallback", "beta": 2}, "trainer.callbacks.mine.beta=2"),
    ],
)
def test_a_bad_entry_is_named(entry, message):
    with pytest.raises(milepost.MilepostError, match=message):
        build({"mine": entry})
