"""A script that starts runs without `with`, and just ends."""

import atexit
import contextlib
import sys

import milepost

atexit._clear()  # Those of the server that this was forked from.
for name in ("whole", "cut"):
    run = milepost.start(name)
    for step in run.steps(3):
        run.log({"x": step})
        if (name, step) == ("cut", 2):
            break
    run.log({"final": 1})
steps = milepost.start("within").steps(3)
next(steps)
atexit._run_exitfuncs()  # A forked process ends without this.

milepost.start("exited").log({"x": 1})
with contextlib.suppress(SystemExit):
    sys.exit(3)
atexit._run_exitfuncs()
