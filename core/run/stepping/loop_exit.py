"""Telling whether a `for` loop was left by `break` or by an exception.

Python tells an iterator neither. It only drops it, which closes a generator at once, while the loop's frame still
stands at the instruction that caused this.
"""

import dis
import gc
import inspect
import sys
from collections.abc import Callable
from enum import Enum, auto
from types import FrameType, TracebackType
from typing import Any

# A wrapper such as tqdm is a generator too, and stands at one of these while it is closed in its turn.
_SUSPENDED = ("YIELD_VALUE", "RESUME", "CLEANUP_THROW")
_DROPPING = ("POP_TOP", "POP_ITER")
_RAISING = ("RAISE_VARARGS", "RERAISE")


class LoopExit(Enum):
    BREAK = auto()  # Or `return`, or the end of what the steps were zipped with.
    EXCEPTION = auto()
    UNCLEAR = auto()  # A `break` that handles an exception, or an iterator that a variable kept alive.


def loops_frame(frame: FrameType | None) -> FrameType | None:
    """The frame that has the loop, from the caller of a generator that is being closed."""
    while frame is not None and frame.f_code.co_flags & inspect.CO_GENERATOR:
        if _instructions(frame)[1].opname not in _SUSPENDED:
            break
        frame = frame.f_back
    return frame


def call_at_next_line(frame: FrameType | None, action: Callable[[], None]) -> None:
    """A finalizer cannot raise, but a trace function can. That also ends the tracing."""
    if frame is not None:
        sys.settrace(lambda *event: None)
        frame.f_trace = lambda *event: action()


def call_in_handler(frame: FrameType | None, action: Callable[[BaseException], None]) -> None:
    """An exception is leaving a loop in `frame`. Act before the first line of the `except` or `finally` it meets."""

    def trace(*event: object) -> Any:
        error = sys.exception()
        if error is not None:
            action(error)
        return trace

    sys.settrace(lambda *event: None)
    while frame is not None:
        frame.f_trace = trace
        frame = frame.f_back


def how_left(frame: FrameType | None) -> LoopExit:
    """`frame` is the caller of a generator that is being closed."""
    frame = loops_frame(frame)
    if frame is None:
        return LoopExit.UNCLEAR
    instructions, current = _instructions(frame)
    if current.opname in _DROPPING:
        if current.offset in _reached_without_error(instructions):
            return LoopExit.BREAK
        return LoopExit.UNCLEAR
    if current.opname in _RAISING or _is_raising(frame):
        return LoopExit.EXCEPTION
    if current.opname == "FOR_ITER":
        return LoopExit.BREAK
    return LoopExit.UNCLEAR


def _instructions(frame: FrameType) -> tuple[list[dis.Instruction], dis.Instruction]:
    """All of them, and the one at which it stands."""
    instructions = list(dis.get_instructions(frame.f_code))
    return instructions, [one for one in instructions if one.offset <= frame.f_lasti][-1]


def _reached_without_error(instructions: list[dis.Instruction]) -> set[int]:
    """The offsets to which the head of a loop leads, other than out of an `except` block."""
    index_at = {one.offset: index for index, one in enumerate(instructions)}
    waiting = [index for index, one in enumerate(instructions) if one.opname == "FOR_ITER"]
    reached: set[int] = set()
    while waiting:
        index = waiting.pop()
        instruction = instructions[index]
        if instruction.offset in reached or instruction.opname == "POP_EXCEPT":
            continue
        reached.add(instruction.offset)
        if instruction.opcode in dis.hasjrel:
            waiting.append(index_at[instruction.argval])
        if not instruction.opname.startswith(("JUMP_FORWARD", "JUMP_BACKWARD", "RETURN_", *_RAISING)):
            waiting.append(index + 1)
    return reached


def _is_raising(frame: FrameType) -> bool:
    """`sys.exc_info` shows no exception that is still on its way, but its traceback has an entry for the frame."""
    return any(type(one) is TracebackType and one.tb_lasti == frame.f_lasti for one in gc.get_referrers(frame))
