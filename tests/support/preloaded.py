"""What the fork server does once, so that the processes of the tests need not."""

import gc
import importlib
import inspect

for name in (
    "milepost._start",
    "milepost.experiments.generative",
    "milepost.observers.outlets.mongo.mirror",
    "milepost.observers.samples",
    "sklearn.datasets",
    "sklearn.svm",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
):
    importlib.import_module(name)

inspect.stack()  # Sacred calls this, and the first call looks up the file of every module.
gc.freeze()  # Or each process would walk all of these objects, and so copy the pages that hold them.
