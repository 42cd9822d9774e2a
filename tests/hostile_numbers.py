"""Seeded counting numbers that are far from those of Bethe and TRW."""

from dataclasses import dataclass

import numpy as np

import gradmethods as gm

STYLES = ("even", "even", "convex", "uneven", "tiny totals", "heavy variables")
GRAIN = 2.0**-20  # on multiples of this, sums are exact, so the oracle gets the very same numbers
EASY_TOTAL = 2.0  # with c_α = 1, sweeps converge fast on a weak grid


@dataclass
class Numbers:
    style: str
    factors: np.ndarray
    totals: np.ndarray
    """c_i + Σ c_α for each variable."""

    def inference(self, graph, scale, algorithm):
        variables = self.totals - factor_sums(graph, self.factors)
        return gm.Counting(scale * self.factors, scale * variables, algorithm=algorithm)


def factor_sums(graph, factors):
    sums = np.zeros(graph.n_variables)
    for weight, scope in zip(factors, graph.scopes, strict=True):
        sums[list(scope)] += weight
    return sums


def random_numbers(rng, part, whole, rho):
    """Numbers around c_α = ρ and ĉ = 1 on `part`, and easy ones on the rest of `whole`."""
    style = rng.choice(STYLES)
    factors = np.full(part.n_factors, float(rho))
    totals = np.ones(part.n_variables)
    is_chosen = rng.random(part.n_variables) < 0.3
    if style == "convex":
        totals = np.maximum(factor_sums(part, factors), rho) + rng.choice([0, 0.1, 1])
    elif style == "uneven":
        factors *= 2 ** rng.uniform(-1, 1, part.n_factors)
        totals *= 3 ** rng.uniform(-1, 1, part.n_variables)
    elif style == "tiny totals":
        totals[is_chosen] = rng.choice([1e-1, 1e-2, 1e-4])
    elif style == "heavy variables":
        totals[is_chosen] = rng.choice([5, 20])
    factors = np.append(factors, np.ones(whole.n_factors - part.n_factors))
    totals = np.append(totals, np.full(whole.n_variables - part.n_variables, EASY_TOTAL))
    return Numbers(str(style), GRAIN * np.round(factors / GRAIN), GRAIN * np.round(totals / GRAIN))
