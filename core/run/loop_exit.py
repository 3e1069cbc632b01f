"""Telling whether a `for` loop was left by `break` or by an exception.

Python tells an iterator neither. It only drops it, which closes a generator at once, while the loop's frame still
stands at the instruction that caused this.
"""

import dis
import gc
from enum import Enum, auto
from types import FrameType, TracebackType

# A wrapper such as tqdm is a generator too, and stands at one of these while it is closed in its turn.
_SUSPENDED = ("YIELD_VALUE", "RESUME", "SEND", "CLEANUP_THROW")
_DROPPING = ("POP_TOP", "POP_ITER")
_RAISING = ("RAISE_VARARGS", "RERAISE")


class LoopExit(Enum):
    BREAK = auto()  # Or `return`, or the end of what the steps were zipped with.
    EXCEPTION = auto()
    UNCLEAR = auto()  # A `break` that handles an exception, or an iterator that a variable kept alive.


def how_left(frame: FrameType | None) -> LoopExit:
    """`frame` is the caller of a generator that is being closed."""
    while frame is not None:
        done = [one for one in dis.get_instructions(frame.f_code) if one.offset <= frame.f_lasti]
        operation = done[-1].opname
        if operation in _SUSPENDED:
            frame = frame.f_back
        elif operation in _DROPPING:
            return LoopExit.UNCLEAR if _ends_a_handler(done) else LoopExit.BREAK
        elif operation in _RAISING or _is_raising(frame):
            return LoopExit.EXCEPTION
        else:
            return LoopExit.BREAK if operation == "FOR_ITER" else LoopExit.UNCLEAR
    return LoopExit.UNCLEAR


def _ends_a_handler(instructions: list[dis.Instruction]) -> bool:
    """Whether the only way to the last of them leads out of an `except` block."""
    for instruction in reversed(instructions):
        if instruction.opname == "POP_EXCEPT":
            return True
        if instruction.is_jump_target or instruction.opcode in dis.hasjrel:
            return False
    return False


def _is_raising(frame: FrameType) -> bool:
    """`sys.exc_info` shows no exception that is still on its way, but its traceback has an entry for the frame."""
    return any(type(one) is TracebackType and one.tb_lasti == frame.f_lasti for one in gc.get_referrers(frame))
