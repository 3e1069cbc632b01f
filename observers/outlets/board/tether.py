"""Run as `tether.py PARENT_PID PROGRAM ARGUMENTS…`: becomes the program, which Linux kills when the parent dies.

This is a script because a `preexec_fn` can deadlock in a process with threads, and the MongoDB driver has some.
"""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    if os.getppid() == int(sys.argv[1]):  # Else it died before the request.
        os.execv(sys.argv[2], sys.argv[2:])
