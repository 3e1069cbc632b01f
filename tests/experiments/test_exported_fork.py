import shutil

import milepost
from milepost.core.checkpoint.export import export_checkpoint
from tests.support.compare import assert_same_run

SCRIPT = "experiments/dmd2.py"


def test_an_exported_file_forks_as_its_run_does_with_no_teacher_at_hand(runs, launch, tmp_path):
    middle, last = runs["dmd2"].checkpoints[1], runs["dmd2"].step
    export_checkpoint(middle.path, tmp_path / "x.h5")
    rest, longer = ("name=b", "model.net_optimizer.lr=1e-4"), f"trainer.max_iter={last + 5}"
    launch(SCRIPT, "with", f"fork=dmd2@{middle.step}", *rest, longer).expect()
    shutil.move(tmp_path / "runs", tmp_path / "first_machine")

    launch(SCRIPT, "with", "fork=x.h5", *rest).expect()
    (tmp_path / "x.h5").unlink()
    launch(SCRIPT, "with", "fork=x.h5", *rest, longer).expect()

    assert list(runs) == ["b"] and len(runs["b"].attempts) == 3
    assert_same_run(runs["b"], milepost.open(tmp_path / "first_machine")["b"])
