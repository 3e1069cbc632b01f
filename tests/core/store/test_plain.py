import argparse
import collections
import dataclasses
import enum
import functools
import json
import logging
import threading
import types
from pathlib import Path

import attrs
import ml_collections
import numpy as np
import pydantic
import pytest
import torch
import transformers
from omegaconf import OmegaConf

from milepost import UsageError
from milepost.core.store.plain_data.plain import config_to_plain, differences, flatten, to_plain


def plain(value):
    return json.loads(json.dumps(to_plain(value, "the config")))


class Plain:
    def __init__(self, **values):
        vars(self).update(values)


class Slotted:
    __slots__ = ("layers", "lr", "never_set")

    def __init__(self, lr, layers):
        self.lr = lr
        self.layers = layers


class Guarded:
    layers = (32, 64)

    def __init__(self, lr):
        self._lr = lr
        self._lock = threading.Lock()

    @property
    def lr(self):
        return self._lr


class Base(pydantic.BaseModel):
    lr: float


class Derived(Base):
    layers: list[int]


class Outer(pydantic.BaseModel):
    inner: Base


def as_class(lr):
    return type("Settings", (), {"lr": lr, "layers": [32, 64]})


def with_reference(lr):
    width = ml_collections.FieldReference(32)
    return ml_collections.ConfigDict({"lr": ml_collections.FieldReference(lr), "layers": [width, width * 2]})


