"""A run in a real process: with threads, forked children, other runs, and nobody left to read its output."""

import logging
import os
import pty
import shutil
import signal
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import milepost
from milepost.core.errors import WriteError
from tests.support.toys import train as train_toy


@pytest.fixture
def script(launch, tmp_path):
    def start(text):
        (tmp_path / "script.py").write_text("import os, signal, sys, torch, milepost\n" + textwrap.dedent(text))
        return launch(tmp_path / "script.py")

    return start


def output_of(name="a"):
    return Path(f"runs/{name}/attempts/0001/output.log").read_text()


def test_points_from_threads_are_all_kept_in_the_order_of_their_steps(stored):
    def report():
        for _ in range(5000):
            run.log({"load": 0.5})

    threads = [threading.Thread(target=report) for _ in range(3)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with milepost.start("a") as run:
            for step in run.steps(10**9):
                run.log({"loss": 1.0})
                for thread in threads if step == 1 else ():
                    thread.start()
                if not any(thread.is_alive() for thread in threads):
                    break
    finally:
        sys.setswitchinterval(interval)
    steps = stored().curve("load").steps
    assert len(steps) == 15000 and len(set(steps)) > 1 and (np.diff(steps) >= 0).all()


def test_a_forked_child_is_refused_and_its_exit_leaves_the_run_alone(script, stored, saved):
    process = script("""
        with milepost.start("a") as run:
            for step in run.steps(4):
                run.log({"x": step})
                if step < 4 and os.fork() == 0:
                    for call in (lambda: run.log({"y": 1}), run.save, run.wait, lambda: run.add_artifact("f", b"")):
                        try:
                            call()
                        except milepost.UsageError as error:
                            print(error)
                    if step == 1:
                        sys.exit(0)
                    if step == 2:
                        break
                elif step < 4:
                    print("child", os.wait()[1] >> 8, milepost.open()["a"].status)
    """).expect()
    assert process.output.count("belongs to the process that started it") == 3 * 4 + 1  # The third takes a step, too.
    assert [line for line in process.output.splitlines() if line.startswith("child")] == [
        f"child {code} RUNNING" for code in (0, 0, 1)
    ]
    assert (stored().status, saved(), stored().metrics, len(stored().artifacts)) == ("COMPLETED", [0, 4], ["x"], 0)


def test_a_forked_child_can_have_a_run_of_its_own(script, stored, saved):
    script("""
        with milepost.start("a") as run:
            for step in run.steps(2):
                if step == 1 and os.fork() == 0:
                    with milepost.start("b") as own:
                        for step in own.steps(9):
                            if step == 3:
                                signal.raise_signal(signal.SIGTERM)
                elif step == 1:
                    assert os.wait()[1] >> 8 == 143
    """).expect()
    assert (stored("a").status, stored("b").status, saved("b")) == ("COMPLETED", "INTERRUPTED", [0, 3])


def test_a_child_is_forked_only_between_the_blocks_of_a_busy_thread(script):
    script("""
        import threading, time
        from milepost.core.children import delaying_children

        lock, begun = threading.Lock(), threading.Event()

        def work():
            while True:
                with delaying_children(), lock:
                    begun.set()
                    time.sleep(0.05)
                    with delaying_children():  # While a fork is waiting for the outer one.
                        pass

        threading.Thread(target=work, daemon=True).start()
        for _ in range(3):
            begun.clear()
            begun.wait()
            if not (child := os.fork()):
                with delaying_children():
                    os._exit(lock.locked())
            assert os.waitpid(child, 0)[1] == 0
    """).expect()


def test_no_thread_of_a_run_calls_torch_or_imports_while_a_child_could_be_forked(script):
    """A worker that is forked during torch's first `double()`, for a fingerprint, would hang in libc."""
    script("""
        import threading
        from milepost.core.children import _blocks

        calls = {True: set(), False: set()}

        def note(frame, event, function):
            is_delaying = threading.get_ident() in _blocks
            if event == "call" and frame.f_code.co_name == "_find_and_load":
                calls[is_delaying].add(frame.f_locals["name"])
            elif event == "call" and frame.f_globals.get("__name__") == "PIL.Image":  # It imports its plugins on use.
                calls[is_delaying].add("Pillow")
            elif event == "c_call":
                if isinstance(function.__self__, torch.Tensor) or str(function.__module__).startswith("torch"):
                    calls[is_delaying].add(function.__name__)

        threading.setprofile(note)
        with milepost.start("a", state={"model": torch.nn.Linear(2, 2)}, save_every=2, system=True) as run:
            for step in run.steps(4):
                run.log({"picture": milepost.Image(torch.rand(3, 8, 8)), "weights": milepost.Histogram(torch.rand(9))})
        assert calls[True] >= {"double", "sum", "Pillow"} and not calls[False], calls
    """).expect()


def test_a_child_that_a_hook_forks_is_refused_and_ends_without_the_last_hook(script, stored):
    process = script("""
        from tests.support.toys import train

        class Forking(milepost.Callback):
            def on_model_init_end(self, model):
                os.wait() if os.fork() else sys.exit(0)

            def on_training_step_begin(self, model, iteration=0):
                self.log("x", 1.0)
                if os.fork():
                    return os.wait()
                for call in (lambda: self.log("x", 2.0), lambda: self.trainer.add_artifact("f", b"")):
                    try:
                        call()
                    except milepost.UsageError as error:
                        print(error)
                sys.exit(0)

            def on_app_end(self, model, iteration=0):
                print("the end")

        train("runs", callbacks=[Forking()], max_iter=2)
    """).expect()
    assert (process.output.count("the end"), stored().status, stored().step) == (1, "COMPLETED", 2)
    assert process.output.count("a DataLoader's worker") == 4


@pytest.mark.parametrize(
    ("opened", "steps", "saved_in_b"),
    [("ab", "a.steps(9)", []), ("ba", "a.steps(9)", []), ("ab", "zip(a.steps(9), b.steps(9))", [0, 3])],
)
def test_a_stop_signal_saves_the_step_with_two_runs_open(script, stored, saved, opened, steps, saved_in_b):
    first, second = opened
    script(f"""
        with milepost.start("{first}") as {first}, milepost.start("{second}") as {second}:
            for _ in {steps}:
                if a.step == 3:
                    signal.raise_signal(signal.SIGTERM)
                    with milepost.start("short") as short:
                        short.log({{"x": 1}})
                a.log({{"x": 1}})
    """).expect(143)
    assert [stored(name).status for name in ("a", "b", "short")] == ["INTERRUPTED", "INTERRUPTED", "COMPLETED"]
    assert (saved("a"), saved("b"), stored("a").curve("x").steps[-1]) == ([0, 3], saved_in_b, 3)


def test_an_earlier_handler_that_uses_the_run_still_gets_to_its_end(script, saved):
    process = script("""
        def requeue(number, frame):
            run.log({"stopped": 1})
            run.save()
            run.wait()
            sys.exit(7)

        signal.signal(signal.SIGUSR2, requeue)
        with milepost.start("a") as run:
            for step in run.steps(9):
                signal.raise_signal(signal.SIGUSR2)
    """).expect(7)
    assert "so log() does nothing" in process.output and saved() == [0, 1]


def test_runs_that_close_in_any_order_put_back_the_handlers_and_the_streams():
    before = signal.getsignal(signal.SIGTERM), sys.stdout, sys.stderr
    first, second = milepost.start("a"), milepost.start("b")
    with first:
        print("both")
    with second:
        assert signal.getsignal(signal.SIGTERM) != before[0]
        print("only b")
    assert (signal.getsignal(signal.SIGTERM), sys.stdout, sys.stderr) == before
    assert (output_of("a"), output_of("b")) == ("both\n", "both\nonly b\n")


@pytest.mark.parametrize("connect", [os.pipe, pty.openpty], ids=["pipe", "terminal"])
def test_training_outlives_the_reader_of_its_output(connect, stored, monkeypatch):
    reader, writer = connect()
    with open(writer, "w") as stream:
        monkeypatch.setattr(sys, "stdout", stream)
        with milepost.start("a") as run:
            os.close(reader)
            for step in run.steps(2):
                print("step", step, flush=True)
        print("after the run", flush=True)
    assert (stored().status, output_of()) == ("COMPLETED", "step 1\nstep 2\n")


UNCHECKED = "the resume of run 'a' is unchecked: nothing was recorded after step 1"


def test_earlier_logging_handlers_are_captured_and_show_each_line_once(capsys, monkeypatch):
    handler = logging.StreamHandler()
    monkeypatch.setattr(logging.getLogger(), "handlers", [handler])
    logging.getLogger("mine").setLevel(logging.WARNING)  # Sacred may have set the root's in an earlier test.
    for last in (1, 2):
        with milepost.start("a") as run:
            list(run.steps(last))
            logging.getLogger("mine").warning("at %d", last)
    assert handler.stream is sys.stderr
    assert capsys.readouterr().err == "at 1\nrun 'a' continues from step 1\n" + UNCHECKED + "\nat 2\n"
    assert output_of() == "at 1\n"


def test_the_logger_takes_a_level_and_handlers_of_the_programs_own(capsys, caplog):
    for last in (1, 2):
        with milepost.start("a") as run:
            list(run.steps(last))
    lines = ["run 'a' continues from step 1", UNCHECKED]
    assert caplog.record_tuples == [("milepost", logging.INFO, line) for line in lines]
    assert capsys.readouterr().err == "".join(f"milepost: {line}\n" for line in lines)
    with caplog.at_level(logging.WARNING, "milepost"), milepost.start("a") as run:
        list(run.steps(3))
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("remove", [shutil.rmtree, lambda path: os.rename(path, "moved")], ids=["deleted", "moved"])
@pytest.mark.parametrize("then", ["run.log({'x': 1})", "run.save()", "run.add_artifact('f', b'')", "print('x')"])
def test_a_suspended_process_spares_the_new_run_of_its_name(script, remove, then):
    def files():
        return {path: path.read_bytes() for path in Path("runs").rglob("*") if path.is_file()}

    old = script(f"""
        with milepost.start("a", keep_last=1, keep_first=False) as run:
            for step in run.steps(3):
                if step == 2:
                    run.wait()
                    print("suspended")
                    os.kill(os.getpid(), signal.SIGSTOP)
                    {then}
    """).wait_for("suspended")
    remove("runs/a")
    with milepost.start("a", save_every=1) as run:
        for _ in run.steps(3):
            run.log({"x": 2})
    before = files()
    while old.code is None:  # It may not have stopped itself yet.
        old.send(signal.SIGCONT)
        threading.Event().wait(0.02)
    assert "another run has taken this folder's place" in old.expect(1).output
    assert files() == before


def test_a_lock_file_that_a_cleaner_removes_ends_training_only_once_another_launch_has_come(stored):
    with pytest.raises(WriteError, match="another run has taken"), milepost.start("a") as run:
        os.remove("runs/a/lock")
        list(run.steps(1))
        run.wait()
        with milepost.start("a") as second:
            list(second.steps(2))
        list(run.steps(3))
    assert (stored().status, stored().step) == ("COMPLETED", 2)


@pytest.mark.parametrize(
    ("hook", "slip"),
    [
        ("on_train_begin", lambda callback: callback.log("odd", torch.ones(2))),
        ("on_training_step_end", lambda callback: callback.log("odd", torch.ones(2))),
        ("on_training_step_end", lambda callback: callback.log("odd\n", 1)),
        ("on_train_end", lambda callback: callback.log("odd", 1)),
        ("on_training_step_end", lambda callback: callback.trainer.add_artifact("odd", "missing")),
    ],
)
def test_a_watchers_slip_is_named_and_training_goes_on(capsys, hook, slip):
    watcher = milepost.Callback()
    watcher.steers = False
    setattr(watcher, hook, lambda *arguments, **keywords: slip(watcher))
    run = train_toy("runs", callbacks=[watcher])
    assert (run.status, run.step) == ("COMPLETED", 6)
    assert "'odd" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("addition", "attempts"),
    [
        (lambda run: run.wait(), 1),
        (lambda run: setattr(run, "result", [1]), 1),
        (lambda run: 1 / 0, 1),
        (lambda run: run.result.append(2), 2),
        (lambda run: run.log({"test": 1}), 2),
        (lambda run: run.add_artifact("f", b""), 2),
        (lambda run: run.save(), 2),
        (lambda run: list(run.steps(3)), 2),
    ],
)
def test_a_finished_run_gets_an_attempt_only_if_a_launch_adds_something(stored, addition, attempts):
    with milepost.start("a") as run:
        list(run.steps(2))
        run.result = [1]
    try:
        with milepost.start("a") as run:
            run.log({"set-up": 1})
            list(run.steps(2))
            addition(run)
    except ZeroDivisionError:
        pass
    assert [attempt.status for attempt in stored().attempts] == ["COMPLETED"] * attempts
    assert stored().result == run.result


@pytest.mark.soak
@pytest.mark.parametrize(("end", "is_hidden"), [("main()", False), ("sys.exit(main())", True)])
def test_an_exit_code_that_python_hides_is_named(end, is_hidden):
    code = f"import sys, milepost\ndef main():\n    milepost.start('a').log({{'x': 1}})\n    return 3\n{end}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert (done.returncode, "hides this script's exit code" in done.stderr) == (3 * is_hidden, is_hidden)
