import copy
import pickle
import time

import numpy as np
import pytest
from structured_models import GRAPHS, enumerated, true_moments

import gradmethods as gm
from gradmethods.backend.structure import contraction_norm
from gradmethods.model.conditioning import levelled, with_hard_masks

each_graph = pytest.mark.parametrize("graph", GRAPHS.values(), ids=GRAPHS)
CHAIN = [(0, 1), (1, 2)]


def test_a_band_expands_by_distance():
    graph = gm.FactorGraph([2, 4], [(0, 1)], gm.Banded(2))
    table = graph.dense().factor_view(graph.expand([0, 0, 0, 0, 0, 0, 5, -np.inf]), 0)
    assert table.tolist() == [[5, -np.inf, 0, 0], [-np.inf, 5, -np.inf, 0]]


def test_each_edge_gets_the_table_of_its_group():
    graph = gm.FactorGraph([2, 2, 2], [*CHAIN, (2, 0)], gm.Shared([1, 0, 1]))
    vector = np.arange(graph.size, dtype=float)
    tables = graph.dense().factors_view(graph.expand(vector))
    np.testing.assert_array_equal(tables, graph.factors_view(vector)[[1, 0, 1]])
    np.testing.assert_array_equal(graph.factor_view(vector, -1), [[10, 11], [12, 13]])


@each_graph
def test_contract_is_the_transpose_of_expand(graph):
    expansion = np.array([graph.expand(unit) for unit in np.eye(graph.size)])
    contraction = np.array([graph.contract(unit) for unit in np.eye(graph.dense().size)])
    np.testing.assert_array_equal(expansion, contraction.T)
    assert np.linalg.norm(expansion, 2) <= contraction_norm(graph) + 1e-12


@each_graph
def test_the_dense_model_gives_each_assignment_the_same_score(graph):
    model = gm.random_model(graph)
    assert model.dense().graph.scopes == graph.scopes
    assert model.dense().graph.factors == gm.Dense()
    np.testing.assert_allclose(enumerated(model.dense())[1], enumerated(model)[1], atol=1e-12)


def test_a_dense_graph_is_its_own_dense_form():
    model = gm.random_grid(2)
    assert model.dense() is model
    assert model.graph.dense() is model.graph
    for carried in [model.graph.expand(model.theta), model.graph.contract(model.theta)]:
        np.testing.assert_array_equal(carried, model.theta)
        assert not np.shares_memory(carried, model.theta)


def test_the_views_of_a_grid():
    grid = gm.FactorGraph.grid(3, 4, 5, gm.Banded(2))
    vector = np.zeros(grid.size)
    assert grid.factors_view(vector).shape == (17, 2)
    grid.horizontal_view(vector)[2, 1] = [1, 2]
    grid.vertical_view(vector)[1, 3] = [3, 4]
    assert grid.factor_view(vector, grid.scopes.index((9, 10))).tolist() == [1, 2]
    assert grid.factor_view(vector, grid.scopes.index((7, 11))).tolist() == [3, 4]
    assert grid.dense().shape == grid.shape

    shared = gm.FactorGraph.grid(3, 4, 5, gm.Shared())
    assert shared.factors_view(np.zeros(shared.size)).shape == (1, 5, 5)
    with pytest.raises(ValueError, match="use factors_view"):
        shared.horizontal_view(np.zeros(shared.size))


