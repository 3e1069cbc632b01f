"""Finding mongod, Node and Omniboard, and saying how to get those that are missing."""

import os
import shutil
import sys
from pathlib import Path

from milepost.core.errors import MilepostError

_HOW_TO_GET = {
    "mongod": "`conda install -c conda-forge mongodb`, or give the URL of a MongoDB server",
    "node": "`conda install -c conda-forge nodejs`, or your system's package `nodejs`",
    "omniboard": "`npm install --global omniboard@2.16.1`",
}


def find_program(name: str) -> Path | None:
    """On PATH, beside the running Python, or where `make services` puts it in a checkout."""
    folders = [*os.get_exec_path(), str(Path(sys.executable).parent)]
    checkout = Path(__file__).resolve().parents[3]
    if (checkout / "pyproject.toml").is_file():
        folders += [str(checkout / ".tools" / one) for one in ("mongodb/bin", "omniboard/node_modules/.bin")]
    found = shutil.which(name, path=os.pathsep.join(folders))
    return Path(found).absolute() if found else None


def require_programs(*names: str) -> dict[str, Path]:
    """Names all that are missing at once."""
    found = {}
    missing = []
    for name in names:
        path = find_program(name)
        if path is None:
            missing.append(f"{name} is not on PATH: get it with {_HOW_TO_GET[name]}.")
        else:
            found[name] = path
    if missing:
        raise MilepostError(" ".join(missing))
    return found
