"""What a launch does for a user's network: the keys that it takes, and whether a teacher has the same one."""

import ast
import dis
import inspect
import shlex
import textwrap
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any

import xxhash

from milepost.core.errors import UsageError
from milepost.core.methods.stored import typed_name
from milepost.core.networks.config import ImageConfig, NetConfig
from milepost.core.networks.own import TARGET_KEY, network_class
from milepost.core.store.checkpoints.ema_snapshots import StoredClass
from milepost.core.store.validation import parse_record
from milepost.core.training.targets import TARGET, class_name, is_plain, leads_to, own_file
from milepost.experiments.launch.config_layers import Layer, group_at, user_values


def _net(values: Mapping[str, Any]) -> dict[str, Any]:
    return group_at(values, "model", "net")


def without_unused_presets(values: dict[str, Any], layers: Sequence[Layer]) -> dict[str, Any]:
    """A named config sizes the built-in network. What the user wrote stays, to be refused if their network lacks it."""
    net = _net(values)
    if net.get(TARGET) is None:
        return values
    taken = {*ImageConfig.model_fields, *inspect.signature(network_class(net[TARGET])).parameters}
    written = _net(user_values(layers))
    unused = NetConfig.model_fields.keys() - taken - written.keys()
    kept = {key: value for key, value in net.items() if key not in unused}
    return {**values, "model": {**values["model"], "net": kept}}


def names_same_network(stored: Mapping[str, Any], asked: Mapping[str, Any]) -> bool:
    """Whether two configs name one class in two ways, as after a move of the project. Only `asked` is imported."""
    old = _net(stored).get(TARGET)
    new = _net(asked).get(TARGET)
    if not isinstance(old, str) or new is None or old == new:
        return False
    return leads_to(old, network_class(new))


def as_named(
    theirs: Mapping[str, Any], ours: Mapping[str, Any], teacher: str, record_of: Callable[[str], Any]
) -> dict[str, Any]:
    """A teacher's `model.net`, with the class as this launch names it. A teacher may be a stranger's."""
    stored = theirs.get(TARGET)
    named = ours.get(TARGET)
    if stored is None and named is None:
        return {key: value for key, value in theirs.items() if key != TARGET}
    if stored is None:
        raise UsageError(
            f"a student starts from its teacher's weights, and {teacher} has a built-in network. "
            f"Leave out {TARGET_KEY} or model.teacher",
            keys=[TARGET_KEY, "model.teacher"],
        )
    if named is None or class_name(named) != class_name(stored):
        record = record_of(teacher) or {"name": str(stored), "file": None}
        parse_record(record, StoredClass, f"the teacher {teacher}")
        word = shlex.quote(f"{TARGET_KEY}={repr(typed_name(record))[1:-1]:.500}")
        raise UsageError(
            f"the teacher {teacher} has the network {class_name(stored)!r:.200}, which a student needs too, and no "
            f"code is imported that only a teacher names. If you trust it, add: {word}",
            keys=[TARGET_KEY, "model.teacher"],
        )
    return {**theirs, TARGET: named}


def code_digest(network: type) -> str:
    """Of the class, and of the user's classes, functions, modules and constants that it leads to by name.

    A teacher is reused only while this is the same. Comments and the rest of the script do not count.
    """
    texts = []
    seen = set()
    pending: list[Any] = [network]
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(item)))
            names = _global_names(compile(tree, "", "exec"))
        except (OSError, TypeError, SyntaxError):  # As in a notebook, where only its functions can be read.
            texts.append(item.__name__)
            pending += filter(inspect.isfunction, vars(item).values())
            continue
        texts.append(ast.unparse(tree))
        scope = getattr(item, "__globals__", None) or vars(inspect.getmodule(item))
        for name in sorted(names & scope.keys()):
            value = scope[name]
            if is_plain(value) or (isinstance(value, list | tuple) and all(map(is_plain, value))):
                texts.append(f"{name}={value!r}")
            members = value.values() if isinstance(value, dict) else [value]  # A table of blocks is common.
            for one in members:
                if (inspect.isclass(one) or inspect.isfunction(one) or inspect.ismodule(one)) and own_file(one):
                    pending.append(one)
    return xxhash.xxh3_64_hexdigest("\n".join(texts).encode())


def _global_names(code: CodeType) -> set[str]:
    """Without `__name__`, which every class reads, and which depends on how the file was loaded."""
    loads = (one for one in dis.get_instructions(code) if one.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    names = {one.argval for one in loads if not one.argval.startswith("__")}
    return names.union(*(_global_names(one) for one in code.co_consts if isinstance(one, CodeType)))