@pytest.mark.parametrize(
    ("kind", "shape"), [(gm.Banded(2), (0, 2)), (gm.Shared(), (1, 3, 3))], ids=repr
)
def test_a_grid_of_one_pixel_has_views_too(kind, shape):
    grid = gm.FactorGraph.grid(1, 1, 3, kind)
    assert grid.factors_view(np.zeros(grid.size)).shape == shape


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: gm.Banded(0), ValueError, "radius"),
        (lambda: gm.Banded(1.5), ValueError, "radius"),
        (lambda: gm.Banded(257), ValueError, "at most 256"),
        (lambda: gm.Shared([0.5]), gm.InvalidModelError, "an integer for each edge"),
        (lambda: gm.Shared([[0]]), gm.InvalidModelError, "an integer for each edge"),
        (lambda: gm.Shared([-1]), gm.InvalidModelError, "counted from 0"),
        (lambda: gm.FactorGraph([2] * 3, CHAIN, gm.Potts), TypeError, "factors must be"),
        (lambda: gm.FactorGraph([2] * 3, CHAIN, gm.Shared([0])), gm.InvalidModelError, "2 edges"),
        (lambda: gm.FactorGraph([2, 2, 3], CHAIN, gm.Shared()), gm.InvalidModelError, "its own"),
        (lambda: gm.FactorGraph([2] * 3, [(0, 1, 2)], gm.Potts()), gm.InvalidModelError, "two"),
        (lambda: gm.FactorGraph([2], [(0, 0)], gm.Potts()), gm.InvalidModelError, "twice"),
        (lambda: GRAPHS["potts"].expand([1.0]), ValueError, "25 entries"),
        (lambda: GRAPHS["potts"].contract([1.0]), ValueError, "81 entries"),
    ],
)
def test_errors_name_their_cause(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(
    "make",
    [
        lambda: gm.FactorGraph.grid(10**5, 10**5, 2, gm.Potts()),
        lambda: gm.FactorGraph([2**62, 2**62], [(0, 1)], gm.Potts()),
        lambda: gm.FactorGraph([10**5, 10**5], [(0, 1)], gm.Shared()),
        lambda: gm.FactorGraph([2, 2], [(0, 1)], gm.Shared([10**15])),
        lambda: gm.FactorGraph([10**5, 10**5], [(0, 1)], gm.Potts()).dense(),
    ],
)
def test_a_model_over_the_limit_is_refused_at_once(make):
    gm.FactorGraph([2, 2], [(0, 1)])  # compiles the check of the scopes
    start = time.process_time()
    with pytest.raises(gm.InvalidModelError, match="over the limit"):
        make()
    assert time.process_time() - start < 1


def test_kinds_compare_by_value():
    kinds = [
        gm.Dense(),
        gm.Potts(),
        gm.Banded(2),
        gm.Shared(),
        gm.Shared([0, 1]),
        gm.Shared([1, 0]),
    ]
    for kind in kinds:
        assert kinds.count(copy.deepcopy(kind)) == 1
    assert len({*kinds, *copy.deepcopy(kinds)}) == len(kinds)
    assert gm.Shared(np.array([0, 1], np.int8)) == gm.Shared([0, 1])


def test_shared_keeps_its_own_copy_of_the_groups():
    groups = np.array([0, 1])
    kind = gm.Shared(groups)
    groups[0] = 1
    assert kind == gm.Shared([0, 1])


def test_same_structure_compares_the_statistics():
    def chain(kind):
        return gm.FactorGraph([2] * 3, CHAIN, kind)

    kinds = [
        gm.Dense(),
        gm.Potts(),
        gm.Banded(4),
        gm.Shared(),
        gm.Shared([0, 1]),
        gm.Shared([1, 0]),
    ]
    same = [[chain(first).same_structure(chain(second)) for first in kinds] for second in kinds]
    np.testing.assert_array_equal(same, np.eye(len(kinds)))
    assert chain(gm.Potts()).same_structure(chain(gm.Banded(1)))
    assert chain(gm.Shared()).same_structure(chain(gm.Shared([0, 0])))


@each_graph
def test_a_pickled_model_is_the_same_and_read_only(graph):
    model = gm.random_model(graph)
    loaded = pickle.loads(pickle.dumps(model))
    assert loaded.graph.factors == graph.factors
    assert loaded.graph.same_structure(graph)
    assert not loaded.graph.block_start.flags.writeable
    np.testing.assert_array_equal(loaded.dense().theta, model.dense().theta)


@pytest.mark.parametrize("name", [name for name in GRAPHS if name != "banded"])
def test_levelling_and_hard_masks_keep_the_distribution(name):
    graph = GRAPHS[name]
    theta = gm.random_model(graph).theta.copy()
    theta[: graph.node_size] += 2000
    theta[0] = -1e9
    theta[graph.node_size :] += 700
    theta[graph.node_size : graph.node_size + 1] = -1e9
    model = gm.Model(graph, theta)
    level, offset = levelled(model)
    masked = with_hard_masks(level)
    assert masked.theta[0] == -np.inf
    marginals, _, log_partition = true_moments(model, np.zeros(graph.size))
    of_masked, _, rest = true_moments(masked, np.zeros(graph.size))
    np.testing.assert_allclose(of_masked, marginals, atol=1e-10)
    assert offset + rest == pytest.approx(log_partition, rel=1e-13)


def test_a_penalty_that_a_band_can_outweigh_is_no_mask():
    graph = gm.FactorGraph([2, 2], [(0, 1)], gm.Potts())
    model = gm.Model(graph, [0, -5000, -np.inf, 0, 6000])
    assert with_hard_masks(levelled(model)[0]).theta[1] == -5000


def test_a_penalty_that_the_edges_of_a_shared_table_outweigh_together_is_no_mask():
    graph = gm.FactorGraph([2] * 9, [(0, leaf) for leaf in range(1, 9)], gm.Shared())
    theta = np.zeros(graph.size)
    theta[1] = -5000
    graph.factor_view(theta, 0)[0] = -900
    assert with_hard_masks(levelled(gm.Model(graph, theta))[0]).theta[1] == -5000


@pytest.mark.parametrize("couplings", ["attractive", "frustrated"])
@pytest.mark.parametrize("kind", [gm.Potts(), gm.Banded(3), gm.Shared(range(7))], ids=repr)
def test_random_couplings_are_those_of_a_dense_graph(kind, couplings):
    graph = gm.FactorGraph.grid(2, 3, 3, kind)
    dense = gm.random_model(graph, 0.5, couplings=couplings).dense()
    tables = dense.graph.factors_view(dense.theta)
    rewards = (tables[:, 0, 0] - tables[:, 0, 1]) / 2
    np.testing.assert_allclose(tables - tables[:, :1, 1:2], 2 * rewards[:, None, None] * np.eye(3))
    if couplings == "attractive":
        assert 0 < rewards.min() <= rewards.max() < 0.5
    else:
        np.testing.assert_allclose(np.abs(rewards), 0.5)


@each_graph
def test_a_file_holds_the_dense_form(graph, tmp_path):
    model = gm.random_model(graph).with_evidence({0: 1})
    gm.write_model(model, tmp_path / "model.uai")
    read = gm.read_model(tmp_path / "model.uai")
    assert read.graph.same_structure(graph.dense())
    np.testing.assert_allclose(read.theta, model.dense().theta, atol=1e-14)
