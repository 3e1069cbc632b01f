"""Python runs this first in the processes of a test that has the fixture `quick_interpreters`."""

import gc

gc.set_threshold(200_000)
