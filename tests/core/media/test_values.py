"""What `Image`, `Histogram` and `Text` make of their input, held to NumPy and to pixels that are worked out by hand."""

import io
import math
import pickle

import numpy as np
import PIL.Image
import pytest
import torch
from matplotlib.figure import Figure

from milepost import Histogram, Image, Text, UsageError
from milepost.core.media import histogram
from milepost.core.store.media import decode_bins

RGB = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
RGB[0, :2] = [[0], [255]]
CHW = torch.from_numpy(RGB).permute(2, 0, 1)


def pixels(image):
    return np.asarray(PIL.Image.open(io.BytesIO(image.encode())))


def bins(medium):
    return decode_bins(medium.encode(), "the test")


@pytest.mark.parametrize(
    "data",
    [
        RGB,
        RGB.tolist(),
        RGB.transpose(2, 0, 1),
        RGB.astype(">i4"),
        RGB / 255,
        CHW,
        torch.from_numpy(RGB),
        CHW.bfloat16(),
        CHW.half() / 255,
        (CHW / 127.5 - 1).requires_grad_(),
        CHW[None].float().contiguous(memory_format=torch.channels_last),
        CHW.double() * 40 - 3000,
        (CHW.double() - 127.5) * 1.4e306,
        CHW.float().to_sparse(),
        PIL.Image.fromarray(RGB),
        [Image(RGB)],
        iter([RGB]),
    ],
    ids=lambda data: f"{type(data).__name__} {getattr(data, 'dtype', '')}",
)
def test_every_form_of_a_picture_gives_its_pixels(data):
    assert np.array_equal(pixels(Image(data)), RGB)


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        ([0.2, 0.4], {}, [51, 102]),
        ([-0.02, 0.2, 1.03], {}, [0, 51, 255]),
        ([-1.1, 0.2, 1.1], {}, [0, 153, 255]),
        ([0.2, 0.6], {"value_range": (-1, 1)}, [153, 204]),
        ([2.0, 3.0, 7.0], {}, [0, 51, 255]),
        ([math.nan, -math.inf, 0.2, math.inf], {}, [0, 0, 51, 255]),
        ([math.nan, math.nan], {}, [0, 0]),
        ([1e9, 1e9], {}, [255, 255]),
        ([True, False], {}, [255, 0]),
        ([3, 19], {}, [3, 19]),
        ([0, 1, 3], {}, [0, 85, 255]),
    ],
)
def test_values_are_read_in_the_first_usual_range_that_holds_them(values, options, expected):
    assert pixels(Image([values], **options)).tolist() == [expected]


@pytest.mark.parametrize("mode", PIL.Image.MODES)
def test_a_pil_image_may_have_any_mode(mode):
    picture = PIL.Image.frombytes(mode, (7, 5), RGB.tobytes() * 2)
    if mode in ("P", "PA"):
        picture.putpalette(list(range(256)) * 3)
    shown = pixels(Image(picture))
    assert shown.shape[:2] == (5, 7)
    assert len(np.unique(shown)) > 1


def test_batches_and_lists_make_a_grid():
    batch = torch.arange(5, dtype=torch.uint8).view(5, 1, 1, 1).expand(5, 1, 6, 8)
    for data in (batch, list(batch), batch[:, 0], batch.permute(0, 2, 3, 1).numpy()):
        grid = pixels(Image(data))
        assert grid.shape == (14, 28)
        assert grid[::8, ::10].tolist() == [[0, 1, 2], [3, 4, 64]]
    mixed = pixels(Image([RGB, np.ones((2, 2)), np.zeros((2, 2, 4))]))
    assert np.array_equal(mixed[:5, :7, :3], RGB)
    assert [mixed[0, 0, 3], *mixed[0, 9], *mixed[7, 0]] == [255, 255, 255, 255, 255, 0, 0, 0, 0]


def test_the_source_may_change_at_once_and_no_random_number_is_drawn(tmp_path):
    tensor, array, picture = CHW.clone(), RGB.copy(), PIL.Image.fromarray(RGB)
    picture.save(tmp_path / "x.bmp")
    figure = Figure((1, 0.5), dpi=20, facecolor="red")
    generators = torch.get_rng_state(), np.random.get_state()[1:3]
    images = [Image(one) for one in (tensor, array, picture, tmp_path / "x.bmp")]
    drawn, counted = Image(figure), Histogram(tensor, 2)
    tensor.zero_().resize_(1000)
    array.fill(0)
    picture.paste(0, (0, 0, 7, 5))
    (tmp_path / "x.bmp").unlink()
    figure.set_facecolor("blue")
    assert all(np.array_equal(pixels(pickle.loads(pickle.dumps(image))), RGB) for image in images)
    assert (pixels(drawn) == np.full((10, 20, 4), (255, 0, 0, 255))).all()
    assert bins(counted).counts.tolist() == np.histogram(RGB, 2)[0].tolist()
    np.testing.assert_equal(
        (torch.get_rng_state().numpy(), np.random.get_state()[1:3]), (generators[0].numpy(), generators[1])
    )