KINDS = {
    "omegaconf": lambda lr: OmegaConf.create({"lr": lr, "layers": ["${oc.decode:'32'}", 64]}),
    "ml_collections": with_reference,
    "frozen": lambda lr: ml_collections.FrozenConfigDict({"lr": lr, "layers": [32, 64]}),
    "pydantic": lambda lr: Derived(lr=lr, layers=[32, 64]),
    "attrs": lambda lr: attrs.make_class("Settings", ["lr", "layers"], slots=True)(lr, (32, 64)),
    "dataclass": lambda lr: dataclasses.make_dataclass("Settings", ["lr", "layers"])(lr, np.array([32, 64])),
    "namedtuple": lambda lr: collections.namedtuple("Settings", "lr layers")(lr, collections.deque([32, 64])),
    "namespace": lambda lr: argparse.Namespace(lr=lr, layers=range(32, 65, 32)),
    "object": lambda lr: Plain(lr=lr, layers=collections.UserList([32, 64]), _started=object()),
    "slots": lambda lr: Slotted(lr, {64, 32}),
    "property": Guarded,
    "class": as_class,
    "class attributes": lambda lr: as_class(lr)(),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_config_is_stored_as_its_values(kind):
    values = {"lr": 0.1, "layers": [32, 64]}
    assert plain(KINDS[kind](0.1)) == values
    assert plain({"inner": [KINDS[kind](0.1)]}) == {"inner": [values]}


def test_a_whole_config_may_be_a_module_or_a_class_with_methods():
    module = types.ModuleType("config")
    exec("import os\nfrom math import sqrt\nfrom os import environ\nlr = sqrt(4)", vars(module))

    class Settings:
        lr = 2

        def steps(self):
            return 10

    assert config_to_plain(module) == config_to_plain(Settings) == {"lr": 2}
    with pytest.raises(UsageError, match=r"config must hold named settings, .* not be a Linear"):
        config_to_plain(torch.nn.Linear(1, 1))


def test_a_pydantic_subclass_keeps_its_fields_and_loses_its_secrets():
    assert plain(Outer(inner=Derived(lr=1, layers=[2]))) == {"inner": {"lr": 1, "layers": [2]}}
    model = pydantic.create_model("Login", word=(pydantic.SecretStr, ...))
    assert plain(model(word="open sesame")) == {"word": "***"}


def test_values_that_are_unset_or_cannot_be_resolved_stay_as_written(monkeypatch):
    written = {"a": "???", "b": "${nowhere}", "c": ["???", "${oc.env:UNSET_HERE}"], "d": "${e}", "e": "${d}"}
    assert plain(OmegaConf.create({**written, "f": "${g}", "g": [1]})) == {**written, "f": [1], "g": [1]}

    config = ml_collections.ConfigDict()
    config.optional = ml_collections.config_dict.placeholder(int)
    config.required = ml_collections.config_dict.required_placeholder(int)
    assert plain(config) == {"optional": None, "required": "???"}


def test_a_secret_is_hidden_where_an_interpolation_copies_it(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "from-the-env-4711")
    written = {"hub": "${oc.env:HF_TOKEN}", "db": {"password": "from-a-key-4711"}, "login": "me and ${db.password}"}
    assert plain(OmegaConf.create(written)) == {"hub": "***", "db": {"password": "***"}, "login": "me and ***"}
    # A password that is an ordinary word says nothing about that word elsewhere.
    assert plain({"user": "postgres", "password": "postgres"}) == {"user": "postgres", "password": "***"}


def test_the_configs_of_transformers_lose_only_their_token():
    def stored(**settings):
        return plain({"net": transformers.GPT2Config(**settings)})

    assert differences(stored(n_layer=2, mine=1), stored(n_layer=3, mine=2)) == [
        ("net.n_layer", 2, 3),
        ("net.mine", 1, 2),
    ]
    assert "transformers_version" not in stored()["net"]
    # TrainingArguments cannot be constructed without `accelerate`.
    arguments = dict.fromkeys((field.name for field in dataclasses.fields(transformers.TrainingArguments)), "a-value-1")
    tokens = {name: f"<|{name}|>" for name in transformers.PreTrainedTokenizerBase.SPECIAL_TOKENS_ATTRIBUTES}
    assert plain({**arguments, "hub_token": "abc", **tokens}) == {**arguments, "hub_token": "***", **tokens}


class Crop:
    activation = torch.nn.functional.relu

    def __init__(self, size):
        self.size = size

    def __call__(self, image):
        return image


def test_code_is_stored_by_name():
    config = {
        "optimizer": functools.partial(torch.optim.SGD, 1, lr=0.1),
        "transform": Crop(32),
        "functions": [json.dumps, len],
        "module": np,
        "others": [torch.bfloat16, torch.device("cpu"), Path("a/b"), enum.Enum("Mode", "FAST").FAST, np.longdouble(1)],
        "text": np.str_("ab"),
        "weights": torch.nn.Parameter(torch.ones(2)),
    }
    assert plain(config) == {
        "optimizer": {"function": "torch.optim.sgd.SGD", "args": [1], "keywords": {"lr": 0.1}},
        "transform": {"_class_": "Crop", "activation": "torch.nn.functional.relu", "size": 32},
        "functions": ["json.dumps", "builtins.len"],
        "module": "numpy",
        "others": ["torch.bfloat16", "cpu", "a/b", "FAST", "1.0"],
        "text": "ab",
        "weights": [1, 1],
    }


def test_what_is_at_work_is_not_walked_into():
    def config():
        data = torch.utils.data.TensorDataset(torch.rand(5))
        owner = Plain(table=np.random.rand(10**4), size=3)
        owner.part = Plain(owner=owner)
        live = [torch.nn.Linear(2, 2), data, torch.utils.data.DataLoader(data), logging.getLogger("a")]
        return {"live": [*live, np.random.default_rng(), range(10**30)], "owner": owner, "set": {Crop(1), Crop(2)}}

    first, second = config(), config()
    stored = plain(first)
    assert stored == plain(second)
    assert all(isinstance(one, str) for one in stored["live"])
    assert stored["owner"] == {"table": "<ndarray>", "size": 3, "part": {"owner": "<cycle>"}}


def test_a_web_of_objects_is_walked_only_so_far():
    nodes = [Plain() for _ in range(50)]
    for node in nodes:
        node.neighbours = nodes
    assert len(flatten(plain({"node": nodes[0]}))) == 1


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: np.broadcast_to(0.0, (10**6, 10**6)), "is larger than 4 MiB"),
        (lambda: np.empty((10**12, 0)), "is larger than 4 MiB"),
        (lambda: torch.zeros(1).expand(10**12), "is larger than 4 MiB"),
        (lambda: 10**4300, "has a number of more than 4300 digits"),
    ],
)
def test_a_huge_value_is_refused_by_its_key(make, problem):
    with pytest.raises(UsageError, match=rf"^the config {problem} at the key 'data\.table'$"):
        plain(Plain(data={"table": make()}))
