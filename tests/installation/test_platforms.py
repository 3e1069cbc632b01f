"""The fallbacks for systems that lack the calls of POSIX."""

import subprocess
import sys

import pytest

import milepost
from milepost.observers.outlets.board.serve import serving
from tests.support import own_loop
from tests.support.compare import assert_same_run
from tests.support.processes import PROJECT

# torch chooses its calls by the platform's name, so it is imported while they are there.
WITHOUT_POSIX = """
import os, signal, sys
from contextlib import suppress
import torch

for name in "writev preadv pread pwrite posix_fadvise fdatasync killpg setsid O_DIRECTORY O_NOFOLLOW".split():
    vars(os).pop(name, None)
for name in "SIGUSR1 SIGPIPE SIGHUP SIGKILL pthread_sigmask".split():
    vars(signal).pop(name, None)

from milepost.cli import main
from tests.support import own_loop

with suppress(ZeroDivisionError):
    own_loop.train(root=sys.argv[1], during=lambda run, step, state: 1 / (step - 6))
own_loop.train(root=sys.argv[1], workers=1)
main(["verify", "a", "--root", sys.argv[1]])
"""


def test_a_loop_saves_resumes_and_is_read_without_posix_calls(tmp_path):
    command = [sys.executable, "-c", WITHOUT_POSIX, tmp_path / "bare"]
    done = subprocess.run(command, cwd=PROJECT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    run = milepost.open(tmp_path / "bare")["a"]
    assert "continues from step 4" in done.stderr and "intact" in done.stdout
    assert_same_run(run, own_loop.train(root=tmp_path / "unbroken"))


def test_the_board_says_that_it_does_not_run_on_windows(monkeypatch, tmp_path):
    with monkeypatch.context() as patch, pytest.raises(milepost.UsageError, match="needs Linux"):
        patch.setattr(sys, "platform", "win32")
        serving(tmp_path, None, 0, sorted).__enter__()
