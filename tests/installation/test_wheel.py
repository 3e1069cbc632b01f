"""Milepost as users install it, in a new environment that has the base dependencies only and no git on PATH."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import tutorial
from tests.support.manual import blocks
from tests.support.processes import PROJECT

pytestmark = pytest.mark.wheel

# Nothing may lead Python or git back to this checkout.
OUTSIDE = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_"))}


def call(*command, code=0, env=OUTSIDE, cwd=None):
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, timeout=240, env=env, cwd=cwd)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr


def needed_by(distribution):
    """The installed distributions that pip would bring along with this one."""
    found = {}
    pending = [(distribution, "")]
    while pending:
        one, extra = pending.pop()
        for requirement in map(Requirement, one.requires or ()):
            if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
                for key in {(canonicalize_name(requirement.name), its) for its in ("", *requirement.extras)} - {*found}:
                    found[key] = metadata.distribution(requirement.name)
                    pending.append((found[key], key[1]))
    return found.values()


def link(distributions, folder):
    """They are linked from this environment, since unpacking torch takes a minute."""
    folder.mkdir(exist_ok=True)
    for distribution in distributions:
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (folder / name).exists():
                (folder / name).symlink_to(distribution.locate_file(name))


def wheel(folder):
    """It is built from the sdist."""
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder / "dist", PROJECT)
    return next((folder / "dist").glob("*.whl"))


def git_url(folder):
    """A new repository of the files as they are now, since the checkout may be shallow or have uncommitted changes."""
    repository = folder / "milepost.git"
    call("git", "init", "--bare", repository)
    settings = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    git = ["git", *settings, "--git-dir", repository, "--work-tree", PROJECT]
    call(*git, "add", "--all", cwd=PROJECT)
    call(*git, "commit", "--no-verify", "--message", "The checkout", cwd=PROJECT)
    return f"git+{repository.as_uri()}"


def install(requirement, folder):
    """Returns the variables of a shell in which the new environment is active."""
    home = folder / "environment"
    venv.create(home, symlinks=True)
    hatchling = metadata.distribution("hatchling")
    link([hatchling, *needed_by(hatchling)], folder / "backend")  # So that pip builds without an index.
    pip = [sys.executable, "-m", "pip", "--python", home / "bin/python"]
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
    call(*pip, "install", *options, requirement, env={**OUTSIDE, "PYTHONPATH": str(folder / "backend")})

    packages = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    link(needed_by(next(metadata.distributions(name="milepost", path=[str(packages)]))), packages)
    call(*pip, "check")
    for program in tutorial.PROGRAMS:
        (home / "bin" / program).symlink_to(shutil.which(program))
    return {**OUTSIDE, "PATH": str(home / "bin")}


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    return folder


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_tutorial_prints_what_its_page_shows(source, tmp_path, project):
    environment = install(source(tmp_path), tmp_path)
    followed = []
    for commands, shown, printed in tutorial.follow(project, environment):
        assert tutorial.comparable(printed) == tutorial.comparable(shown), f"{commands}\n{printed}"
        followed.append(commands)
    assert followed == blocks(tutorial.PAGE, "sh")
    assert (project / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_an_experiment_and_its_commands_need_no_extra(tmp_path, project):
    environment = install(wheel(tmp_path), tmp_path)

    def run(line, code=0):
        return call(*shlex.split(line), code=code, env=environment, cwd=project)

    trained = run("python -m milepost.experiments.dmd2 with tiny name=a")
    assert "step 20/20" in trained and "Warning" not in trained
    assert "fd" in run("milepost eval a --n 20")
    for line, start in [
        ("report a --out report.html", b"<!doctype html>"),
        ("sample a --n 4 --out samples.png", b"\x89PNG"),
        ("export a weights.pth", b"PK"),
    ]:
        run(f"milepost {line}")
        assert (project / line.split()[-1]).read_bytes().lower().startswith(start.lower())
    assert "pip install tensorboard" in run("python -c 'import milepost; milepost.TensorBoardCallback()'", code=1)


def test_the_wheel_holds_the_package_s_files_and_nothing_else(tmp_path):
    expected = set()
    for folder, inner, names in os.walk(PROJECT / "src/milepost", followlinks=True):
        inner[:] = [name for name in inner if not name.startswith((".", "__pycache__"))]
        expected |= {(Path(folder) / name).relative_to(PROJECT / "src").as_posix() for name in names if name[0] != "."}
    with zipfile.ZipFile(wheel(tmp_path)) as archive:
        found = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert found == expected
    wanted = {"report.html.jinja", "page.css", "charts.js", "guard.cjs", "py.typed", "__init__.pyi"}
    assert wanted <= {Path(name).name for name in found}
