import pty
import re
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from types import SimpleNamespace

import pytest
import torch

from milepost.observers.progress import ProgressCallback
from tests.support.by_hand import end_step


def run(metrics, steps):
    """Steps of half a second each, out of 105."""
    callback = ProgressCallback()
    callback.config = SimpleNamespace(trainer=SimpleNamespace(max_iter=105, logging_iter=2))
    callback.trainer, callback._clock = SimpleNamespace(progress_metrics=metrics), lambda: 0.0
    callback.on_train_begin(None, iteration=steps[0] - 1)
    for step in steps:
        callback._clock = lambda step=step: (step - steps[0] + 1) / 2
        end_step(callback, None, step)
    return callback


@contextmanager
def terminal(monkeypatch):
    """A real terminal of 80 columns; what it was sent is in `.text` afterwards."""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    (reader, writer), screen, sent = pty.openpty(), SimpleNamespace(), b""
    with open(writer, "w", encoding="utf-8") as screen.stream:
        yield screen
    with open(reader, "rb", buffering=0) as source, suppress(OSError):
        while chunk := source.read(4096):
            sent += chunk
    screen.text = sent.decode()


def test_plain_lines_count_only_this_attempt(capsys):
    run({"[red]loss": torch.tensor(0.25)}, range(101, 106)).on_validation_end(None, iteration=105)
    assert capsys.readouterr().out.splitlines() == [
        "step 102/105  2.0 steps/s  ETA 0:00:02  [red]loss=0.25",
        "step 104/105  2.0 steps/s  ETA 0:00:00  [red]loss=0.25",
        *["step 105/105  2.0 steps/s  ETA 0:00:00  [red]loss=0.25"] * 2,
    ]


def test_a_name_of_its_own_warns_once():
    with pytest.warns(UserWarning, match="'step'") as caught:
        run({"step": 1.0}, range(1, 7))
    assert len(caught) == 1


def test_the_bar_is_one_line_under_prints_and_restores_the_terminal(monkeypatch):
    with terminal(monkeypatch) as screen, redirect_stderr(screen.stream), redirect_stdout(screen.stream):
        callback = run({"[/b]\n": 1.0, "long " * 40: 2.0}, range(1, 4))
        print("[/oops] :smile:")
        print("[/unfinished]", end="")
        callback.on_app_end(None)
        assert sys.stdout is sys.stderr is screen.stream
    assert screen.text.rindex("\x1b[?25h") > screen.text.rindex("\x1b[?25l")
    lines = [line.split("\r")[-1] for line in re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", screen.text).split("\r\n")]
    first, second, bar, rest = lines
    assert (first, second, rest) == ("[/oops] :smile:", "[/unfinished]", "")
    assert "step 3/105  2.0 steps/s  ETA 0:00:51  [/b] =1  long" in bar
    assert len(bar) < 80


def test_a_redirected_stdout_keeps_its_prints(monkeypatch, capsys):
    with terminal(monkeypatch) as screen, redirect_stderr(screen.stream):
        callback = run({}, range(1, 3))
        print("result")
        callback.on_app_end(None)
    assert capsys.readouterr().out == "result\n"
    assert "step 2/105" in screen.text
