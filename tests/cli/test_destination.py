import pytest

import milepost


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "line",
    [
        "curves a -o store/a/run.json",
        "curves a -o store/b/attempts/0001/attempt.json",
        "export a@2 store/a/checkpoints/step-00000004-attempt-0001.h5",
        "ema a --sigma-rel 0.1 -o store/b/checkpoints/step-00000004-attempt-0001.h5",
        "plot a -o store/a/attempts/0001/artifacts/samples.png",
        "report -o store/a/attempts/0001/artifacts/report.html",
        "sample a -o store/a/attempts/0001/artifacts/samples.png",
    ],
)
def test_no_output_takes_the_place_of_a_runs_own_file(cli, root, line):
    before = contents(root)
    code, _, err = cli("--root", root, *line.split())
    assert code == 2 and "keeps its own files" in err
    assert contents(root) == before


def test_only_an_export_replaces_an_exported_run(cli, root):
    assert cli("export", "a@2", "x.h5", "--root", root).code == cli("export", "a", "x.h5", "--root", root).code == 0
    for line in ("--root x.h5 curves a", "--root store curves a", "--root store ema a --sigma-rel 0.1"):
        code, _, err = cli(*line.split(), "-o", "x.h5")
        assert code == 2 and "exported run" in err
    assert milepost.open("x.h5").step == 4


@pytest.mark.parametrize("out", ["store/a/curves.h5", "new/folder/curves.csv"])
def test_any_other_place_will_do_again_and_again(cli, root, out):
    assert [cli("curves", "a", "-o", out, "--root", root).code for _ in range(2)] == [0, 0]
