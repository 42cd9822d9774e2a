"""`GridCRF` with each kind of factor, with logs, and with truncated inference."""

import gc
import importlib
import weakref

import numpy as np
import pytest
from helpers import assert_within_contract

import gradmethods as gm
from gradmethods.layers import grid

torch = pytest.importorskip("torch")
layers = importlib.import_module("gradmethods.torch")
GridCRF = layers.GridCRF

LABELS = 3
TRW = gm.TreeReweighted(0.5)
TRUNCATED = gm.Truncated(TRW, 2)


def tensors(*shapes, dtype=torch.float64):
    rng = np.random.default_rng(0)
    arrays = [0.5 * rng.normal(size=shape) for shape in shapes]
    return [torch.tensor(array, dtype=dtype, requires_grad=True) for array in arrays]


def output_and_gradients(function, inputs):
    output = function(*inputs)
    weights = torch.arange(output.numel(), dtype=output.dtype).sin().reshape(output.shape)
    gradients = torch.autograd.grad(output, inputs, weights)
    return output.detach().numpy(), np.concatenate([each.ravel() for each in gradients])


def on_dense_graph(inference, factors, log):
    """The same layer, written with tensor operations and `marginals`."""

    def function(logits, horizontal, vertical):
        batch, _, height, width = logits.shape
        blocks = [logits.permute(0, 2, 3, 1)]
        for terms, place in ((horizontal, (height, width - 1)), (vertical, (height - 1, width))):
            if isinstance(factors, gm.Banded):
                distances = (torch.arange(LABELS)[:, None] - torch.arange(LABELS)).abs()
                terms = torch.nn.functional.pad(terms, (0, LABELS))[..., distances]
            blocks.append(terms.expand(batch, *place, LABELS, LABELS))
        theta = torch.cat([block.flatten(1) for block in blocks], dim=1)
        graph = gm.FactorGraph.grid(height, width, LABELS)
        flat = layers.marginals(graph, theta, inference)[:, : graph.node_size]
        image = flat.reshape(batch, height, width, LABELS).permute(0, 3, 1, 2)
        return image.log() if log else image

    return function


def assert_is_dense_graph(inference, factors, inputs, log=False):
    crf = GridCRF(LABELS, inference=inference, factors=factors)
    output, gradient = output_and_gradients(lambda *each: crf(*each, log=log), inputs)
    expected, truth = output_and_gradients(on_dense_graph(inference, factors, log), inputs)
    np.testing.assert_allclose(output, expected, atol=3e-5)
    assert_within_contract(gradient, truth, tol=2e-6)


@pytest.mark.parametrize("inference", [TRW, TRUNCATED, gm.Truncated(gm.MeanField(), 2)], ids=repr)
@pytest.mark.parametrize(
    ("factors", "horizontal", "vertical"),
    [
        (None, (3, 3), (2, 1, 1, 3, 3)),
        (None, (3, 3), (4, 3, 3)),
        (gm.Shared(), (3,), ()),
        (gm.Dense(), (3, 3), (2, 2, 4, 3, 3)),
        (gm.Banded(2), (2,), (2, 2, 4, 2)),
        (gm.Banded(2), (3, 1, 2), (2, 1, 1, 2)),
    ],
)
def test_each_kind_is_the_dense_graph(inference, factors, horizontal, vertical):
    inputs = tensors((2, LABELS, 3, 4), horizontal, vertical)
    assert_is_dense_graph(inference, factors, inputs, log=factors is not None)


@pytest.mark.parametrize("inference", [TRW, TRUNCATED], ids=repr)
@pytest.mark.parametrize("shape", [(1, 4), (4, 1), (1, 1)])
@pytest.mark.parametrize(("factors", "weights"), [(None, (3, 3)), (gm.Banded(2), (2,))])
def test_a_single_row_or_column(inference, shape, factors, weights):
    assert_is_dense_graph(inference, factors, tensors((1, LABELS, *shape), weights, weights))


def test_the_parameter_starts_at_smoothness_for_equal_labels():
    assert GridCRF(5, 2.0, factors=gm.Banded(3)).pairwise.tolist() == [[2, 0, 0]] * 2
    assert GridCRF(5, factors=gm.Potts()).pairwise.tolist() == [[0.5]] * 2
    state = GridCRF(2).state_dict()
    assert {name: value.tolist() for name, value in state.items()} == {
        "pairwise": [[[0.5, 0], [0, 0.5]]] * 2
    }