@pytest.fixture(params=["later", "at once", "as on a GPU"])
def counted(request, monkeypatch):
    monkeypatch.setattr(histogram, "_PIECE", 100)
    monkeypatch.setattr(histogram, "_PIECE_ON_GPU", 100)
    if request.param == "at once":
        monkeypatch.setattr(histogram, "_MAX_COPIED", -1)
    if request.param == "as on a GPU":
        monkeypatch.setattr(histogram, "_accelerator_of", lambda parts: torch.device("cpu"))


@pytest.mark.parametrize(
    "values",
    [
        torch.randn(3, 50, 7, generator=torch.Generator().manual_seed(0)).transpose(0, 2).requires_grad_(),
        torch.linspace(-3, 3, 301).bfloat16(),
        torch.tensor([math.nan, 1, -math.inf, 2, math.inf]),
        torch.tensor([math.nan]),
        torch.empty(0, 3),
        torch.tensor(4.0),
        torch.tensor([True, False, True]),
        np.arange(641, dtype=np.uint16)[::-1],
        [0.1 * number for number in range(11)],
    ],
    ids=lambda values: str(getattr(values, "shape", "list")),
)
def test_a_histogram_is_that_of_numpy_for_the_finite_values(values, counted):
    plain = values.detach().double().numpy() if isinstance(values, torch.Tensor) else np.array(values, float)
    counts, edges = np.histogram(plain[np.isfinite(plain)], 10)
    found = bins(Histogram(values, 10))
    assert found.counts.tolist() == counts.tolist()
    assert found.edges.tolist() == edges.tolist()
    assert found.non_finite == (~np.isfinite(plain)).sum()


@pytest.mark.parametrize("values", [[1e30, 1e30], [-1.7e308, 1.7e308], [1.0, 1 + 2e-16]])
def test_a_histogram_takes_ranges_that_numpy_refuses(values, counted):
    found = bins(Histogram(values))
    assert found.counts.sum() == 2
    assert np.isfinite(found.edges).all()
    assert found.edges[0] <= values[0] <= values[1] <= found.edges[-1] > found.edges[0]


def test_a_histogram_takes_several_tensors_or_ready_counts():
    assert bins(Histogram(torch.nn.Linear(3, 2).parameters())).counts.sum() == 8
    assert bins(Histogram({"a": torch.ones(2), "b": np.ones(3)}.values())).counts.sum() == 5
    found = bins(Histogram.from_counts(torch.tensor([2, 5]), [0, 1, 10]))
    assert (found.counts.tolist(), found.edges.tolist()) == ([2, 5], [0, 1, 10])


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Image(torch.zeros(5)), r"shape \(5,\)"),
        (lambda: Image(torch.zeros(2, 5, 6, 7)), "1, 3 or 4 channels"),
        (lambda: Image(torch.zeros(0, 3, 8, 8)), "shape"),
        (lambda: Image([]), "empty"),
        (lambda: Image(None), "real numbers"),
        (lambda: Image(torch.zeros(1).expand(10**6, 10**6)), "pixels"),
        (lambda: Image([np.zeros((1, 9000)), np.zeros((9000, 1))]), "pixels"),
        (lambda: Image("nowhere.png"), "no file"),
        (lambda: Image(__file__), "cannot read"),
        (lambda: Image("https://key@example.invalid/x.png"), "not a URL"),
        (lambda: Image(RGB, value_range=(1, 1)), "black and of white"),
        (lambda: Image(RGB, "x" * 10_001), "caption"),
        (lambda: Histogram([None]), "not a NoneType"),
        (lambda: Histogram([1], 0), "bins"),
        (lambda: Histogram([1], [0, 1]), "from_counts"),
        (lambda: Histogram(torch.zeros(2, dtype=torch.complex64)), "complex"),
        (lambda: Histogram([[1], [1, 2]]), "array"),
        (lambda: Histogram.from_counts([1], [0]), "one more edge"),
        (lambda: Histogram.from_counts([1], [1, 0]), "rising"),
        (lambda: Text(b"x"), "takes a str"),
        (lambda: Text("x" * (2**24 + 1)), "add_artifact"),
    ],
)
def test_bad_input_is_refused_at_once(make, words):
    with pytest.raises(UsageError, match=words):
        make()
