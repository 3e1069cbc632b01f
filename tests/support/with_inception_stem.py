"""experiments/edm.py, with FID in the features of Inception's stem. It notes how many images each call of that gets.

At call number SIGNAL_AT it sends itself SIGTERM, and at FAIL_AT it fails; both only on the last rank.
"""

import os
import signal
from itertools import count

from milepost.experiments.edm import ex
from milepost.observers import inception
from tests.support.fidelity import STEM, load_fidelity

extractor = load_fidelity().FeatureExtractorInceptionV3
forward = extractor.forward
calls = count(1)
is_last = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1


def noting_forward(self, images):
    print(f"extracting {len(images)}")
    call = str(next(calls))
    if is_last and call == os.environ.get("SIGNAL_AT"):
        os.kill(os.getpid(), signal.SIGTERM)
    if is_last and call == os.environ.get("FAIL_AT"):
        raise MemoryError("no room for these images")
    return forward(self, images)


extractor.forward = noting_forward
extractor.INPUT_IMAGE_SIZE = 19
inception._LAYER = STEM
ex.run_commandline()