@pytest.mark.parametrize(
    ("factors", "shape", "kind"),
    [
        (None, (3, 3), gm.Shared),
        (None, (1, 1, 1, 3, 3), gm.Shared),
        (None, (3, 1, 3, 3), gm.Dense),
        (gm.Dense(), (3, 3), gm.Dense),
    ],
)
def test_tables_are_shared_unless_the_terms_vary(factors, shape, kind):
    graphs = []

    class Mine:
        def solve(self, model, tol, start=None):
            graphs.append(model.graph)
            return TRW.solve(model, tol, start)

    class WithoutTables(Mine):
        needs_tables = False

        def solve(self, model, tol, start=None):
            graphs.append(model.graph)
            return gm.infer(model, TRW, tol)

    inputs = tensors((1, LABELS, 3, 4), shape)
    for inference in (Mine(), WithoutTables()):
        GridCRF(LABELS, inference=inference, factors=factors)(*inputs)
    assert [type(graph.factors) for graph in graphs] == [gm.Dense, kind]


def test_a_users_inference_keeps_what_its_solutions_offer():
    class Mine:
        def solve(self, model, tol, start=None):
            return TRUNCATED.solve(model, tol, start)

    assert_is_dense_graph(Mine(), None, tensors((1, LABELS, 3, 4), (3, 3), (3, 3)))


def test_a_users_method_gets_dense_tables():
    class Mine(gm.GradientMethod):
        def compute(self, solution, g):
            assert solution.model.graph.factors == gm.Dense()
            return gm.BackBP(self.tol).compute(solution, g)

    inputs = tensors((1, LABELS, 3, 4), (3, 3), (3, 3))
    _, gradient = output_and_gradients(GridCRF(LABELS, method=Mine()), inputs)
    _, truth = output_and_gradients(on_dense_graph(TRW, None, log=False), inputs)
    assert_within_contract(gradient, truth, tol=2e-6)


@pytest.mark.parametrize("inference", [TRW, TRUNCATED, gm.MeanField(), gm.Exact()], ids=repr)
@pytest.mark.parametrize(("gap", "dtype"), [(110, torch.float32), (1e4, torch.float64)])
def test_confident_logits_right_and_wrong(inference, gap, dtype):
    """Beyond a gap of 30, the loss of a wrong label rises one to one, and its gradient stays."""
    crf = GridCRF(LABELS, inference=inference)
    targets = torch.tensor([[[0, 1, 2], [2, 0, 1]]])

    def loss_and_gradient(size, dtype, log_probabilities):
        (logits,) = tensors((1, LABELS, 2, 3), dtype=dtype)
        offsets = torch.zeros_like(logits)
        offsets[0, 0, 0, :2] = size
        output = log_probabilities(logits + offsets)
        loss = torch.nn.functional.nll_loss(output, targets, reduction="sum")
        gradients = torch.autograd.grad(loss, [logits, crf.pairwise])
        assert gradients[0].dtype == output.dtype == dtype
        return loss.item() - size, np.concatenate([each.ravel() for each in gradients])

    loss, gradient = loss_and_gradient(gap, dtype, lambda logits: crf(logits, log=True))
    expected, truth = loss_and_gradient(30, torch.float64, lambda logits: crf(logits).log())
    assert loss == pytest.approx(expected, abs=1e-4)
    assert_within_contract(gradient, truth, tol=2e-6)


@pytest.mark.parametrize("inference", [TRW, TRUNCATED], ids=repr)
def test_an_impossible_label_leaves_the_gradient_finite(inference):
    (logits,) = tensors((1, LABELS, 3, 4))
    mask = torch.zeros_like(logits)
    mask[0, 2, 1] = -torch.inf
    crf = GridCRF(LABELS, inference=inference)
    assert torch.equal(crf(logits + mask, log=True).isinf(), mask.isinf())
    _, gradient = output_and_gradients(lambda x: crf(x + mask, log=True)[:, :2], [logits])
    _, truth = output_and_gradients(lambda x: crf(x + mask)[:, :2].log(), [logits])
    assert_within_contract(gradient, truth, tol=2e-6)


