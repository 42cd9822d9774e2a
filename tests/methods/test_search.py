"""A short run of the search for wrong numbers. `make search` is the long one."""

import pytest
import search
from hostile_models import FIRST_COUNTING_SEED, FIRST_KIND_SEED, make_case

import gradmethods as gm


def assert_answered(findings):
    """A single method may raise on a hostile model, but inference and `Auto` must not."""
    assert "infer" not in findings.refusals
    assert "Auto" not in findings.refusals


SEEDS = [
    *range(160),
    *range(FIRST_COUNTING_SEED, FIRST_COUNTING_SEED + 13),
    *range(FIRST_KIND_SEED, FIRST_KIND_SEED + 24),
]


@pytest.mark.parametrize("seed", SEEDS)
def test_no_wrong_number(seed):
    findings = search.examine(seed)
    assert findings.faults == []
    assert_answered(findings)


HARD_CASES = {
    "one step bends after a symmetry breaks": (738, "log"),
    "a long step saturates a soft mode": (1971, "one entry"),
    "a soft mode magnifies the solution's error": (2771, "everywhere"),
    "so does a critical one that cannot be tightened": (450698, "nodes"),
    "a random field all but misses the soft mode": (100128, "one entry"),
    "rounding in states of 1e-16 that respond 1e12 times over": (101729, "everywhere"),
    "rare states that are tied to each other": (705, "log"),
    "lifting such states changes their regime": (101041, "log"),
    "cooling overshoots the polarisation of a ring": (168, "one entry"),
    "and leaves it below what counts": (3649, "everywhere"),
    "the rare entries of locked tables settle unseen": (650643, "log of tables"),
    "an entry without mass does not raise the floor": (850936, "everywhere"),
    "weak fields cancel by chance on a critical block": (1002107, "log"),
    "Newton's method leaves the logs of rare entries loose": (1003337, "log of tables"),
    "the loss is on a state that a loop of zeros rules out": (1006094, "one entry"),
    "at a critical point of three states, the error grows with χ": (1006851, "one entry"),
    "a lift tips tied states into another phase": (2000600, "log"),
    "an oscillating mode barely moves as it turns round": (2001537, "nodes"),
    "one nudge all but misses the unstable mode": (6051187, "log"),
    "a symmetric block hides a mode that is slow but not soft": (6051210, "everywhere"),
    "the logs of unlikely states move further than the step": (7000890, "log"),
    "mean field's seeds cancel at even odds": (200000150, "log of tables"),
    "sweeps in logs run away, and overflow unseen": (200000229, "log of tables"),
}


# These two are near the limit of float64 at their own tolerances, where rounding decides between a
# right answer and an error. At a hundredth of those tolerances every method must raise.
AT_THE_LIMIT = {
    "rounding in states of 1e-16 that respond 1e12 times over": 1e-8,
    "at a critical point of three states, the error grows with χ": 1e-10,
}


def examine_hard_case(name, **changes):
    seed, loss = HARD_CASES[name]
    return search.examine(seed, loss=loss, algorithm="auto", start_scale=None, **changes)


@pytest.mark.parametrize("name", HARD_CASES)
def test_a_hard_case(name):
    findings = examine_hard_case(name)
    assert "infer" in findings.checked
    assert findings.faults == []
    if name not in AT_THE_LIMIT:
        assert_answered(findings)


@pytest.mark.parametrize("name", AT_THE_LIMIT)
def test_a_hard_case_beyond_the_limit_is_refused_by_every_method(name):
    findings = examine_hard_case(name, method_tol=AT_THE_LIMIT[name])
    assert findings.refusals == [method.__name__ for method in search.METHODS]


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(601712, id="a check does not carry over"),
        pytest.param(750954, id="nor under mean field"),
    ],
)
def test_a_hard_warm_start(seed):
    findings = search.examine(seed)
    assert "infer" in findings.checked
    assert findings.faults == []
    assert_answered(findings)


def test_states_that_fall_slowly_are_followed_until_they_vanish():
    marginals = make_case(600470).solve().marginals[:15]
    assert (marginals[marginals < 1e-9] < 1e-40).all()


def test_the_search_sees_a_wrong_gradient(monkeypatch):
    compute = gm.Cholesky.compute
    monkeypatch.setattr(gm.Cholesky, "compute", lambda *given: compute(*given).scaled(1.2))
    assert any("Cholesky" in fault for fault in search.examine(4).faults)
