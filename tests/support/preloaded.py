"""What the fork server does once, so that the processes of the tests need not."""

import gc
import importlib
import inspect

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
    from PIL import Image

    import milepost
    from milepost.core.store.code.provenance import gather_code
    from milepost.experiments.launch.generative import image_experiment

    for name in dir(milepost):
        getattr(milepost, name)  # Most are imported on first use.
    Image.preinit()
    gather_code()  # For what it remembers of Milepost's own files.

    # Sacred calls `inspect.stack`, which searches every module for each frame whose file it has not placed yet.
    inspect.stack()
    for module in ("runpy", "importlib._bootstrap", "importlib._bootstrap_external"):
        inspect.modulesbyfile[f"<frozen {module}>"] = module
    inspect.modulesbyfile["<string>"] = "__main__"

    # Three batches of a `tiny` run. With the product's sixteen, validating would cost as much as training.
    assert image_experiment._VALIDATION_IMAGES
    image_experiment._VALIDATION_IMAGES = 48


_prepare()
gc.freeze()  # Or each process would walk all of these objects, and so copy the pages that hold them.
gc.enable()
