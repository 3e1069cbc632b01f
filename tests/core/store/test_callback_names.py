"""The names under which callbacks are stored."""

import pytest

import milepost
from milepost.core.store.callback_names import BUILT_IN_CALLBACKS, migrate_names
from milepost.core.store.plain_data.plain import to_plain
from milepost.experiments.launch.config_layers import merge
from tests.support.toys import train

HOME = milepost.EMACallback.__module__
SPELLINGS = [milepost.EMACallback, "milepost:EMACallback", f"{HOME}.EMACallback", f"{HOME}:EMACallback"]


class EMACallback(milepost.EMACallback):
    """A user's, of the same name."""


def test_the_table_has_every_public_callback_and_its_module():
    public = {name: getattr(milepost, name) for name in milepost.__all__ if name != "Callback"}
    assert {
        f"milepost.{name}": value.__module__
        for name, value in public.items()
        if isinstance(value, type) and issubclass(value, milepost.Callback)
    } == BUILT_IN_CALLBACKS


def test_a_built_in_has_one_stored_name_so_a_resume_may_spell_it_otherwise(tmp_path):
    for last, target in enumerate(SPELLINGS, 1):
        run = train(tmp_path, max_iter=last, callbacks={"ema": {"_target_": target}})
        stored = (tmp_path / f"a/attempts/{last:04d}/attempt.json").read_text()
        assert '"_target_": "milepost.EMACallback"' in stored and run.step == last


def test_another_spelling_of_a_built_in_keeps_its_arguments():
    before = {"ema": {"_target_": "milepost.EMACallback", "beta": 0.5}}
    assert merge(before, {"ema": {"_target_": f"{HOME}:EMACallback"}})["ema"]["beta"] == 0.5
    assert "beta" not in merge(before, {"ema": {"_target_": "mine.EMACallback"}})["ema"]


def test_other_names_and_text_stay_as_they_are():
    assert to_plain(EMACallback, "it") == f"{__name__}.EMACallback"
    texts = [
        *("milepost_extras.EMACallback", "milepost.observers.progress.EMACallback", "milepost:Trainer", "mine:Probe"),
        *(f"{HOME}.EMACallback.Inner", f"{HOME}.EMACallback is slow", "see milepost.core.callbacks.ema.EMACallback"),
    ]
    assert to_plain(texts, "it") == migrate_names(texts) == texts


@pytest.mark.parametrize("mark", [".", ":"])
def test_a_module_that_has_moved_is_refused_with_the_name_to_write(tmp_path, mark):
    with pytest.raises(milepost.UsageError, match=r"has moved\. Write milepost\.EMACallback$"):
        train(tmp_path, callbacks={"ema": {"_target_": f"milepost.core.callbacks.ema{mark}EMACallback"}})
