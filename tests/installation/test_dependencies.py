"""What the source imports is declared, a missing extra says what to install, and a user's own folders stay theirs."""

import ast
import shlex
import subprocess
import sys
import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import milepost
from milepost.experiments.launch.generative.published import find_published
from milepost.observers.features import FeatureModel
from milepost.observers.outlets.bucket.client import Bucket
from tests.support.processes import PROJECT

DECLARED = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
EXTRAS = {name: lines for name, lines in DECLARED["optional-dependencies"].items() if name != "dev"}
LAYERS = ("analysis", "core", "experiments", "observers")


def modules_of(requirements):
    names = {canonicalize_name(Requirement(line).name) for line in requirements}
    installed = [one for name in names for one in metadata.distributions(name=name)]
    return {file.parts[0].removesuffix(".py") for one in installed for file in one.files}


def imported(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


def test_every_import_is_declared_and_extras_are_imported_only_when_used():
    base = {"milepost", *sys.stdlib_module_names, *modules_of(DECLARED["dependencies"])}
    optional = {"pynvml", *modules_of(line for lines in EXTRAS.values() for line in lines)}  # `dev` omits `gpu`.
    files = {path.resolve() for folder in (*LAYERS, "src") for path in (PROJECT / folder).rglob("*.py")}
    trees = {path: ast.parse(path.read_bytes()) for path in files}
    # A framework's adapter is itself imported only when it is used.
    eager = [tree for path, tree in trees.items() if path.parents[1].name != "adapters"]
    at_the_top = {name for tree in eager for name in imported(tree.body)}
    assert "torch" in at_the_top and at_the_top - base == set()
    assert {name for tree in trees.values() for name in imported(ast.walk(tree))} - base - optional == set()


def test_no_framework_is_imported_unless_it_is_used(tmp_path, quick_interpreters):
    script = """
import sys, milepost
try:
    milepost.attach(object())
except milepost.UsageError as error:
    print(error)
with milepost.start("a") as run:
    run.log({"loss": 1})
print(sys.modules.keys() & {"transformers", "peft", "accelerate", "lightning", "pytorch_lightning"})
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert "or a lightning.Trainer, not a object" in done.stdout and done.stdout.endswith("set()\n"), done.stderr


@pytest.mark.parametrize(
    ("extra", "module", "use"),
    [
        ("tensorboard", "tensorboard", lambda root: milepost.TensorBoardCallback()),
        ("wandb", "wandb", lambda root: milepost.WandbCallback(mode="disabled")),
        ("features", "transformers", lambda root: FeatureModel("dinov2")),
        ("diffusers", "diffusers", lambda root: find_published(root, "google/ddpm-cifar10-32")),
        ("s3", "s3fs", lambda root: Bucket("s3://runs")),
    ],
)
def test_a_missing_extra_says_what_to_install(monkeypatch, tmp_path, extra, module, use):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(milepost.UsageError, match=f"`{extra}` extra") as caught:
        use(tmp_path)
    assert shlex.split(str(caught.value).partition("pip install")[2]) == EXTRAS[extra]


def test_a_folder_named_like_an_extra_is_not_taken_for_it(monkeypatch, tmp_path):
    callback = milepost.WandbCallback
    (tmp_path / "wandb").mkdir()
    monkeypatch.delitem(sys.modules, "wandb", raising=False)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *(one for one in sys.path if "-packages" not in one)])
    with pytest.raises(milepost.UsageError, match="pip install wandb"):
        callback(mode="disabled")


def test_a_project_keeps_its_own_core_and_experiments(tmp_path):
    # Without an __init__.py, the user's folders would lose to any installed package of the same name.
    for name in LAYERS:
        (tmp_path / name).mkdir()
        (tmp_path / name / "errors.py").write_text(f"print('my {name}')")
    lines = [f"import milepost.{name}" for name in LAYERS] + ["import milepost.cli"]
    (tmp_path / "train.py").write_text("\n".join(lines + [f"import {name}.errors" for name in LAYERS]))
    done = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines() == [f"my {name}" for name in LAYERS], done.stderr
