"""The classes of image files: from EDM's `dataset.json` if there is one, and else from their subfolders."""

import posixpath
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from milepost.core.data.arrays import reading
from milepost.core.data.file_trees import FileTree, plain_name
from milepost.core.data.images import class_numbers
from milepost.core.errors import UsageError
from milepost.core.json_text import load_json

_TRAINING = {"train", "training"}
_HELD_OUT = {"test", "testing", "val", "valid", "validation", "dev", "eval", "pred"}
_FORM = '{"labels": [["00000/img00000000.png", 6], …]} or {"labels": null}'


def file_labels(tree: FileTree, images: list[str]) -> NDArray[np.int64] | None:
    top = posixpath.commonprefix(images).rpartition("/")[0]
    if top:
        top += "/"
    for name in tree.names:
        folder, _, base = name.rpartition("/")
        if base.lower() == "dataset.json" and (not folder or top.startswith(f"{folder}/")):
            return _listed(tree, name, [image[len(name) - len(base) :] for image in images])
    return _by_subfolder(tree, [image.removeprefix(top) for image in images], top)


def _by_subfolder(tree: FileTree, images: list[str], top: str) -> NDArray[np.int64] | None:
    loose = [image for image in images if "/" not in image]
    if len(loose) == len(images):
        return None
    if loose:
        raise UsageError(
            f"{tree.path} has images in subfolders, which stand for classes, but {top + loose[0]!r} is in none. "
            'Move it, or do without classes by adding a dataset.json that says {"labels": null}'
        )
    folders = [image.partition("/")[0] for image in images]
    if _are_splits({folder.lower() for folder in folders}):
        raise UsageError(f"{tree.path} holds the splits {', '.join(sorted(set(folders)))}. Name the one to train on")
    classes = sorted(set(folders))
    if all(name.isdecimal() for name in classes):
        classes.sort(key=int)
    numbers = {name: number for number, name in enumerate(classes)}
    return class_numbers([numbers[folder] for folder in folders], len(images), tree.path)


def _are_splits(folders: set[str]) -> bool:
    """As in `train2017` and `val2017`. Classes may be called `train`, or `bullet_train` and `test_tube`, too."""
    if folders <= _TRAINING | _HELD_OUT or (folders & _TRAINING and folders & _HELD_OUT):
        return True
    words = [{word.removesuffix("set") for word in re.findall("[a-z]+", folder)} for folder in folders]
    found = set().union(*words)
    return all(one & (_TRAINING | _HELD_OUT) for one in words) and bool(found & _TRAINING and found & _HELD_OUT)


def _listed(tree: FileTree, name: str, images: list[str]) -> NDArray[np.int64] | None:
    where = tree.path / name
    with reading(where), tree.open(name) as file:
        content = load_json(file.read())
    pairs: Any = False  # Not None, which says that there are no labels.
    if isinstance(content, dict):
        pairs = content.get("labels", False)
    if pairs is None or pairs == []:
        return None
    if isinstance(pairs, dict):
        pairs = [list(pair) for pair in pairs.items()]
    if not isinstance(pairs, list):
        raise UsageError(f"{where} must have the form {_FORM}")
    labels: dict[str, Any] = {}
    for pair in pairs:
        if not (isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise UsageError(f"{where} must have the form {_FORM}, but has the entry {str(pair)[:80]}")
        image = plain_name(pair[0])
        label = _number(pair[1])
        if labels.setdefault(image, label) is not label and labels[image] != label:
            raise UsageError(f"{where} gives {image!r} two labels")
    missing = [image for image in images if labels.get(image) in (None, "")]
    if missing:
        raise UsageError(f"{where} has no label for {len(missing)} of the images, such as {missing[0]!r}")
    values = [labels[image] for image in images]
    kinds = {_kind_of(value) for value in values}
    if len(kinds) > 1:
        raise UsageError(f"{where} mixes labels of the kinds {' and '.join(sorted(kind.__name__ for kind in kinds))}")
    with reading(where):
        return class_numbers(values, len(images), where)


def _kind_of(label: Any) -> type:
    """All numbers are of one kind."""
    return type(label) if isinstance(label, str | list | dict) else int


def _number(label: Any) -> Any:
    """Text that spells a number counts as that number. As a name, "10" would come before "2"."""
    if not isinstance(label, str):
        return label
    try:
        return float(label)
    except ValueError:
        return label.strip()
