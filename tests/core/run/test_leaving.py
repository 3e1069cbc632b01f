"""Leaving a loop within a step: by `break`, by an exception, or in a way that does not show which."""

import asyncio
import contextlib
import itertools

import pytest
import torch
from tqdm import tqdm

import milepost
from milepost.core.errors import StateError
from tests.support.toys import Regression, regression_data

STOP = 5


def bias_in(checkpoint):
    return milepost.load_checkpoint(checkpoint.path)["model"]["bias"].item()


def train(loop):
    """`loop(run, work)` goes through the steps. The bias tells which step the weights are of."""
    model = torch.nn.Linear(1, 1).requires_grad_(False)
    with milepost.start("a", state={"model": model}, save_every=4) as run:
        with contextlib.suppress(MemoryError):
            loop(run, model.bias.fill_)
        model.bias.fill_(-1)  # As when the best weights are loaded for a last score.


def wrapped(steps):
    with contextlib.nullcontext():
        yield from steps


def plain_break(run, work):
    for step in run.steps(9):
        work(step)
        if step == STOP:
            break


def early_return(run, work):
    for step in run.steps(9):
        with torch.no_grad():
            work(step)
            if step == STOP:
                return step


def break_under_a_bar(run, work):
    bar = tqdm(run.steps(9), disable=False)
    run.kept = bar
    for _, step in enumerate(bar):
        work(step)
        if step == STOP:
            break


def break_through_a_generator(run, work):
    for step in wrapped(run.steps(9)):
        work(step)
        if step == STOP:
            break


def break_after_an_error_that_was_handled(run, work):
    for step in run.steps(9):
        try:
            work(1 / (step - 2))
        except ZeroDivisionError as error:
            run.kept = error
        work(step)
        if step == STOP:
            break


def break_and_an_empty_loop(run, work):
    plain_break(run, work)
    list(run.steps(2))


def end_of_the_data(run, work):
    for _, step in zip(range(STOP), run.steps(9), strict=False):
        work(step)


@pytest.mark.parametrize(
    "loop",
    [
        plain_break,
        early_return,
        break_under_a_bar,
        break_through_a_generator,
        break_after_an_error_that_was_handled,
        break_and_an_empty_loop,
        end_of_the_data,
    ],
)
def test_break_saves_the_state_that_it_left(stored, saved, loop):
    train(loop)
    assert (stored().status, saved(), stored().attempts[-1].inexact) == ("COMPLETED", [0, 4, STOP], [])
    assert bias_in(stored().checkpoints[-1]) == STOP


def fail_at_stop(step):
    if step == STOP:
        raise MemoryError


def error_in_a_call(run, work):
    for step in run.steps(9):
        fail_at_stop(step)
        work(step)


def error_through_cleanups(run, work):
    for step in tqdm(run.steps(9)):
        try:
            with torch.no_grad():
                fail_at_stop(step)
        finally:
            work(step)


def error_in_the_data(run, work):
    for step, _ in zip(run.steps(9), map(fail_at_stop, itertools.count(1)), strict=False):
        work(step)


def error_after_a_save_in_its_handler(run, work):
    for step in run.steps(9):
        try:
            fail_at_stop(step)
        except MemoryError:
            run.save()
            raise


def error_in_a_coroutine(run, work):
    async def one(step):
        fail_at_stop(step)

    async def all_steps():
        for step in run.steps(9):
            await one(step)

    asyncio.run(all_steps())


def error_and_an_empty_loop(run, work):
    with contextlib.suppress(MemoryError):
        error_in_a_call(run, work)
    list(run.steps(STOP))


def error_and_a_last_save(run, work):
    try:
        error_in_a_call(run, work)
    except MemoryError:
        run.save()
        run.wait()


@pytest.mark.parametrize(
    "loop",
    [
        error_in_a_call,
        error_through_cleanups,
        error_in_the_data,
        error_after_a_save_in_its_handler,
        error_in_a_coroutine,
        error_and_an_empty_loop,
        error_and_a_last_save,
    ],
)
def test_a_caught_exception_leaves_no_checkpoint_of_its_step(stored, saved, capsys, loop):
    train(loop)
    assert (stored().status, saved()) == ("INTERRUPTED", [0, 4])
    assert f"an exception cut step {STOP} of run 'a' short" in capsys.readouterr().err


