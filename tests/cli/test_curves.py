import csv
import io
import json
import math
from contextlib import suppress
from urllib.parse import unquote

import h5py
import numpy as np
import pytest

import milepost

VALUES = [1 / 3, math.nan, math.inf, -math.inf, 5e-324, -0.0, 1.7976931348623157e308, 0.1 + 0.2]


def train(name, metrics, values=VALUES, crash_at=None):
    with suppress(ZeroDivisionError), milepost.start(name, {"batch_size": 2}, root="runs", save_every=2) as run:
        for step in run.steps(len(values)):
            run.log(dict.fromkeys(metrics, values[step - 1]))
            if step == crash_at:
                raise ZeroDivisionError


def rows(text):
    return list(csv.DictReader(io.StringIO(text)))


def read(path):
    if path.suffix == ".csv":
        return {key: [row[key] for row in rows(path.read_text())] for key in ("step", "value", "time")}
    if path.suffix == ".json":
        return json.loads(path.read_text(), parse_constant=lambda word: pytest.fail(f"{word} is no JSON"))["curves"][0]
    with h5py.File(path) as file:
        return {key: column[()] for key, column in file["a/loss%2Ftotal"].items()}


@pytest.mark.parametrize("suffix", [".csv", ".json", ".h5"])
def test_every_point_survives_bit_for_bit(cli, tmp_path, suffix):
    train("a", ["loss/total", "other"])
    path = tmp_path / f"x{suffix}"
    assert cli("curves", "a", "-m", "loss", "--out", path).code == 0
    found = read(path)
    assert list(map(int, found["step"])) == list(range(1, 9))
    assert [float(value).hex() for value in found["value"]] == [value.hex() for value in VALUES]
    assert list(map(float, found["time"])) == milepost.open("runs")["a"].curve("loss/total").times.tolist()


def test_names_are_neither_formulas_nor_paths(cli):
    metrics = ["=1+1", "@sum", "-x", 'a,"b', "a", "a/b", "a%2Fb", ".", "../up", "/top"]
    train("+a", metrics, [1.0])
    table = rows(cli("curves", "+a").out)
    assert {row["run"] for row in table} == {"'+a"}
    assert {row["metric"] for row in table} == {"'=1+1", "'@sum", "'-x", *metrics[3:]}
    cli("curves", "+a", "--out", "x.h5")
    with h5py.File("x.h5") as file:
        assert list(file) == ["+a"] and sorted(map(unquote, file["+a"])) == sorted(metrics)
        assert all(set(group) == {"step", "value", "time"} for group in file["+a"].values())


def test_tails_are_given_on_request_and_marked(cli):
    train("a", ["m"], [1, 2, 30, 40], crash_at=3)
    train("a", ["m"], [1, 2, 3, 4])
    assert [row["value"] for row in rows(cli("curves", "a").out)] == ["1.0", "2.0", "3.0", "4.0"]
    table = rows(cli("curves", "a", "--tails", "--x", "images").out)
    assert [(row["value"], row["images"], row["tail"]) for row in table[-2:]] == [("4.0", "8", "0"), ("30.0", "6", "1")]
    printed = json.loads(cli("curves", "a", "--tails", "--json").out)["curves"]
    assert [(one["tail"], one["step"]) for one in printed] == [(0, [1, 2, 3, 4]), (1, [3])]
    cli("curves", "a", "--tails", "--out", "x.h5")
    with h5py.File("x.h5") as file:
        assert file["a/m/tail-1/value"][()].tolist() == [30]


def test_smoothing_comes_before_thinning(cli):
    train("a", ["m"], [1.0] * 19 + [3.0])
    table = rows(cli("curves", "a", "--smooth", 0.5, "--max-points", 6).out)
    assert len(table) <= 6
    np.testing.assert_allclose(float(table[-1]["value"]), np.average([1] * 19 + [3], weights=2.0 ** np.arange(20)))


def test_bad_requests_and_a_damaged_run_write_nothing(cli, tmp_path):
    train("a", ["loss"], [1.0])
    for arguments, message in [
        (["aa"], "Did you mean 'a'"),
        (["a", "-m", "los"], "Did you mean 'loss'"),
        (["a", "--out", "x.txt"], ".csv, .json or .h5"),
        (["a", "--out", "x.csv", "--json"], "contradicts"),
        (["a", "--x", "epoch"], "'step', 'images' or 'time'"),
        (["a", "--smooth", "1"], "less than 1"),
    ]:
        code, out, err = cli("curves", *arguments)
        assert (code, out) == (2, "") and message in err, arguments
    (tmp_path / "runs/a/attempts/0001/attempt.json").write_text("{")
    code, _, err = cli("curves", "a", "--out", "x.csv")
    assert code == 1 and "is damaged" in err and not list(tmp_path.glob("*x.*"))


def test_a_logged_curve_is_a_column_in_every_format(cli, tmp_path):
    with milepost.start("a", root="runs") as run:
        for step in run.steps(2):
            run.log({"loss": step, "seen/tokens": step / 2})
    line = ("curves", "a", "-m", "loss", "--x", "seen/tokens")
    assert [row.rpartition(",")[2] for row in cli(*line).out.split()] == ["seen/tokens", "0.5", "1.0"]
    assert json.loads(cli(*line, "--json").out)["curves"][0]["seen/tokens"] == [0.5, 1]
    cli(*line, "-o", "a.h5")
    with h5py.File(tmp_path / "a.h5") as file:
        assert file["a/loss/seen%2Ftokens"][:].tolist() == [0.5, 1]
