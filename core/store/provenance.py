"""What an attempt records about its machine and its code."""

import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from milepost.core.store.code_archive import MAX_SOURCE_BYTES
from milepost.core.store.files import md5_of
from milepost.core.store.plain_data.redaction import redact

_PACKAGE = Path(__file__).parents[2]  # The installed package, or src/milepost with its links.


def describe_host() -> dict[str, Any]:
    """The machine, under the keys that Sacred uses."""
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*:(.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return {
        "hostname": platform.node(),
        "os": [platform.system(), platform.platform()],
        "python_version": platform.python_version(),
        "cpu": model[1].strip() if model else platform.machine(),
        "pid": os.getpid(),
    }


def gather_code() -> tuple[dict[str, Any], dict[str, bytes]]:
    """The record of the running code, and its files: Milepost's own, and every module imported from the project."""
    files = {
        f"milepost/{path.relative_to(_PACKAGE).as_posix()}": path
        for layer in ("core", "observers", "experiments")
        for path in sorted((_PACKAGE / layer).rglob("*.py"))
    }
    names = {path.resolve(): name for name, path in files.items()}
    main = getattr(sys.modules.get("__main__"), "__file__", None)
    main_path = Path(main).resolve() if main and os.path.isfile(main) else None
    home = main_path.parent if main_path else Path.cwd()
    installed = tuple({*map(sysconfig.get_path, ("stdlib", "platstdlib", "purelib", "platlib")), str(_PACKAGE)})
    dependencies = []
    for name, module in sorted(sys.modules.copy().items()):
        attributes = getattr(module, "__dict__", {})
        file, version = attributes.get("__file__"), attributes.get("__version__")
        if not isinstance(file, str):
            continue
        if "-packages" in file or file.startswith(installed):
            if "-packages" in file and isinstance(version, str) and name.isidentifier() and name[0] != "_":
                dependencies.append(f"{name}=={version}")
        elif file.endswith(".py") and os.path.isfile(file) and (path := Path(file).resolve()) not in names:
            inside = path.is_relative_to(home)
            names[path] = path.relative_to(home).as_posix() if inside else f"{name.replace('.', '/')}.py"
            files[names[path]] = path
    contents = {
        name: redact(path.read_bytes().decode("latin-1")).encode("latin-1")
        for name, path in files.items()
        if path.stat().st_size <= MAX_SOURCE_BYTES
    }
    mainfile = names.get(main_path) if main_path else None
    # Omniboard shows the first twenty, so the script and the user's files come first.
    order = sorted(contents, key=lambda name: (name != mainfile, name.startswith("milepost/"), name))
    sources = {name: md5_of(contents[name]) for name in order}
    code = {
        "digest": md5_of(repr(sources).encode()),
        "mainfile": mainfile,
        "sources": [list(item) for item in sources.items()],
        "dependencies": dependencies,
        "repositories": describe_repository(home),
    }
    return code, contents


def describe_repository(folder: Path) -> list[dict[str, Any]]:
    """The git checkout around `folder`, in Sacred's form. Empty without git, a checkout or a commit."""

    def git(*arguments: str) -> str:
        try:
            command = ["git", "--no-optional-locks", *arguments]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", timeout=10)
        except (OSError, subprocess.TimeoutExpired):
            return ""
        return done.stdout.strip() if done.returncode == 0 else ""

    if not shutil.which("git") or not (commit := git("rev-parse", "HEAD")):
        return []
    url = redact(git("remote", "get-url", "origin"))
    return [{"url": url, "commit": commit, "dirty": bool(git("status", "--porcelain", "--untracked-files=no"))}]