def break_that_handles_the_error(run, work):
    for step in run.steps(9):
        try:
            fail_at_stop(step)
        except MemoryError as error:
            print(error)
            run.save()
            break
        finally:
            if step > 1:
                work(step)


def break_that_handles_the_error_and_another_loop(run, work):
    break_that_handles_the_error(run, work)
    list(run.steps(9))


def error_with_the_iterator_in_a_variable(run, work):
    pairs = enumerate(run.steps(9))
    for _, step in pairs:
        fail_at_stop(step)


def error_in_a_generator(run, work):
    for step in (fail_at_stop(step) or step for step in run.steps(9)):
        work(step)


def next_by_hand(run, work):
    run.kept = run.steps(9)
    try:
        while True:
            fail_at_stop(next(run.kept))
    finally:
        run.save()


def error_and_another_loop(run, work):
    with contextlib.suppress(MemoryError):
        error_in_a_call(run, work)
    list(run.steps(9))


@pytest.mark.parametrize(
    "loop",
    [
        break_that_handles_the_error,
        error_with_the_iterator_in_a_variable,
        error_in_a_generator,
        next_by_hand,
        break_that_handles_the_error_and_another_loop,
        error_and_another_loop,
    ],
)
def test_a_checkpoint_that_may_hold_half_a_step_is_recorded_as_not_exact(stored, saved, loop):
    train(loop)
    (reason,) = stored().attempts[-1].inexact
    assert f"step {STOP}" in reason and saved()[-1] >= STOP


def test_a_save_in_a_handler_is_made_if_its_step_goes_on_to_its_end(stored):
    def loop(run, work):
        for step in run.steps(9):
            try:
                fail_at_stop(step)
            except MemoryError:
                run.save()
            work(step)

    train(loop)
    assert [bias_in(checkpoint) for checkpoint in stored().checkpoints[1:]] == [4, STOP, 8, 9]


def test_a_main_function_that_catches_a_steps_error_leaves_the_run_to_be_resumed(stored, saved, capsys):
    class Failing(Regression):
        def training_step(self, data_batch, iteration):
            fail_at_stop(iteration)
            return super().training_step(data_batch, iteration)

    ex = milepost.Experiment("toy", Failing)

    @ex.main
    def main():
        with contextlib.suppress(MemoryError):
            ex.train(regression_data(64))

    ex.run(config_updates={"name": "a", "trainer": {"max_iter": 9, "save_ckpt_iter": 4}})
    assert (stored().status, saved()) == ("INTERRUPTED", [0, 4])
    assert "is complete" not in capsys.readouterr().out


def test_a_save_vouches_for_a_step_whose_end_does_not_show(stored, saved):
    with milepost.start("a") as run:
        steps = run.steps(9)
        next(steps)
        run.save()
    assert (saved(), stored().attempts[-1].inexact) == ([0, 1], [])


def test_a_break_that_only_ends_an_epoch_is_no_checkpoint(stored, saved):
    model = torch.nn.Linear(1, 1).requires_grad_(False)
    with milepost.start("a", state={"model": model}, save_every=4) as run:
        for _ in range(3):
            for step in run.steps(9):
                if step % 2 == 0:
                    break
            run.wait()
            model.bias.fill_(10 * run.step)
    assert saved() == [0, 4, 6]
    assert bias_in(stored().checkpoints[1]) == 40  # A resume goes straight on to step 5.


def test_a_failure_after_a_break_leaves_the_break_to_be_taken_again(stored, saved):
    with pytest.raises(ZeroDivisionError), milepost.start("a", save_every=4) as run:
        plain_break(run, float)
        raise ZeroDivisionError
    assert (stored().status, saved()) == ("FAILED", [0, 4])


def test_a_copy_that_fails_at_a_break_fails_the_run(stored, saved):
    optimizer = torch.optim.SGD([torch.zeros(1)])
    with pytest.raises(StateError, match="odd"), milepost.start("a", state={"optimizer": optimizer}) as run:
        for _ in run.steps(9):
            optimizer.param_groups[0]["odd"] = object()
            break
        del optimizer.param_groups[0]["odd"]
    assert (stored().status, saved()) == ("FAILED", [0])
