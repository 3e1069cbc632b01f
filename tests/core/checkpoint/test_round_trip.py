import enum
import json
import re
import struct
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path, PureWindowsPath

import h5py
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from milepost.core.checkpoint.decode import load_checkpoint
from milepost.core.checkpoint.encode import check_storable
from milepost.core.checkpoint.snapshot import Snapshotter
from milepost.core.checkpoint.write import write_checkpoint
from milepost.core.errors import NotFoundError, StateError
from milepost.core.store.checkpoints.checkpoint_digest import checkpoint_digest
from milepost.core.store.checkpoints.checkpoint_file import MAX_DEPTH

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

DTYPES = sorted({v for v in vars(torch).values() if type(v) is torch.dtype and "torch.q" not in str(v)}, key=str)


def bits(tensor):
    integer = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}[tensor.itemsize]
    return tensor.detach().resolve_conj().resolve_neg().view(integer).numpy().tobytes()


def assert_same(a, b):
    assert type(a) is type(b)
    if isinstance(a, torch.Tensor):
        assert (a.dtype, a.shape, a.requires_grad, bits(a)) == (b.dtype, b.shape, b.requires_grad, bits(b))
    elif isinstance(a, np.ndarray | np.generic):
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
    elif isinstance(a, dict):
        assert_same(list(a.items()), list(b.items()))
        for attribute in ("_metadata", "default_factory"):
            assert getattr(a, attribute, None) == getattr(b, attribute, None)
    elif isinstance(a, list | tuple | deque):
        assert getattr(a, "maxlen", None) == getattr(b, "maxlen", None)
        for x, y in zip(a, b, strict=True):
            assert_same(x, y)
    elif isinstance(a, float | complex):
        assert struct.pack("dd", a.real, a.imag) == struct.pack("dd", b.real, b.imag)
    else:
        assert a == b


def random_tensor(dtype, shape, seed=0):
    count = int(np.prod(shape))
    data = np.random.default_rng(seed).integers(0, 2 if dtype is torch.bool else 256, (count + 1) * dtype.itemsize)
    return torch.tensor(data, dtype=torch.uint8).view(dtype)[:count].view(shape)


@st.composite
def tensors(draw):
    shape = draw(hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3))
    tensor = random_tensor(draw(st.sampled_from(DTYPES)), shape, draw(st.integers(0, 99)))
    return tensor.permute(draw(st.permutations(range(len(shape)))))


texts = st.text(st.characters() | st.sampled_from("/.%\0\ud83d\ude00"), max_size=4)
keys = st.recursive(st.none() | st.booleans() | st.integers() | texts | st.binary(max_size=3), st.tuples, max_leaves=2)
arrays = hnp.arrays(hnp.scalar_dtypes() | hnp.unicode_string_dtypes(), hnp.array_shapes(min_dims=0, min_side=0))
values = st.recursive(
    tensors() | arrays | st.one_of(keys, st.floats(), st.complex_numbers(), st.frozensets(keys, max_size=3)),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(keys, inner, max_size=3)
        | st.dictionaries(keys, inner, max_size=3, dict_class=OrderedDict)
    ),
    max_leaves=6,
)


@settings(derandomize=True, database=None, max_examples=150, deadline=None, suppress_health_check=list(HealthCheck))
@given(state=st.dictionaries(keys, values, max_size=4))
def test_any_state_comes_back_with_its_types_and_bits(save, state):
    path = save(state)
    assert_same(load_checkpoint(path), state)
    with h5py.File(path) as file:
        names = []
        file["state"].visit(names.append)
        datasets = [file["state"][name] for name in names if isinstance(file["state"][name], h5py.Dataset)]
        assert sorted(np.size(d[()]) for d in datasets) == sorted(
            np.prod(array["shape"]) for array in json.loads(file["manifest"][()])["arrays"]
        )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_keeps_its_bits_and_strides(save, dtype):
    state = {shape: random_tensor(dtype, shape) for shape in [(), (0, 3), (5,)]}
    state["permuted"] = random_tensor(dtype, (2, 3, 4, 5)).permute(0, 3, 1, 2)
    loaded = load_checkpoint(save(state))
    assert_same(loaded, state)
    assert loaded["permuted"].stride() == state["permuted"].stride()


