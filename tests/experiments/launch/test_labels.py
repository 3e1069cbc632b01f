import pytest
import torch

import milepost
from milepost.cli import main
from milepost.core.store.checkpoints import holding


class Line(milepost.Method):
    def __init__(self, config):
        super().__init__(config)
        self.net = torch.nn.Linear(1, 1)

    def training_step(self, batch, iteration):
        return self.net(batch).square().mean()


def launch(*words, during=lambda: None, **own_keys):
    experiment = milepost.Experiment("line", Line)
    experiment.add_config({"trainer": {"max_iter": 2}, "dataloader_train": {"batch_size": 2}, **own_keys})

    @experiment.main
    def train():
        during()
        experiment.train(torch.ones(4, 1))

    experiment.run_commandline(["script", "with", *words])


def command(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    return stop.value.code


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_labels_in_the_config_outlast_edits_and_a_new_name(monkeypatch):
    launch("name=a", "tags=x,y", "notes=1.10", "group=007", "--comment", "said")
    assert sorted(milepost.open()["a"].notes.split()) == ["1.10", "said"]
    assert [command("tag", "a", "x", "--remove"), command("note", "a", ""), command("mv", "a", "b")] == [0, 0, 0]
    launch("name=b", "tags=x,y", "notes=1.10", "group=007", "--comment", "said")
    launch("fork=b@2", "name=c", "group=other")
    table = milepost.open().table(["tags", "notes", "group", "attempts"])
    assert table.to_numpy().tolist() == [[("y",), None, "007", 1], [("y",), None, "other", 2]]
    assert "config.group" not in milepost.open().table()
    monkeypatch.setattr(holding, "_READERS_SECONDS", 0)
    codes = []
    launch("replay=b@1..2", during=lambda: codes.append(command("rm", "b", "--yes")))
    assert codes == [2]


def test_a_scripts_own_key_named_group_stays_a_setting(capfd):
    launch("name=a", "group=8", group=4)
    run = milepost.open()["a"]
    assert (run.config["group"], run.group) == (8, None)
    with pytest.raises(SystemExit, match="2"):
        launch("name=a", "group=16", group=4)
    assert "group=8, not 16" in capfd.readouterr().err
