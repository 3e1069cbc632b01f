import json
import os
import subprocess
import sys

import pytest

import milepost


def strict_json(text):
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


def words(text):
    return [line.split() for line in text.splitlines()]


def test_ls_lists_runs_with_the_root_before_or_after_its_name(cli, root):
    listed = cli("ls", "--root", root)
    assert [line[:3] for line in words(listed.out)[1:]] == [["a", "COMPLETED", "4"], ["b", "COMPLETED", "4"]]
    assert cli("--root", root, "ls") == listed


def test_a_missing_root_is_an_error_except_for_ls(cli):
    assert cli("ls") == (0, "There are no runs in runs yet.\n", "")
    assert cli("ls", "--json").out == "[]\n"
    code, _, err = cli("show", "a")
    assert code == 2 and err.startswith("milepost: error: there is no folder runs")


@pytest.mark.parametrize("damage", [lambda text: text[:40], lambda text: json.dumps(json.loads(text) | {"config": 1})])
def test_a_damaged_run_does_not_hide_the_others(cli, root, damage):
    (record,) = (root / "a").glob("attempts/*/attempt.json")
    record.write_text(damage(record.read_text()))
    code, out, err = cli("ls", "--root", root, "--json")
    assert {row["name"]: row["status"] for row in strict_json(out)} == {"a": "UNREADABLE", "b": "COMPLETED"}
    assert code == 0 and "cannot read run 'a'" in err


def test_show_gives_attempts_checkpoints_last_values_and_config(cli, root):
    lines = words(cli("show", root / "a").out)
    for expected in (["status", "COMPLETED"], ["loss", "0.25", "4", "4"], ["optimizer.lr", "0.25"]):
        assert expected in lines
    assert [line[0] for line in lines if line and line[-1].endswith(".h5")] == ["0", "2", "4"]
    assert any(line[1:4] == ["COMPLETED", "0", "4"] for line in lines)


def test_json_stays_valid_with_nan(cli, root):
    metrics = strict_json(cli("show", "a", "--root", root, "--json").out)["metrics"]
    assert (metrics["score"]["last"], metrics["loss"]["last"]) == ("NaN", 0.25)


def test_users_text_is_neither_markup_nor_escapes_nor_cut_off(cli):
    name = "[bold red]:smile:" + "long" * 40
    with milepost.start(name, root="runs", config={"tags": ["[/x]\x1b[2J"], "\x9b\n": "\x07"}) as run:
        list(run.steps(1))
    for out in (cli("ls").out, cli("show", name).out):
        assert name in out and r"[/x]\x1b[2J" in out
        assert out.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["show", "aa"], "Did you mean 'a'"),
        (["plot", "a", "-m", "los"], "Did you mean 'loss'"),
        (["plot", "a", "--out", "x.gif"], "must end in .png, .pdf or .svg"),
        (["sample", "a", "--n", "0"], "--n"),
        (["sample", "a", "--out", "x.gif"], "must end in .npz or .png"),
        (["sample", "a"], "in a loop of your own"),
        (["export", "a@3", "x.pth"], "no checkpoint at step 3"),
        (["ls", "mongodb://me:hunter2@place/db"], "mongodb://***@place/db"),
    ],
)
def test_bad_usage_is_one_line_and_exit_code_2(cli, root, arguments, message):
    code, out, err = cli("--root", root, *arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("milepost: error: ") and message in err


@pytest.mark.parametrize(("name", "start"), [("x.PNG", b"\x89PNG"), ("x.pdf", b"%PDF"), ("x.svg", b"<?xml")])
def test_plot_writes_the_format_that_the_suffix_names(cli, root, tmp_path, name, start):
    assert cli("plot", "a", "b", "-m", "loss", "--root", root, "--out", name).code == 0
    assert (tmp_path / name).read_bytes().startswith(start)


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [(["ls"], {"torch", "pandas", "matplotlib", "pymongo"}), (["show", "a"], {"torch"}), (["plot", "a"], {"torch"})],
)
def test_reading_commands_leave_heavy_libraries_alone(root, tmp_path, arguments, unwanted):
    command = [sys.executable, "-X", "importtime", "-m", "milepost", "--root", root, *arguments]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in log.splitlines()}
    assert "typer" in imported and not imported & unwanted


def test_a_closed_pipe_is_quiet(root):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "milepost", "show", root / "a"]
    with os.fdopen(writing, "w") as pipe:
        assert subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE).stderr == b""


def test_commands_give_the_same_answers_from_mongodb(cli, mongo_url):
    with milepost.start("a", root="runs", config={"lr": 0.5}, mongo=mongo_url) as run:
        for step in run.steps(3):
            run.log({"loss": 1 / step})
    for command in (["ls", "--json"], ["show", "a", "--json"], ["export", "a", "x.h5"]):
        from_folder = cli(*command)
        assert from_folder.code == 0 and cli(*command, "--root", mongo_url) == from_folder
