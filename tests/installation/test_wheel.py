"""The wheel, built from the sdist, in a new environment that has the base dependencies only and no program on PATH."""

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

from tests.support.processes import PROJECT

pytestmark = pytest.mark.wheel


def call(*command, code=0, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, timeout=240, **options)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr


def needed_by(distribution):
    """The installed distributions that pip would bring along with this one."""
    found, pending = {}, [(distribution, "")]
    while pending:
        one, extra = pending.pop()
        for requirement in map(Requirement, one.requires or ()):
            if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
                for key in {(canonicalize_name(requirement.name), its) for its in ("", *requirement.extras)} - {*found}:
                    found[key] = metadata.distribution(requirement.name)
                    pending.append((found[key], key[1]))
    return found.values()


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, PROJECT)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def programs(wheel, tmp_path_factory):
    """The new environment's `bin`. Dependencies are linked from this one, since unpacking torch takes a minute."""
    home = tmp_path_factory.mktemp("environment")
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    pip = [sys.executable, "-m", "pip", "--python", home / "bin/python"]
    call(*pip, "install", "--no-deps", "--no-index", wheel)
    for dependency in needed_by(next(metadata.distributions(name="milepost", path=[str(packages)]))):
        for name in {file.parts[0] for file in dependency.files} - {"..", "__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(dependency.locate_file(name))
    call(*pip, "check")
    return home / "bin"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return tmp_path_factory.mktemp("project")


@pytest.fixture(scope="module")
def run(programs, project):
    assert shutil.which("git", path=programs) is None
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_"))}
    options = {"cwd": project, "env": {**kept, "PATH": str(programs)}}
    return lambda line, code=0: call(*shlex.split(line), code=code, **options)


@pytest.fixture(scope="module")
def trained(run):
    return run("python -m milepost.experiments.dmd2 with tiny name=a")


def test_it_holds_the_package_s_files_and_nothing_else(wheel):
    expected = set()
    for folder, inner, names in os.walk(PROJECT / "src/milepost", followlinks=True):
        inner[:] = [name for name in inner if not name.startswith((".", "__pycache__"))]
        expected |= {(Path(folder) / name).relative_to(PROJECT / "src").as_posix() for name in names if name[0] != "."}
    with zipfile.ZipFile(wheel) as archive:
        found = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert found == expected
    wanted = {"report.html.jinja", "page.css", "charts.js", "guard.cjs", "py.typed", "__init__.pyi"}
    assert wanted <= {Path(name).name for name in found}


def test_dmd2_trains_without_a_warning(trained):
    assert "step 20/20" in trained and "Warning" not in trained


@pytest.mark.parametrize(("line", "said"), [("ls", "completed"), ("show a", "dmd2"), ("eval a --n 20", "fd")])
def test_commands_read_the_run(run, trained, line, said):
    assert said in run(f"milepost {line}").lower()


@pytest.mark.parametrize(
    ("line", "start"),
    [
        ("plot a -m loss/total_loss --out curves.png", b"\x89PNG"),
        ("report a --out report.html", b"<!doctype html>"),
        ("sample a --n 4 --out samples.png", b"\x89PNG"),
        ("export a weights.pth", b"PK"),
    ],
)
def test_commands_write_their_files(run, trained, project, line, start):
    run(f"milepost {line}")
    assert (project / line.split()[-1]).read_bytes().lower().startswith(start.lower())


def test_no_extra_came_along_and_the_message_says_how_to_get_one(run):
    line = "python -c 'import milepost; milepost.TensorBoardCallback()'"
    assert "pip install tensorboard" in run(line, code=1)
