import pytest

import milepost
from tests.support.examples import EXAMPLES, assert_same_result, copy_example

SHORTER = {
    "epochs": ("run.epochs(10)", "run.epochs(3)"),
    "language_model": ("BATCHES = 450", "BATCHES = 90"),
    "with_accelerate": ("EPOCHS = 10", "EPOCHS = 2"),
    "reinforcement": ("UPDATES = 300", "UPDATES = 80"),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_survives_a_kill_and_a_stop_and_both_resumes_are_verified(launch, tmp_path, name):
    script = copy_example(name, tmp_path, SHORTER[name])
    unbroken = launch(script, env={"MILEPOST_ROOT": "unbroken"})
    launch(script, env={"STOP": "34 SIGKILL"}).expect(-9)
    launch(script, env={"STOP": "67 SIGTERM"}).expect(143)
    assert launch(script).expect().output.count("is verified") == 1
    unbroken.expect()
    run = milepost.open(tmp_path / "runs")[name]
    assert_same_result(run, milepost.open(tmp_path / "unbroken")[name])
    assert [(one.verdict, one.inexact) for one in run.attempts[1:]] == [("verified", [])] * 2
