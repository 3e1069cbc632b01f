"""What the fork server does once, so that the processes of the tests need not."""

import gc
import importlib
import inspect
from collections import OrderedDict, abc
from pathlib import Path

gc.disable()  # Imports leave little garbage, and looking for it would take a third of their time.

for name in (
    "accelerate",
    "gymnasium",
    "aiobotocore.session",  # Not s3fs, which would read its settings before a test has pointed it at its server.
    "lightning",
    "milepost._start",
    "milepost.adapters.transformers.adapter",
    "milepost.cli",
    "milepost.experiments.edm",  # Every student imports its teacher's script.
    "milepost.experiments.generative",
    "milepost.observers.outlets.mongo.mirror",
    "milepost.observers.outlets.mongo.sync",
    "sklearn.datasets",
    "sklearn.svm",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "transformers.models.gpt2.modeling_gpt2",
):
    importlib.import_module(name)


def _prepare():
    import numpy as np
    import torch
    from PIL import Image
    from sklearn.svm import SVC

    import milepost
    from milepost.core.store.code.code_archive import zip_code
    from milepost.core.store.code.provenance import gather_code
    from milepost.experiments.launch.generative import image_experiment

    for name in dir(milepost):
        getattr(milepost, name)  # Most are imported on first use.
    Image.preinit()
    SVC(random_state=0).fit([[0], [1]], [0, 1])  # The first fit reads the entry points of every installed package.
    zip_code(gather_code()[1])  # For what they remember of Milepost's own files.

    # Sacred calls `inspect.stack`, which searches every module for each frame whose file it has not placed yet.
    inspect.stack()
    for module in ("runpy", "importlib._bootstrap", "importlib._bootstrap_external"):
        inspect.modulesbyfile[f"<frozen {module}>"] = module
    inspect.modulesbyfile["<string>"] = "__main__"

    # The first `isinstance(x, Mapping)` for a type asks each of the hundreds of mappings that the imports have defined.
    kinds = (bool, int, float, str, bytes, type(None), list, tuple, set, dict, OrderedDict, np.ndarray, torch.Size)
    kinds += (torch.Tensor, torch.nn.Parameter, torch.dtype, torch.device, np.float64, np.int64, type(Path()))
    for kind in kinds:
        for base in (abc.Mapping, abc.MutableMapping, abc.Sequence, abc.Set, abc.Iterable, abc.Iterator, abc.Sized):
            issubclass(kind, base)

    # Three batches of a `tiny` run. With the product's sixteen, validating would cost as much as training.
    assert image_experiment._VALIDATION_IMAGES
    image_experiment._VALIDATION_IMAGES = 48


_prepare()
gc.freeze()  # Or each process would walk all of these objects, and so copy the pages that hold them.
gc.enable()
