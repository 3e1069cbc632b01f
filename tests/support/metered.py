"""`SCRIPT ARGUMENTS…` runs a script, and prints the most bytes of CPU tensors that have lived at once.

It does so when the trainer gets the model, and when set-up is over.
"""

import runpy
import sys
import weakref

from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from milepost.core.training.trainer import BaseTrainer
from tests.support.processes import PROJECT


class Meter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = {}
        self.peak = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not set(types) <= {Tensor, nn.Parameter, FakeTensor}:
            return NotImplemented  # The subclass then does its work on plain tensors, which come here.
        result = function(*args, **(kwargs or {}))
        for one in tree_leaves(result):
            if type(one) is Tensor and one.is_cpu and id(one.untyped_storage()) not in self.sizes:
                storage = one.untyped_storage()
                self.sizes[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.sizes.pop, id(storage))
                self.peak = max(self.peak, sum(self.sizes.copy().values()))
        return result


def report_and_set_up(*arguments, set_up=BaseTrainer._set_up):
    print("peak when built:", meter.peak)
    return set_up(*arguments)


def report_and_train(trainer, attempt, train=BaseTrainer._train_guarded):
    meter.__exit__(None, None, None)
    print("peak when set up:", meter.peak)
    train(trainer, attempt)


BaseTrainer._set_up = report_and_set_up
BaseTrainer._train_guarded = report_and_train
meter = Meter().__enter__()
sys.argv = [str(PROJECT / sys.argv[1]), *sys.argv[2:]]
runpy.run_path(sys.argv[0], run_name="__main__")