@pytest.fixture
def swept(monkeypatch):
    """Whether each call of the line sweeps kept a tape, and a weak reference to its result."""
    calls = []
    sweep_grid = grid.sweep_grid

    def watched(*arguments):
        result = sweep_grid(*arguments)
        calls.append((arguments[-1], result and weakref.ref(result)))
        return result

    monkeypatch.setattr(grid, "sweep_grid", watched)
    return calls


def test_the_tape_is_kept_only_until_the_backward_pass(swept, monkeypatch):
    monkeypatch.setattr(grid, "_graph", None)
    crf = GridCRF(LABELS, inference=TRUNCATED, factors=gm.Banded(2))
    (logits,) = tensors((1, LABELS, 3, 4))
    crf(logits).square().sum().backward()  # compiling leaves cycles
    swept.clear()
    gc.disable()
    try:
        with torch.no_grad():
            unrecorded = crf(logits)
        output = crf(logits)
        assert [(has_tape, bool(result())) for has_tape, result in swept] == [
            (False, False),
            (True, True),
        ]
        assert torch.equal(output, unrecorded)
        output.square().sum().backward()
        assert swept[-1][1]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("inference", [TRW, TRUNCATED], ids=repr)
@pytest.mark.parametrize("log", [False, True])
def test_changing_the_output_does_not_corrupt_the_backward_pass(inference, log):
    crf = GridCRF(LABELS, inference=inference)
    inputs = tensors((1, LABELS, 1, 1)) if inference is TRW else tensors((1, LABELS, 3, 4))
    _, gradient = output_and_gradients(lambda x: crf(x, log=log).mul_(2), inputs)
    _, truth = output_and_gradients(lambda x: crf(x, log=log) * 2, inputs)
    assert np.array_equal(gradient, truth)


def test_terms_that_the_line_sweeps_decline(swept):
    logits, horizontal, vertical = tensors((1, LABELS, 3, 4), (3, 3), (3, 3))
    with torch.no_grad():
        horizontal[0, 1] = -torch.inf
    assert_is_dense_graph(TRUNCATED, None, [logits, horizontal, vertical])
    assert swept == [(True, None)]


def test_another_method_is_not_passed_over():
    (logits,) = tensors((1, LABELS, 3, 4))
    output = GridCRF(LABELS, inference=TRUNCATED, method=gm.BackBP())(logits)
    with pytest.raises(gm.NotApplicableError, match="BackBP"):
        output.square().sum().backward()


@pytest.mark.parametrize("inference", [TRW, TRUNCATED], ids=repr)
def test_an_empty_batch(inference):
    crf = GridCRF(LABELS, inference=inference)
    crf(*tensors((0, LABELS, 3, 4))).sum().backward()
    assert not crf.pairwise.grad.any()


def test_clear_errors():
    logits, by_row = tensors((1, LABELS, 3, 4), (3, 1, 3, 3))
    with pytest.raises(ValueError, match="one table for a whole image"):
        GridCRF(LABELS, factors=gm.Shared())(logits, by_row)
    with pytest.raises(ValueError, match=r"horizontal .* broadcast to \(1, 3, 3, 1\)"):
        GridCRF(LABELS, factors=gm.Potts())(logits, by_row)
    with pytest.raises(ValueError, match="the logits have shape"):
        GridCRF(2, factors=gm.Potts())(logits)
    with pytest.raises(ValueError, match="no groups"):
        GridCRF(LABELS, factors=gm.Shared([0, 1]))
    with pytest.raises(TypeError, match="factors must be"):
        GridCRF(LABELS, factors=gm.Potts)
    with pytest.raises(gm.InvalidModelError, match="nan"):
        GridCRF(LABELS, inference=TRUNCATED)(logits * torch.nan)


@pytest.mark.parametrize("log", [False, True])
def test_the_line_sweeps_ignore_what_comes_back_to_an_impossible_label(log):
    logits = torch.arange(12.0).sin().reshape(1, 3, 2, 2)
    logits[0, 0, 0, 0] = -torch.inf
    logits.requires_grad_()
    output = GridCRF(3, inference=gm.Truncated(gm.TreeReweighted(0.5), 2))(logits, log=log)
    g = torch.arange(12.0).reshape(output.shape)
    (expected,) = torch.autograd.grad(output, logits, g, retain_graph=True)
    g[0, 0, 0, 0] = torch.nan
    assert torch.equal(torch.autograd.grad(output, logits, g)[0], expected)
