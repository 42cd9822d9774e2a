"""Line sweeps on probabilities, against PyTorch's autograd on the same sweeps in logs."""

import concurrent.futures

import numpy as np
import pytest

import gradmethods as gm
from gradmethods.backend.runtime import buffers
from gradmethods.backend.truncated.lines import run
from gradmethods.backend.truncated.lines.image import sweep_grid
from gradmethods.backend.truncated.lines.run import LineSweeps, safe_spread

torch = pytest.importorskip("torch")
from plain_line_sweeps import output_and_gradients  # noqa: E402

TOLERANCES = {np.float32: 2e-5, np.float64: 1e-12}


@pytest.fixture(autouse=True)
def one_torch_thread():
    """On tensors this small, its threads would only wait for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def random_image(kind="band", shape=(5, 9, 11), dtype=np.float32, seed=0, radius=3):
    """The logits with the two edge terms, and a gradient of a loss."""
    rng = np.random.default_rng(seed)
    states, height, width = shape
    edges = [(height, width - 1), (height - 1, width)]
    shapes = {
        "band": [(*each, radius) for each in edges],
        "shared": [(states, states)] * 2,
        "dense": [(*each, states, states) for each in edges],
    }
    *arrays, g = (rng.normal(size=each).astype(dtype) for each in [shape, *shapes[kind], shape])
    return arrays, g


def results(arrays, g, rho=0.5, sweeps=3, log=True):
    swept = sweep_grid(*arrays, arrays[1].ndim == 3, rho, sweeps, log, keep_tape=True)
    return [swept.output, *swept.pull_back(g)]


def check(arrays, g, rho=0.5, sweeps=3, log=True):
    output, *gradients = results(arrays, g, rho, sweeps, log)
    expected, true_gradients = output_and_gradients(
        arrays, arrays[1].ndim == 3, rho, sweeps, log, g
    )
    tolerance = TOLERANCES[arrays[0].dtype.type]
    assert output.dtype == arrays[0].dtype
    np.testing.assert_allclose(output, expected, rtol=tolerance, atol=tolerance)
    for gradient, truth, array in zip(gradients, true_gradients, arrays, strict=True):
        assert gradient.shape == array.shape
        assert gradient.dtype == array.dtype
        scale = max(np.abs(truth).max(initial=0), np.abs(g).max())
        np.testing.assert_allclose(gradient, truth, rtol=0, atol=tolerance * scale)


def assert_same(first, second):
    for one, other in zip(first, second, strict=True):
        np.testing.assert_array_equal(one, other)


def precision_of(arrays, rho=0.5):
    lines = LineSweeps.of(*arrays, arrays[1].ndim == 3, rho)
    return lines and lines.tiling.dtype


@pytest.mark.parametrize("log", [True, False])
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("kind", ["band", "shared", "dense"])
def test_each_kind_agrees_with_autograd(kind, dtype, log):
    check(*random_image(kind, dtype=dtype), log=log)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("rho", [1.0, 0.7])
def test_other_counting_numbers_agree_with_autograd(rho, dtype):
    check(*random_image(dtype=dtype), rho=rho)


@pytest.mark.parametrize("kind", ["band", "shared", "dense"])
@pytest.mark.parametrize("shape", [(4, 1, 9), (4, 9, 1), (3, 1, 1), (2, 8, 16), (1, 3, 2)])
def test_any_shape_works(kind, shape):
    check(*random_image(kind, shape), sweeps=2)


@pytest.mark.parametrize("radius", [1, 5])
def test_other_radii_agree_with_autograd(radius):
    check(*random_image(shape=(12, 4, 9), radius=radius))


@pytest.mark.parametrize("states", [7, 8, 12, 13])
def test_a_shared_table_of_several_blocks_agrees_with_autograd(states):
    check(*random_image("shared", (states, 2, 3)), sweeps=1)


def test_a_shared_table_adds_up_over_more_strips_than_bundles():
    check(*random_image("shared", (2, 2, 70), np.float64), sweeps=1)


def strong_image(dtype, rho, spread, band):
    """Unaries that pull against the edges, with gaps up to and beyond what can matter."""
    (logits, horizontal, vertical), g = random_image(dtype=dtype, seed=1)
    rng = np.random.default_rng(2)
    logits *= rng.choice([0.1, 1, 3], logits.shape[1:]).astype(dtype) * dtype(spread * rho)
    horizontal[...] = vertical[...] = np.array(band) * spread * rho
    return [logits, horizontal, vertical], g


@pytest.mark.parametrize("band", [(1, 0, 0), (-1, -1, -1), (0.5, -0.5, 0.2)])
@pytest.mark.parametrize("rho", [0.5, 1.0, 0.3])
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_the_strongest_couplings_of_each_precision_are_right(dtype, rho, band):
    arrays, g = strong_image(dtype, rho, 0.999 * safe_spread(dtype, 5, rho), band)
    assert precision_of(arrays, rho) == dtype
    check(arrays, g, rho, sweeps=2)


def test_the_idle_lines_of_a_strong_shared_table_stay_in_range():
    (logits, horizontal, vertical), g = random_image("shared", (3, 5, 5))
    vertical[...] = -37 * np.float32([[1, 0, 1], [1, 1, 0], [1, 1, 1]])
    assert precision_of([logits, horizontal, vertical], rho=1.0) == np.float32
    check([logits, horizontal, vertical], g, rho=1.0, sweeps=6)


def test_a_label_that_is_beyond_the_range_of_exp_can_still_win():
    """Three neighbours lift it by 63 and a fourth by 21, and its edges by 42 more, against 95."""
    logits = np.zeros((2, 3, 3), np.float32)
    logits[0] = -1000
    logits[:, 1, 1] = 0, -95
    logits[:, 1, 2] = 0, -1000
    band = np.float32([21, 0, 0])
    arrays = [logits, np.tile(band, (3, 2, 1)), np.tile(band, (2, 3, 1))]
    assert precision_of(arrays) == np.float32
    check(arrays, random_image(shape=(2, 3, 3))[1])


def test_weights_from_minus_ten_to_ten_stay_in_float32():
    assert safe_spread(np.float32, 256, 0.5) > 20 / 0.5


@pytest.mark.parametrize("band", [(1, 0, 0), (-1, -1, -1)])
def test_float32_moves_to_float64_beyond_its_range(band):
    arrays, g = strong_image(np.float32, 0.5, 120, band)
    assert precision_of(arrays) == np.float64
    check(arrays, g, sweeps=2)


@pytest.mark.parametrize("log", [True, False])
@pytest.mark.parametrize("gap", [110, 1000, np.inf])
def test_confident_logits_and_masks_are_right(gap, log):
    arrays, g = random_image()
    is_low = np.random.default_rng(3).random(g.shape) < 0.5
    is_low[2] = False
    arrays[0][is_low] -= gap
    check(arrays, g, log=log)


@pytest.mark.parametrize("kind", ["band", "shared", "dense"])
@pytest.mark.parametrize(
    ("which", "value"),
    [(0, np.nan), (0, np.inf), (1, np.nan), (1, -np.inf), (2, np.inf), (2, 250), (2, -1e30)],
)
def test_it_declines_what_needs_logs(kind, which, value):
    arrays, _ = random_image(kind)
    arrays[which].flat[-2] = value
    assert sweep_grid(*arrays, kind == "band", 0.5, 2, True, True) is None


def test_it_declines_a_pixel_without_a_label_and_a_large_counting_number():
    arrays, _ = random_image()
    assert sweep_grid(*arrays, True, 1.5, 2, True, True) is None
    arrays[0][:, 8, 10] = -np.inf
    assert sweep_grid(*arrays, True, 0.5, 2, True, True) is None


def test_strides_change_nothing():
    (logits, horizontal, vertical), g = random_image()
    horizontal[...] = horizontal[0, 0]
    channels_last = np.moveaxis(np.moveaxis(logits, 0, -1).copy(), -1, 0)
    broadcast = np.broadcast_to(horizontal[0, 0], horizontal.shape)
    flipped = vertical[::-1].copy()[::-1]
    assert_same(
        results([logits, horizontal, vertical], g),
        results([channels_last, broadcast, flipped], np.asfortranarray(g)),
    )


@pytest.mark.parametrize("exponent", [-100, 100])
def test_the_scale_of_the_loss_costs_no_digits(exponent):
    arrays, g = strong_image(np.float32, 0.5, 40, (1, 0, 0))
    check(arrays, np.ldexp(g, exponent), sweeps=2)


def test_a_gradient_that_is_not_finite_is_an_error():
    arrays, g = random_image()
    with pytest.raises(gm.ConvergenceError, match="overflows float32"):
        results(arrays, np.sign(g) * np.float32(3e38))
    g[0, 0, 0] = np.nan
    with pytest.raises(ValueError, match="must be finite"):
        results(arrays, g)


def test_rounding_does_not_grow_over_many_sweeps():
    (logits, horizontal, vertical), g = random_image(shape=(3, 6, 6))
    check([logits, horizontal / 4, vertical / 4], g, rho=1.0, sweeps=20)


@pytest.mark.parametrize("kind", ["band", "shared"])
def test_results_do_not_depend_on_the_threads(kind):
    arrays, g = random_image(kind, (6, 70, 150))
    with gm.threads(1):
        alone = results(arrays, g)
    with gm.threads(3):
        assert_same(alone, results(arrays, g))


@pytest.mark.parametrize("sweeps", [1, 5, 9])
def test_checkpoints_change_no_bit_however_often_it_pulls_back(monkeypatch, sweeps):
    arrays, g = random_image()
    output, *gradients = results(arrays, g, sweeps=sweeps)
    monkeypatch.setattr(run, "TAPE_BYTES", 1)
    swept = sweep_grid(*arrays, True, 0.5, sweeps, True, True)
    np.testing.assert_array_equal(swept.output, output)
    swept.output[...] = 0
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for again in pool.map(swept.pull_back, [g] * 3):
            assert_same(again, gradients)


def test_live_sweeps_keep_their_own_tapes():
    images = [random_image(shape=(6, 40, 40), seed=seed) for seed in range(3)]
    expected = [results(*image)[1:] for image in images]
    live = [sweep_grid(*arrays, True, 0.5, 3, True, True) for arrays, _ in images]
    for swept, (_, g), gradients in zip(live, images, expected, strict=True):
        assert_same(swept.pull_back(g), gradients)


def test_without_a_gradient_there_is_no_tape(monkeypatch):
    arrays, g = random_image()
    expected = results(arrays, g)[0]
    monkeypatch.delattr(buffers, "tape")
    swept = sweep_grid(*arrays, True, 0.5, 3, True, keep_tape=False)
    np.testing.assert_array_equal(swept.output, expected)
    with pytest.raises(ValueError, match="keep_tape"):
        swept.pull_back(g)


def test_the_caller_keeps_its_subnormal_numbers():
    results(*random_image())
    assert np.float32(1e-30) * np.float32(1e-10) > 0
