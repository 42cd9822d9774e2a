"""The reduced system of a model whose loops are all but tied.

Where correlations are 1 − ε, M has entries of size 1/ε and an eigenvalue of size ε, which rounding
hides once ε is below 1e-8. The equations that M came from have no large entries. So M, with its
ties loosened, serves only as the preconditioner of GMRES on those equations (Carson and Higham,
2017).
"""

import math

import numpy as np

from gradmethods.arrays import EPSILON, TINY, Floats, frozen
from gradmethods.backend.layout import node_entries
from gradmethods.backend.vectors import norm
from gradmethods.lagrangian.reduced import ReducedSystem
from gradmethods.linalg.blocks import BlockMatrix
from gradmethods.linalg.factorisers import Solve
from gradmethods.linalg.gmres import flexible_gmres
from gradmethods.model.counting import CountingNumbers
from gradmethods.model.graph import FactorGraph

SOFT = 1e4
"""A log-belief that responds this strongly to a field is on a mode that M may not resolve."""

STIFFENING = 1e-6
"""Added to M's diagonal, to outweigh its rounding and the loosening of its ties."""

_LOOSENED_TIE = 1e-7  # the smallest pivot: M's rounding is then 1e-9
_ROUNDING = 8 * EPSILON  # of the marginals, from which the equations are made


class TiedSystem(ReducedSystem):
    """`sigma` times ĉ is added to the diagonal of the Hessian.

    `log_response` says how much each state magnifies its residual, which is then counted that way.
    """

    def __init__(
        self,
        graph: FactorGraph,
        marginals: Floats,
        counting: CountingNumbers,
        floor: float,
        sigma: float = 0.0,
        log_response: Floats | None = None,
    ) -> None:
        super().__init__(graph, marginals, counting, _LOOSENED_TIE, floor)
        self._sigma = max(sigma, STIFFENING) if self.is_shifted else sigma
        self._log_response = log_response

    def hessian(self) -> BlockMatrix:
        return self.matrix(self._counting.variables + self._sigma * self._counting.totals)

    def _soft_residual(
        self, node_values: Floats, stationarity: Floats, consistency: Floats
    ) -> float | None:
        if self._log_response is None:
            return None
        at_slots = self._log_response.take(node_entries(self._graph))
        at_nodes = np.abs(stationarity) / self._counting.state_totals + _ROUNDING * np.abs(
            node_values
        )
        in_slots = self._counting.gain * norm(at_slots * consistency)
        return math.hypot(norm(self._log_response * at_nodes), in_slots)

    def _step(
        self, solve: Solve, stationarity: Floats, consistency: Floats | None
    ) -> tuple[Floats, Floats]:
        split = self._graph.node_size
        nodes = self._marginals[:split]
        # Residuals count against √μ, as in M, so that a rare state's are not lost.
        masses = np.append(nodes, nodes.take(node_entries(self._graph)))
        roots = np.sqrt(np.maximum(masses, TINY))
        roots[:split] *= self._counting.state_totals  # stationarity is ĉ times a change in μ
        no_seeds = frozen(np.zeros(split))

        def multiply(step: Floats) -> Floats:
            _, *residuals = self._apply(no_seeds, step[:split], step[split:])
            return -np.concatenate(residuals) / roots

        def precondition(scaled: Floats) -> Floats:
            residuals = scaled * roots
            return np.concatenate(self.correct(solve, residuals[:split], residuals[split:]))

        if consistency is None:
            consistency = np.zeros(self._graph.message_size)
        right_side = np.append(stationarity, consistency) / roots
        if not 0 < norm(right_side) < math.inf:  # GMRES has nothing to work on
            return self.correct(solve, stationarity, consistency)
        step = flexible_gmres(multiply, precondition, right_side)
        return step[:split], step[split:]
