import json
import math
import tracemalloc

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from milepost.core.errors import UsageError
from milepost.experiments.launch.config_files import parse_value, read_config_file
from milepost.experiments.launch.config_layers import parse_arguments

VALUES = {"name": "café", "trainer": {"max_iter": 1e5, "ddp": False}, "model": {"lr": 1e-4, "betas": [0, 0.5]}}
SAMPLES = {
    ".yaml": "name: café\ntrainer:\n  max_iter: 1e5\n  ddp: false\nmodel.lr: 1e-4\nmodel:\n  betas: [0, .5]\n",
    ".json": '{"name": "café",\n "trainer": {"max_iter": 1e5, "ddp": false},\n "model.lr": 1e-4,\n'
    ' "model": {"betas": [0, 0.5]}}',
    ".toml": 'name = "café"\n"model.lr" = 1e-4\nmodel.betas = [0, 0.5]\n[trainer]\nmax_iter = 1e5\nddp = false\n',
}
SAVED = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
}
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=30)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("configs")

    def write_and_read(suffix, content):
        path = folder / f"my{suffix}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_config_file(path, groups={"trainer"})

    return write_and_read


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("suffix", SAMPLES)
def test_every_format_reads_the_same_however_it_was_saved(read, suffix, saved):
    if (suffix, saved) == (".toml", "utf-16"):  # TOML is UTF-8 by definition.
        with pytest.raises(UsageError, match="not UTF-8"):
            read(suffix, SAVED[saved](SAMPLES[suffix]))
        return
    assert read(suffix, SAVED[saved](SAMPLES[suffix])) == VALUES
    assert read(suffix.upper(), SAVED[saved](SAMPLES[suffix])) == VALUES
    assert read(suffix, SAVED[saved]("\n")) == {}


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("a: [010, 1_000, 0x10, 1E3, -.inf, no, 1:30]", {"a": [10, 1000, 16, 1e3, -math.inf, "no", "1:30"]}),
        ("a: [False, TRUE, ~, None, 'null', 2024-01-01]", {"a": [False, True, None, None, "null", "2024-01-01"]}),
        ("name: 1.10\ntags: [007, 1e3, true]", {"name": "1.10", "tags": ["007", "1e3", "true"]}),
        ("dataloader_train: {path: 2024.10}", {"dataloader_train": {"path": "2024.10"}}),
        ("trainer:\n  # max_iter: 3\nname:", {"trainer": {}, "name": None}),
        ("---\na:\t1\t# tabs\n\t\nb: 2\t\n---\n", {"a": 1, "b": 2}),
        ("a:\t1\t\r\n\t\r\nb: |\r\n  x\r\n", {"a": 1, "b": "x\n"}),
        ("a:\n\xa0\xa0b:\xa01\xa0\nc:\n-\xa0x\xa0y", {"a": {"b": 1}, "c": ["x\xa0y"]}),
        ("# nothing", {}),
        ("1: a\ntrue: b", {"1": "a", "true": "b"}),
        (yaml.dump({"betas": (0.5, 0.9)}), {"betas": [0.5, 0.9]}),
        ("a: {b: &b {<<: {x: 1}, x: 2}}\nc: {<<: *b, y: 3}", {"a": {"b": {"x": 2}}, "c": {"x": 2, "y": 3}}),
    ],
)
def test_yaml_means_what_its_author_meant(read, text, values):
    assert repr(read(".yaml", text)) == repr(values)


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        (".yaml", "a:\n  b: 1\n  b: 2", "line 3 sets the key 'b' again"),
        (".yaml", "a.b: 1\na: {b: 1}", "'a.b' twice"),
        (".json", '{"a": 1, "a": 2}', "'a' is set twice"),
        (".json", '{"a": {"b": 1}, "a.b.c": 2}', "'a.b' twice"),
        (".toml", "a = 1\na = 2\n", "'a' is set twice"),
        (".toml", '"a.b" = 1\n[a]\nb = 2', "'a.b' twice"),
        (".yaml", "a:\n\tb: 1", "line 2 is indented with a tab"),
        (".yaml", "a: 1\n---\na: 2", "several documents"),
        (".yaml", "a: !!bool maybe", "line 1 is no bool"),
        (".yaml", "a: !!python/name:os.getcwd", "tag"),
        (".yaml", "trainer:\n  callbacks:\n    ema:", "write null to remove it"),
        (".yaml", "seed=3", "must hold keys"),
        (".yaml", "name: café".encode("latin-1"), "not UTF-8"),
        (".json", '{"a": 1,\n}', "comma"),
        (".json", '// mine\n{"a": 1}', "no comments"),
        (".json", "{'a': 1}", "double quotes"),
        (".json", "```json\n{}\n```", "``` lines"),
        (".json", '{"a":\xa01}', "no-break spaces"),
        (".toml", "```toml\na = 1\n```", "``` lines"),
        (".toml", "a =\xa01", "no-break spaces"),
    ],
)
def test_a_faulty_file_is_refused_with_its_name_and_the_cause(read, suffix, content, message):
    with pytest.raises(UsageError) as refusal:
        read(suffix, content)
    assert f"my{suffix}" in str(refusal.value) and message in str(refusal.value)


