"""Predicts each method's time from the graph's size and from how inference converged.

The coefficients are nanoseconds, fitted by least squares on 172 runs over grids, random graphs and model files on two
cores. Only their ratios matter.
"""

import math
from typing import NamedTuple

from gradmethods.errors import NotApplicableError
from gradmethods.inference.mean_field import MeanFieldSolution
from gradmethods.inference.reweighted import ReweightedSolution
from gradmethods.model.graph import FactorGraph

_SLOWEST_RATE = 0.999
_HARD_ZERO_STIFFNESS = 12.0


class Costs(NamedTuple):
    back_bp: float
    cholesky: float
    symmlq: float


def predicted_costs(solution: ReweightedSolution | MeanFieldSolution, tol: float) -> Costs:
    graph, rate = solution.model.graph, min(max(solution.rate, 0.1), _SLOWEST_RATE)
    back_bp, stiffness = math.inf, 1.0
    if isinstance(solution, ReweightedSolution):
        back_bp = _back_bp(graph, sweeps=0.85 * math.log(tol) / math.log(rate))
        stiffness = min(solution.model.coupling / solution.counting.smallest, _HARD_ZERO_STIFFNESS)
    # A Krylov method needs the square root of the sweeps, but block Jacobi is a poor match for stiff tables.
    symmlq = _symmlq(graph, iterations=-1.6 * math.log(tol) * max(1.0, stiffness / 4) ** 2 / math.sqrt(1 - rate))

    # A planar graph's fill is about the least that a loopy one has. Only if that would win is the truth worth finding.
    unknowns, blocks = max(1, graph.node_size - graph.n_variables), max(2, graph.n_variables)
    cholesky = _cholesky(graph, entries=1.2 * unknowns**2 / blocks * math.log2(blocks))
    if cholesky < min(back_bp, symmlq):
        cholesky = _cholesky(graph, _factor_entries(graph))
    return Costs(back_bp, cholesky, symmlq)


def _back_bp(graph: FactorGraph, sweeps: float) -> float:
    per_call, per_factor, per_entry = (3600, 3.0, 0.62) if graph.lanes else (8600, 12.0, 3.0)
    return 3e4 + (sweeps + 2) * (per_call + per_factor * graph.n_factors + per_entry * (graph.size - graph.node_size))


def _symmlq(graph: FactorGraph, iterations: float) -> float:
    factors = graph.n_factors
    width = graph.message_size / max(1, factors)
    if graph.lanes:
        setup, per_factor = 115 + 0.33 * width**3, 1.1 + 0.092 * width**2
    else:
        setup, per_factor = 250 + 18 * width**2 + 0.5 * width**3, 0.85 * width**2
    return 4.2e5 + factors * setup + iterations * (1.6e4 + factors * per_factor)


def _cholesky(graph: FactorGraph, entries: float) -> float:
    unknowns = max(1, graph.node_size - graph.n_variables)
    return 7.5e5 + _symmlq(graph, 0) + 850 * graph.n_factors + 20 * entries + 0.038 * entries**2 / unknowns


def _factor_entries(graph: FactorGraph) -> float:
    from gradmethods.lagrangian.structure import analysis  # SciPy's sparse package is slow to import
    from gradmethods.linalg.factorisers import choose_factoriser

    try:
        return analysis(graph, choose_factoriser("auto")).factor_entries
    except NotApplicableError:
        return math.inf
