"""The folder in which the command was typed, which Hydra leaves for a new one at every launch."""

import multiprocessing.process
import sys
from pathlib import Path


def typed_folder() -> Path:
    """Outside a job of Hydra's, the current folder. Hydra is asked only if the script has imported it."""
    module = sys.modules.get("hydra.core.hydra_config")
    if module is None:
        return Path.cwd()
    if module.HydraConfig.initialized():
        return Path(module.HydraConfig.get().runtime.cwd)
    if multiprocessing.process.parent_process() is not None:
        # A spawned rank starts in the job's folder, and Hydra knows of no job there. Python hands down the folder
        # in which its parent imported multiprocessing, as importing torch does.
        return Path(vars(multiprocessing.process)["ORIGINAL_DIR"] or Path.cwd())
    return Path.cwd()
