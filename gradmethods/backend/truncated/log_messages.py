"""One log-message and its reverse: m(column) = log Σ_row exp(θ / c_α + cavities(row)).

The sum is a matrix product of probabilities, each measured from its peak. Only a column whose sum
comes near underflow is summed again in logs. θ is measured from the peak of the factor's block.
"""

import math

from gradmethods.arrays import Floats
from gradmethods.backend.log_sums import peak_of
from gradmethods.backend.runtime import simd
from gradmethods.backend.runtime.jit import inline
from gradmethods.backend.runtime.simd import load, store
from gradmethods.backend.runtime.vector_math import log
from gradmethods.backend.structure import OUTSIDE
from gradmethods.backend.truncated.edges import LANES, Edge, Problem, Work, statistic_at
from gradmethods.backend.truncated.matrices import (
    exponentiate,
    load_weights,
    multiply,
    pull_back_source,
    pull_back_weights,
    theta_peak,
)

SAFE_SUM = 1e-150
"""A larger sum has lost nothing to underflow, and a bar can be divided by it without overflow."""


@inline
def multiply_cavities(problem: Problem, edge: Edge, work: Work) -> float:
    """Set `work.product` from `work.cavities`. Returns the peak that they were measured from."""
    loaded = load_weights(problem, edge, work)
    exponentiate(work.weights, 0.0, work.weights, loaded)
    peak = peak_of(work.cavities, 0, edge.rows)
    exponentiate(work.cavities, peak, work.source, edge.rows)
    multiply(edge, work)
    return peak


@inline
def compute_message(problem: Problem, edge: Edge, work: Work) -> None:
    """Set `work.message` from `work.cavities`. It is −inf at a column that has no support."""
    peak = multiply_cavities(problem, edge, work)
    for at in range(0, edge.columns, len(LANES)):
        store(work.message, at, log(simd.maximum(load(work.product, at, LANES), SAFE_SUM)) + peak)
    for column in range(edge.columns):
        if work.product[column] < SAFE_SUM:
            column_peak, total = _sum_in_logs(problem, edge, column, work)
            work.message[column] = column_peak + math.log(total)


@inline
def pull_back_message(problem: Problem, edge: Edge, work: Work, gradient: Floats) -> None:
    """Add what `work.message_bars` gives to `work.cavity_bars` and to the gradient.

    It needs the product of `multiply_cavities`.
    """
    scale = 1 / problem.factors[edge.factor]
    for column in range(edge.columns):
        is_safe = work.product[column] >= SAFE_SUM
        quotient = work.message_bars[column] / work.product[column]
        work.product_bars[column] = quotient if is_safe else 0.0
    pull_back_source(edge, work)
    pull_back_weights(edge, work, work.weights, scale, gradient)

    for column in range(edge.columns):
        if work.product[column] >= SAFE_SUM or work.message_bars[column] == 0:
            continue
        _, total = _sum_in_logs(problem, edge, column, work)
        for row in range(edge.rows):
            if work.terms[row] > 0:
                bar = work.message_bars[column] * work.terms[row] / total
                work.cavity_bars[row] += bar
                statistic = statistic_at(edge, row, column)
                if statistic != OUTSIDE:
                    gradient[statistic] += scale * bar


@inline
def _sum_in_logs(problem: Problem, edge: Edge, column: int, work: Work) -> tuple[float, float]:
    """Set `work.terms` to a column's terms over the largest. Returns its log, and their sum."""
    scale = 1 / problem.factors[edge.factor]
    for row in range(edge.rows):
        statistic = statistic_at(edge, row, column)
        potential = 0.0 if statistic == OUTSIDE else problem.theta[statistic]
        work.terms[row] = (potential - theta_peak(work)) * scale + work.cavities[row]
    return sum_exponentials(work.terms, work.terms, edge.rows)


@inline
def sum_exponentials(logs: Floats, terms: Floats, count: int) -> tuple[float, float]:
    """Set terms = exp(logs − peak), for arrays of `Work`. Returns the peak, and their sum."""
    peak = peak_of(logs, 0, count)
    exponentiate(logs, peak, terms, count)
    total = 0.0
    for at in range(count):
        total += terms[at]
    return peak, total
