"""What an attempt records about its machine and its code."""

import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from functools import cache, lru_cache
from pathlib import Path, PurePosixPath
from typing import Any

from milepost.core.store.code.code_archive import MAX_SOURCE_BYTES, OWN
from milepost.core.store.files import md5_of
from milepost.core.store.plain_data.redaction import redact, redact_source

_PACKAGE = Path(__file__).parents[3]  # The installed package, or src/milepost with its links.
# The parts of the package that only read runs. All others count as code that ran, so a new folder needs no entry.
_ONLY_READING = ("analysis", "cli", "__main__.py")
_MAX_OWN_NAMED = 3

# Thousands of modules that hold neither the user's code nor a version, and so need no second look.
_library_submodules: set[str] = set()


def describe_host() -> dict[str, Any]:
    """The machine, under the keys that Sacred uses."""
    return {
        "hostname": platform.node(),
        "os": [platform.system(), platform.platform()],
        "python_version": platform.python_version(),
        "cpu": _cpu_model(),
        "pid": os.getpid(),
    }


def _cpu_model() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        model = re.search(r"model name\s*:(.*)", cpuinfo.read_text())
        if model:
            return model[1].strip()
    return platform.machine()


def gather_code(stored: Mapping[str, str] | None = None) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The record of the running code, and its files: Milepost's own, and every module imported from the project.

    `stored` has the digests of the files that the run holds already. If one of Milepost's own is still the same to the
    byte, it is not searched for secrets again. That search would be most of the time that it takes to open a run.
    """
    stored = stored or {}
    script = _script()
    home = script.parent if script else Path.cwd()
    files = _own_files()
    # By resolved path, so that a script of ours which is run by its path is not taken for the user's as well.
    names = {_resolved(path): name for name, path in files.items()}

    installed = tuple({*map(sysconfig.get_path, ("stdlib", "platstdlib", "purelib", "platlib")), str(_PACKAGE)})
    dependencies = []
    for name in sorted(set(sys.modules) - _library_submodules):  # A copy, as another thread may be importing.
        # Asking a lazy module for an attribute would load it.
        attributes = getattr(sys.modules.get(name), "__dict__", {})
        file = attributes.get("__file__")
        if not isinstance(file, str):
            continue
        if "-packages" in file:
            if "." in name:
                _library_submodules.add(name)
            version = attributes.get("__version__")
            if isinstance(version, str) and name.isidentifier() and not name.startswith("_"):
                dependencies.append(f"{name}=={version}")
        elif file.endswith(".py") and not file.startswith(installed) and os.path.isfile(file):
            path = _resolved(os.path.abspath(file))
            if path not in names:
                names[path] = _project_name(Path(path), name, home)
                files[names[path]] = path

    contents = {}
    for name, path in files.items():
        with open(path, "rb", buffering=0) as source:
            if os.fstat(source.fileno()).st_size > MAX_SOURCE_BYTES:
                continue
            content = source.read()
        if not (name.startswith(OWN) and stored.get(name) == _digest(content)):
            content = redact_source(content)
        contents[name] = content
    mainfile = names.get(str(script)) if script else None
    # Omniboard shows the first twenty, so the script and the user's files come first.
    order = sorted(contents, key=lambda name: (name != mainfile, name.startswith(OWN), name))
    sources = {name: _digest(contents[name]) for name in order}
    code = {
        "digest": md5_of(repr(sources).encode()),
        "mainfile": mainfile,
        "sources": [list(item) for item in sources.items()],
        "dependencies": dependencies,
        "repositories": describe_repository(home),
    }
    return code, contents


def _resolved(file: str) -> str:
    """As `os.path.realpath`, which for hundreds of files would take a fifth of the time of opening a run."""
    if os.path.islink(file):
        return os.path.realpath(file)
    folder, name = os.path.split(file)
    return os.path.join(_resolved_folder(folder), name)


_resolved_folder = cache(os.path.realpath)


@lru_cache(maxsize=2048)  # As many as `redact_source` keeps.
def _digest(content: bytes) -> str:
    return md5_of(content)


def _script() -> Path | None:
    """None in a notebook, or under `python -c`."""
    file = getattr(sys.modules.get("__main__"), "__file__", None)
    if not file or not os.path.isfile(file):
        return None
    return Path(file).resolve()


def _own_files() -> dict[str, str]:
    """Whether imported or not: much of Milepost is imported only on first use, after the record has been made."""
    package = os.path.join(_PACKAGE, "")
    paths = []  # As text, since making hundreds of `Path`s takes longer than reading the files.
    for folder, folders, names in os.walk(package, followlinks=True):
        unwanted = ["__pycache__"]
        if folder == package:
            unwanted += _ONLY_READING
        folders[:] = [name for name in folders if name not in unwanted]
        paths += [os.path.join(folder, name) for name in names if name.endswith(".py") and name not in unwanted]
    return {OWN + path.removeprefix(package).replace(os.sep, "/"): path for path in paths}


def _project_name(path: Path, module: str, home: Path) -> str:
    if path.is_relative_to(home):
        return path.relative_to(home).as_posix()
    return f"{module.replace('.', '/')}.py"


def changed_sources(before_code: Mapping[str, Any], code: Mapping[str, Any]) -> list[str]:
    """The files that were edited between two records of code, by their present names, for a message.

    A file that only came or went is no change: a watching callback may bring or take one. So a file that was both
    renamed and edited is not named itself, but the file that imports it is, since that had to be edited too.
    More than a few of Milepost's own files, as after an upgrade, count as one entry.
    """
    before = dict(before_code.get("sources", ()))
    now = dict(code.get("sources", ()))
    changed = {name for name in now.keys() & before.keys() if now[name] != before[name]}

    gone = {name: before[name] for name in before.keys() - now.keys()}
    arrived = {name: now[name] for name in now.keys() - before.keys()}
    only_moved = set(gone.values()) & set(arrived.values())
    lost = {name for name in gone if gone[name] not in only_moved}
    lost_modules = set(map(_module_in_any_folder, lost))
    for name, digest in arrived.items():
        if digest in only_moved:
            continue
        # Nothing imports the script, so it may have any new name.
        replaces_script = name == code.get("mainfile") and before_code.get("mainfile") in lost
        if replaces_script or _module_in_any_folder(name) in lost_modules:
            changed.add(name)

    own = [name for name in now if name in changed and name.startswith(OWN)]
    theirs = [name for name in now if name in changed and not name.startswith(OWN)]
    if len(own) > _MAX_OWN_NAMED:
        return ["Milepost itself", *theirs]
    return [*theirs, *own]


def _module_in_any_folder(name: str) -> tuple[bool, str]:
    """What stays the same when a file moves: whether it is Milepost's, and the last part of its module's name."""
    path = PurePosixPath(name)
    if path.name == "__init__.py":
        path = path.parent
    return name.startswith(OWN), path.stem


def describe_repository(folder: Path) -> list[dict[str, Any]]:
    """The git checkout around `folder`, in Sacred's form. Empty without git, a checkout or a commit."""

    def git(*arguments: str) -> str:
        try:
            command = ["git", "--no-optional-locks", *arguments]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", timeout=10)
        except (OSError, subprocess.TimeoutExpired):
            return ""
        if done.returncode != 0:
            return ""
        return done.stdout.strip()

    if not shutil.which("git"):
        return []
    commit = git("rev-parse", "HEAD")
    if not commit:
        return []
    url = redact(git("remote", "get-url", "origin"))
    return [{"url": url, "commit": commit, "dirty": bool(git("status", "--porcelain", "--untracked-files=no"))}]