def test_unusual_values_come_back(save):
    z = torch.randn(3, dtype=torch.complex64)
    padded = np.zeros(2, np.dtype([("a", "u1"), ("b", ">f8", (2,)), ("c", [("d", "U2")])], align=True))
    padded["b"] = 1.5
    state = {
        "views": [torch.arange(3.0).expand(4, 3), torch.arange(9).unfold(0, 4, 2), z.conj(), z.conj().imag, z[1:]],
        "grads": [torch.nn.Parameter(torch.ones(2)), torch.ones(2, requires_grad=True)],
        "module": torch.nn.BatchNorm1d(2).state_dict(),
        "numpy": [np.arange(6).reshape(2, 3).T, np.arange(5)[::-2], np.array([(1, 2.5)], "i1,>f4"), np.ones((1,) * 32)],
        "scalars": [np.float32("nan"), np.bool_(1), np.str_(""), np.str_("é\0"), np.bytes_(b"a\0"), np.int8(-3)],
        "times": [np.datetime64("2020-01-02"), np.array(["NaT", 5], "m8[ms]")],
        "containers": [Counter("aab"), defaultdict(list, a=[1]), defaultdict(None), deque([1], 3), {1, "a", (2,)}],
        "plain": [-0.0, float("-inf"), 10**5000, "\ud83d\ude00", b"x" * 5000, bytearray(b"ab"), 1 - 2j],
        "torch": [torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3]), Path("a/b"), PureWindowsPath("C:/x")],
        "keys": {key: torch.tensor(n) for n, key in enumerate([1, "1", "", "%", ".", "/", "\0", None, "k" * 70_000])},
        "padded": padded,
    }
    loaded = load_checkpoint(save(state))
    assert (loaded["padded"] == padded).all() and loaded.pop("padded").dtype == state.pop("padded").dtype
    assert_same(loaded, state)
    assert loaded["numpy"][0].strides == state["numpy"][0].strides


def test_sparse_and_quantized_tensors_come_back(save):
    x = torch.randn(4, 4).relu()
    sparse = [x.to_sparse(), x.to_sparse_csr(), x.to_sparse_csc(), x.to_sparse_bsr((2, 2)), (x * 0).to_sparse()]
    sparse.append(torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (3,)))
    quantized = [torch.quantize_per_tensor(x, 0.1, 2, d) for d in (torch.qint8, torch.qint32, torch.quint4x2)]
    quantized.append(torch.quantize_per_channel(x, torch.rand(4) + 0.1, torch.arange(4), 1, torch.quint8))
    loaded = load_checkpoint(save({"sparse": sparse, "quantized": quantized}))
    for a, b in zip(loaded["sparse"], sparse, strict=True):
        assert a.layout == b.layout and a._nnz() == b._nnz() and torch.equal(a.to_dense(), b.to_dense())
    for a, b in zip(loaded["quantized"], quantized, strict=True):
        assert (a.dtype, a.qscheme()) == (b.dtype, b.qscheme()) and torch.equal(a.dequantize(), b.dequantize())


def test_tied_tensors_are_stored_once_and_stay_tied(save):
    weight = torch.randn(100_000)
    path = save({"a": weight, "b": {"c": weight.detach()}})
    loaded = load_checkpoint(path)
    assert loaded["a"] is loaded["b"]["c"] and path.stat().st_size < 1.1 * weight.nbytes
    with h5py.File(path) as file:
        assert file["state/a"] == file["state/b/c"]


def test_state_larger_than_one_write_or_one_reading_thread(save):
    state = {"many": [torch.full((3,), n) for n in range(1200)], "large": torch.arange(9_000_000, dtype=torch.int32)}
    assert_same(load_checkpoint(save(state)), state)


