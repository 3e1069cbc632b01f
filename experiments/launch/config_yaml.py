"""YAML as people write configs in it, within limits that hold before any alias is expanded."""

import re
from dataclasses import dataclass
from typing import Any, ClassVar

import yaml

from milepost.core.store.plain_data.plain import MAX_DEPTH

MAX_VALUES = 100_000
_TAG = "tag:yaml.org,2002:"
_SCALARS = {
    "null": r"~|null|none|",
    "bool": r"true|false",
    "int": r"[-+]?([0-9]+(_[0-9]+)*|0x[0-9a-f]+|0o[0-7]+)",
    "float": r"[-+]?(\.[0-9]+|[0-9]+(_[0-9]+)*(\.[0-9]*(_[0-9]+)*)?)(e[-+]?[0-9]+)?|[-+]?\.inf|\.nan",
    "merge": r"<<",
}


@dataclass(frozen=True)
class Spelt:
    """A value with its spelling. Only its key tells whether `1.10` is a number or a name."""

    value: float | None
    text: str


class _Loader(yaml.SafeLoader):
    """YAML 1.2's scalars, in which `1e-4` is a number and `no`, `010` and `1:30` are what they look like."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012
    yaml_constructors: ClassVar[dict[Any, Any]] = {
        None: yaml.SafeLoader.construct_undefined,
        f"{_TAG}str": yaml.SafeLoader.construct_yaml_str,
        f"{_TAG}map": yaml.SafeLoader.construct_yaml_map,
        f"{_TAG}seq": yaml.SafeLoader.construct_yaml_seq,
        f"{_TAG}python/tuple": yaml.SafeLoader.construct_yaml_seq,  # What `yaml.dump` makes of `betas`.
    }

    def __init__(self, content: str | bytes) -> None:
        super().__init__(content)
        self._depth = 0
        self._count = 0
        self._sizes: dict[yaml.Node, int] = {}

    def peek(self, index: int = 0) -> str:
        """A no-break space, as copied from a web page, indents and separates. Within a text it stays what it is."""
        character = super().peek(index)
        return " " if character == "\xa0" else str(character)

    def scan_to_next_token(self) -> None:
        """As YAML allows and PyYAML does not, a tab may stand wherever it is no indentation."""
        super().scan_to_next_token()
        while self.peek() == "\t":
            indents = not self.flow_level and self.allow_simple_key
            while self.peek() in " \t":
                self.forward()
            if indents and self.peek() not in "#\r\n\0":
                raise ValueError(f"line {self.line + 1} is indented with a tab. YAML needs spaces.")
            super().scan_to_next_token()

    def scan_plain_spaces(self, indent: int, start_mark: Any) -> Any:
        length = 0
        while self.peek(length) in " \t":
            length += 1
        if self.peek(length) in "#\r\n":
            self.forward(length)
        return super().scan_plain_spaces(indent, start_mark)

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        """Count the values as if aliases were copies, which `<<` makes them."""
        is_alias = self.check_event(yaml.AliasEvent)
        before = self._count
        self._depth += 1
        if self._depth > MAX_DEPTH + 1:
            raise RecursionError
        node = super().compose_node(parent, index)
        assert node is not None
        self._depth -= 1
        if is_alias and node not in self._sizes:
            raise RecursionError  # It is part of what it stands for.
        self._count += self._sizes[node] if is_alias else 1
        if self._count > MAX_VALUES:
            raise ValueError(f"it has more than {MAX_VALUES} values")
        self._sizes[node] = self._count - before
        if isinstance(node, yaml.MappingNode) and not is_alias:
            _check_keys(node)
        return node


def _check_keys(node: yaml.MappingNode) -> None:
    seen = set()
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode) and key.value != "<<":
            if key.value in seen:
                raise ValueError(f"line {key.start_mark.line + 1} sets the key {key.value!r:.100} again")
            seen.add(key.value)
            key.tag = f"{_TAG}str"


def _scalar(loader: _Loader, node: Any) -> Spelt:
    kind = node.tag.removeprefix(_TAG)
    text = loader.construct_scalar(node)
    if not re.fullmatch(_SCALARS[kind], text, re.IGNORECASE):
        raise ValueError(f"the value in line {node.start_mark.line + 1} is no {kind}")
    if kind == "int":
        base = 0 if re.search("[xo]", text.lower()) else 10  # With 0, Python reads the prefix, but refuses `010`.
        return Spelt(int(text, base), text)
    if kind == "float":
        return Spelt(loader.construct_yaml_float(node), text)
    if kind == "null":
        return Spelt(None, text)
    return Spelt(text.lower() == "true", text)


for _kind, _pattern in _SCALARS.items():
    _Loader.add_implicit_resolver(_TAG + _kind, re.compile(rf"(?:{_pattern})\Z", re.IGNORECASE), None)
    if _kind != "merge":
        _Loader.add_constructor(_TAG + _kind, _scalar)


def load_yaml(content: str | bytes) -> Any:
    """The one document in `content`, with a `Spelt` for each scalar but text. Raises ValueError or RecursionError."""
    try:
        documents = list(yaml.load_all(content, _Loader))
    except yaml.MarkedYAMLError as error:
        # PyYAML would quote the line, and with it any secret there.
        problem = f"{error.problem!s:.200}"
        mark = error.problem_mark
        if mark:
            problem += f" (line {mark.line + 1}, column {mark.column + 1})"
        raise ValueError(problem) from None
    except (yaml.YAMLError, OverflowError) as error:
        if isinstance(error.__context__, UnicodeError):
            raise error.__context__ from None
        raise ValueError(str(error).partition("\n")[0]) from None
    documents = [one for one in documents if not (isinstance(one, Spelt) and one.value is None)]
    if len(documents) > 1:
        raise ValueError("it has several documents, divided by ---. Make a file of each.")
    return documents[0] if documents else None
