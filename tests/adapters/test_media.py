"""Media that a framework's own ways of logging are given."""

SCRIPT = "tests/support/attached_media.py"


def texts(run):
    return {name: [(item.step, item.load()) for item in run.media(name)] for name in run.media_names}


def test_lightning_logs_them_in_steps_hooks_and_tests_but_not_in_its_sanity_check(launch, runs):
    launch(SCRIPT, "lightning", 4).expect(-9)
    launch(SCRIPT, "lightning").expect()
    found = texts(runs()["a"])
    assert found["step_text"] == found["direct"] == [(1, "killed"), (2, "killed"), (3, "whole"), (4, "whole")]
    assert [step for step, _ in found["validation"]] == [2, 2, 4, 4]
    assert [step for step, _ in found["epoch_text"]] == [2, 4]
    assert found["test"] == [(4, "whole")] * 2


def test_transformers_logs_them_among_its_metrics_and_still_saves_its_history(launch, runs):
    launch(SCRIPT, "transformers").expect()
    expected = {"early": [(0, "whole")], "eval_answer": [(2, "whole"), (4, "whole")], "late": [(4, "whole")]}
    assert texts(runs()["a"]) == expected
    assert [runs()["a"].curve(f"own/{name}").steps.tolist() for name in ("early", "late")] == [[3], [2]]