def test_copy_by_several_threads_is_whole_and_leaves_tensors_resizable(save, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    large = torch.arange(14_000_001, dtype=torch.int32)
    state = {"large": large, "inner": large[3:-1], "strided": large[:99:2]}
    path = save(state)
    large.resize_(len(large) + 1).resize_(len(large) - 1)
    assert_same(load_checkpoint(path), state)


def test_plain_h5py_browses_the_state_in_logical_order(save):
    weight = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    state = {"net": {"conv.weight": weight, "a/b": weight.bfloat16()}, "adam": {0: [torch.tensor(True)]}}
    with h5py.File(save(state, step=7, attempt=2)) as file:
        assert dict(file.attrs) == {"format": 1, "step": 7, "attempt": 2}
        dataset = file["state/net/conv.weight"]
        assert dataset.chunks is None and np.array_equal(dataset[()], weight.numpy())
        assert np.array_equal(file["state/net/a%2Fb"][()], weight.bfloat16().float().numpy())
        assert file["state/adam/0/0"][()] == np.True_


def test_only_reads_a_subtree(save):
    path = save({"model": {"net": {"w": torch.ones(2)}, "ema": {"w": torch.zeros(2)}}})
    assert_same(load_checkpoint(path, only=("model", "ema")), {"w": torch.zeros(2)})
    with pytest.raises(NotFoundError, match="Did you mean 'ema'"):
        load_checkpoint(path, only=("model", "emma"))


def cycle():
    items = []
    items.append(items)
    return items


def with_storage_of(size):
    tensor = torch.ones(8)[1::2]
    tensor.untyped_storage().resize_(size)
    return tensor


@pytest.mark.parametrize(
    ("value", "named"),
    [
        (object(), "object"),
        (namedtuple("Point", "x")(1), "Point"),
        (enum.IntEnum("Level", "LOW").LOW, "Level"),
        (np.array([None]), "dtype object"),
        (defaultdict(lambda: 1), "factory"),
        (torch.empty(1, device="meta"), "meta tensor"),
        ({torch.ones(1): 1}, "tensor as a key"),
        (cycle(), "contains itself"),
        (with_storage_of(0), "freed"),
        (with_storage_of(31), "cut short"),
    ],
)
def test_what_needs_pickle_is_refused_by_path_and_type(value, named):
    with pytest.raises(StateError, match=re.escape("state['a'][1]") + f".*{named}"):
        check_storable({"a": [0, value]})


def test_nesting_works_up_to_the_limit_and_is_refused_beyond(save):
    state = torch.ones(1)
    for _ in range(MAX_DEPTH):
        state = {"a": state}
    path = save(state)
    assert_same(load_checkpoint(path), state)
    assert len(checkpoint_digest(path)) == 64
    with pytest.raises(StateError, match="nested more than"):
        check_storable({"a": state})


def test_snapshot_is_private_and_reuses_its_buffers(tmp_path):
    state, snapshotter = {"w": torch.zeros(4), "n": np.zeros(2), "history": [1]}, Snapshotter()
    with torch.inference_mode():
        first = snapshotter.take(state)
    second = snapshotter.take(state)
    assert [c.data.ctypes.data for c in first.copies] == [c.data.ctypes.data for c in second.copies]
    state["w"] += 1
    state["n"] += 1
    state["history"].append(2)
    write_checkpoint(tmp_path / "a.h5", second, {})
    assert_same(load_checkpoint(tmp_path / "a.h5"), {"w": torch.zeros(4), "n": np.zeros(2), "history": [1]})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e5m2, torch.complex64], ids=str)
@pytest.mark.parametrize("bad", ["nan", "inf", "-inf"])
def test_all_finite_looks_only_at_the_given_paths(dtype, bad):
    good = torch.full((1000,), torch.finfo(dtype).max)
    spoilt = good.clone()
    spoilt[617] = float(bad)
    snapshot = Snapshotter().take({"net": {"good": good.to(dtype), "bad": spoilt.to(dtype), "empty": torch.ones(0)}})
    assert snapshot.all_finite([("net", "good"), ("net", "empty")])
    assert not snapshot.all_finite([("net", "good"), ("net", "bad")])


def test_digest_depends_on_content_only(save):
    w = torch.randn(3, 4)
    digest = checkpoint_digest(save({"a": w, "b": w, "n": 1}, step=1))
    assert digest == checkpoint_digest(save({"n": 1, "b": w.T.contiguous().T, "a": w.clone()}, step=2))
    changes = [{"a": w + 1}, {"a": w.view(4, 3)}, {"a": w.view(torch.int32)}, {"n": 1.0}, {"c": None}]
    assert len({digest, *(checkpoint_digest(save({"a": w, "b": w, "n": 1} | c)) for c in changes)}) == 6


def test_all_finite_passes_over_an_infinite_mask_between_parameters():
    snapshot = Snapshotter().take({"a": torch.ones(3), "mask": torch.full((3,), -torch.inf), "b": torch.ones(3)})
    assert snapshot.all_finite([("a",), ("b",)])
    assert not snapshot.all_finite([("a",), ("mask",)])