def doubling(line):
    return "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {line.replace('*', f'*a{n}')}\n" for n in range(30))


EXCESSIVE = {
    "large.yaml": "#" * 2**21,
    "deep.yaml": "- " * 100_000,
    "deep.json": '{"a":' * 100_000,
    "deep.toml": "a = " + "[" * 100_000,
    "long key.json": json.dumps({"a." * 100_000 + "a": 1}),
    "long key.toml": "a." * 100_000 + "a = 1",
    "many.json": json.dumps({"a": [0] * 100_001}),
    "number.toml": "a = 0x" + "f" * 5000,
    **{f"digits.{end}": f"{start}{'9' * 5000}" for end, start in (("yaml", "a: "), ("toml", "a = "), ("json", ""))},
    "aliases.yaml": doubling("[*, *]"),
    "merges.yaml": doubling("{<<: [*, *]}"),
    "texts.yaml": f"a: &a {'x' * 10_000}\nb: [{'*a,' * 500}]",
    "cycle.yaml": "a: &a {<<: *a}",
}


@pytest.mark.parametrize("name", EXCESSIVE)
def test_an_excessive_file_is_refused_in_bounded_memory(read, name):
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match=r"large|deeper than|more than"):
            read(name, EXCESSIVE[name])
        assert tracemalloc.get_traced_memory()[1] < 32 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("word", "values"),
    [
        ("a=1e-4", {"a": 1e-4}),
        ("a=FALSE", {"a": False}),
        ("a.b=null", {"a": {"b": None}}),
        ("a=[x,1e-4,false]", {"a": ["x", 1e-4, False]}),
        ("a=0.5,0.9", {"a": [0.5, 0.9]}),
        ("a={b.c: 1}", {"a": {"b": {"c": 1}}}),
        ("a='1'", {"a": "1"}),
        ("a=x=y", {"a": "x=y"}),
        ("a=1j", {"a": "1j"}),
        ("a={'b': 1, 'b': 2}", {"a": "{'b': 1, 'b': 2}"}),
        ("name=1e3", {"name": "1e3"}),
        ("tags=[1.10, 'a']", {"tags": ["1.10", "a"]}),
        ("resume=none", {"resume": "none"}),
        ("model.teacher=1.10", {"model": {"teacher": "1.10"}}),
        ("model.teacher=null", {"model": {"teacher": None}}),
    ],
)
def test_a_command_line_value_means_what_its_author_meant(word, values):
    assert repr(parse_arguments([word])) == repr((values, []))


def test_a_file_with_an_equals_sign_in_its_name_is_a_file(tmp_path):
    (path := tmp_path / "lr=0.1.yaml").touch()
    assert parse_arguments([str(path), "a=b.yaml"]) == ({"a": "b.yaml"}, [str(path)])


KEYS = st.text("abc_", min_size=1, max_size=3)
TEXTS = st.text("xyzé#:,'\"\\ [{", max_size=6)
SCALARS = st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False, allow_infinity=False) | TEXTS
CONFIGS = st.dictionaries(
    KEYS, st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=5), max_size=3
)
PIECES = [*"[]{}:,=-.#&*!?|>'\"\\\t\n\0 a1é", "<<", "1e5", "null", "!!int ", "!!float ", "&a ", "*a", "a: ", "---"]
NOISE = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {as_toml(item)}" for key, item in value.items()) + "}"
    return f"[{', '.join(map(as_toml, value))}]" if isinstance(value, list) else json.dumps(value)


@seeded
@given(CONFIGS)
def test_what_another_program_wrote_is_read_back(read, values):
    read_back = [
        read(".json", json.dumps(values)),
        read(".yaml", yaml.safe_dump(values, sort_keys=False)),
        read(".toml", "\n".join(f"{key} = {as_toml(item)}" for key, item in values.items())),
        parse_arguments([f"{key}={item!r}" for key, item in values.items()])[0],
        {key: parse_value(repr(item)) for key, item in values.items()},
    ]
    assert list(map(repr, read_back)) == [repr(values)] * 5


@settings(seeded, max_examples=150)
@given(st.sampled_from(list(SAMPLES)), st.integers(0, 80), NOISE)
def test_any_text_gives_plain_values_or_a_refusal(read, suffix, place, noise):
    damaged = SAMPLES[suffix][:place] + noise + SAMPLES[suffix][place:]
    for parse in (lambda: read(suffix, damaged), lambda: parse_arguments([f"a={noise}", f"b=[{noise}]"])[0]):
        try:
            values = parse()
        except UsageError as refusal:
            assert f"my{suffix}" in str(refusal) or "command line" in str(refusal)
        else:
            assert json.loads(json.dumps(values)) == values
