"""Milepost: checkpoint-centric experiment tracking for PyTorch.

The public names are listed in __init__.pyi. Each is imported on first use, so reading curves never imports torch.
"""

import warnings

import lazy_loader

__version__ = "0.2.0"

# Sacred's import of pkg_resources warns about something that no user can mend.
warnings.filterwarnings("ignore", message="pkg_resources is deprecated", module="sacred")

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
