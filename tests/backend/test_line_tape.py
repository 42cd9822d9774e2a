"""Line sweeps from the flat layout, against the sweeps in logs that suit any graph."""

import numpy as np
import pytest

import gradmethods as gm
from gradmethods.backend.layout import node_entries
from gradmethods.backend.truncated.lines.flat import line_tape
from gradmethods.backend.truncated.tape import Tape
from gradmethods.inference import truncated
from gradmethods.inference.truncated import recurrence

HEIGHT, WIDTH, STATES = 8, 9, 4
BY_DIRECTION = np.repeat([2, 0], [HEIGHT * (WIDTH - 1), (HEIGHT - 1) * WIDTH])
HALF = gm.TreeReweighted(0.5)


def random_model(kind):
    graph = gm.FactorGraph.grid(HEIGHT, WIDTH, STATES, kind)
    theta = np.random.default_rng(0).normal(size=graph.size)
    theta[: graph.node_size : 7] = -np.inf
    return gm.Model(graph, theta)


def centred(vector, model):
    """Each message less its mean, and 0 at the impossible states, where it means nothing."""
    is_possible = (model.theta[node_entries(model.graph)] > -np.inf).reshape(-1, STATES)
    messages = vector.reshape(-1, STATES)
    means = messages.mean(axis=1, keepdims=True, where=is_possible)
    return np.where(is_possible, messages - means, 0).ravel()


@pytest.mark.parametrize(
    ("kind", "inference"),
    [
        (gm.Banded(3), HALF),
        (gm.Banded(3), gm.Bethe()),
        (gm.Banded(3), gm.TreeReweighted(0.7)),
        (gm.Shared(), HALF),
        (gm.Shared(BY_DIRECTION), HALF),
        (gm.Dense(), HALF),
    ],
)
def test_messages_and_their_reverse_agree_with_sweeps_in_logs(kind, inference):
    model = random_model(kind)
    updates = recurrence(inference, model)
    general = Tape(updates, 3)
    lines = line_tape(model.graph, updates.problem, 3)
    np.testing.assert_allclose(
        centred(lines.state, model), centred(general.state, model), atol=1e-12
    )

    bars = centred(np.random.default_rng(1).normal(size=len(lines.state)), model)
    general_bars = bars.copy()
    np.testing.assert_allclose(lines.pull_back(bars), general.pull_back(general_bars), atol=1e-11)
    np.testing.assert_allclose(bars, general_bars, atol=1e-11)


@pytest.mark.parametrize(
    ("kind", "inference"),
    [
        (gm.Shared(np.arange(len(BY_DIRECTION)) % 2), HALF),
        (gm.Banded(3), gm.TreeReweighted(0.5 + 0.05 * BY_DIRECTION)),
        (gm.Banded(3), gm.Counting(factors=1.0, variables=0.5)),
    ],
)
def test_it_declines_tables_and_counting_numbers_that_vary(kind, inference):
    model = random_model(kind)
    assert line_tape(model.graph, recurrence(inference, model).problem, 3) is None


def test_truncated_sweeps_a_grid_by_lines_to_the_same_result(monkeypatch):
    model = random_model(gm.Banded(3))
    g = np.random.default_rng(1).normal(size=model.graph.size)
    with monkeypatch.context() as patch:
        patch.delattr(truncated, "Tape")
        by_lines = gm.infer(model, gm.Truncated(HALF, 3))
    monkeypatch.setattr(truncated, "line_tape", lambda *_: None)
    in_logs = gm.infer(model, gm.Truncated(HALF, 3))
    np.testing.assert_allclose(by_lines.marginals, in_logs.marginals, atol=1e-13)
    np.testing.assert_allclose(by_lines.pull_back(g), in_logs.pull_back(g), atol=1e-12)
