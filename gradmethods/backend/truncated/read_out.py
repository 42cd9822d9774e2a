"""From the state that the sweeps leave to the marginals, their logs and log Z, and back.

The reverse starts from a *bar*: the derivative of a loss by the log-marginals. It is finite, and 0
where they are −inf. It may stop after the variables, and the factors' part is then skipped. The
reverse ends with the state's bars, and with the part of dL/dθ that does not pass through the state.
"""

import abc
import functools
import math

import numpy as np

from gradmethods.arrays import Booleans, Floats, frozen
from gradmethods.backend.batches.protocol import Weights
from gradmethods.backend.layout import FlatGraph
from gradmethods.backend.moments import spread_onto_slots
from gradmethods.backend.softmax import exponentials
from gradmethods.backend.statistics import expected_statistics
from gradmethods.backend.sweeps.log_edges import evaluate_edges, prepare_edges
from gradmethods.backend.truncated.beliefs import (
    normalise_beliefs,
    pull_back_beliefs,
    pull_back_normalisation,
    sum_beliefs,
)
from gradmethods.backend.truncated.edges import NO_MESSAGES, Problem, Work
from gradmethods.backend.truncated.log_messages import SAFE_SUM
from gradmethods.backend.truncated.statistics import pull_back_statistics, sum_statistics

_NO_BARS = frozen(np.empty(0))


class ReadOut(abc.ABC):
    """The marginals that follow from the variables' normalised log-beliefs and the messages."""

    log_partition: float

    def __init__(self, problem: Problem, logs: Floats, messages: Floats) -> None:
        self._problem = problem
        self._logs = logs
        self._messages = messages
        sums, self._of_factors = self._factor_marginals()
        sums[: len(logs)] = exponentials(logs)
        self.marginals = frozen(sums)

    def _factor_marginals(self) -> tuple[Floats, float]:
        """A flat vector with the statistics' expectations, and Σ c_α log Z_α."""
        sums, _, of_factors = self._unshifted_sums
        return sums, of_factors

    @functools.cached_property
    def _unshifted_sums(self) -> tuple[Floats, Floats, float]:
        return self._sum(np.zeros(len(self._problem.theta)))

    @functools.cached_property
    def log_marginals(self) -> Floats:
        """A statistic whose terms are all near underflow is summed again, from the largest."""
        sums, peaks, _ = self._unshifted_sums
        is_rare = (peaks < math.log(SAFE_SUM)) & (peaks > -math.inf)
        shifts = np.where(is_rare, peaks, 0.0)
        if is_rare.any():
            sums, _, _ = self._sum(shifts)
        with np.errstate(divide="ignore"):
            logs = shifts + np.log(sums)
        logs[: len(self._logs)] = self._logs
        return frozen(logs)

    def is_possible(self, count: int) -> Booleans:
        """Whether each of the first `count` log-marginals is finite."""
        logs = self._logs if count == len(self._logs) else self.log_marginals
        return logs > -math.inf

    @abc.abstractmethod
    def pull_back_logs(self, bars: Floats) -> tuple[Floats, Floats]:
        """The direct part of dL/dθ, and the state's bars."""

    @abc.abstractmethod
    def pull_back_log_partition(self) -> tuple[Floats, Floats]:
        """The same for L = log Z."""

    def _sum(self, shifts: Floats) -> tuple[Floats, Floats, float]:
        sums = np.zeros(len(shifts))
        peaks = np.full(len(shifts), -math.inf)
        work = Work.of(self._problem)
        of_factors = sum_statistics(
            self._problem, self._logs, self._messages, shifts, sums, peaks, work
        )
        return sums, peaks, of_factors

    def _pull_back_factors(
        self, bars: Floats, partition_bar: float
    ) -> tuple[Floats, Floats, Floats]:
        """The direct part of dL/dθ, the bars of the variables' logs, and those of the messages."""
        gradient = np.zeros(len(self.marginals))
        log_bars = bars[: len(self._logs)].copy()
        message_bars = np.zeros(len(self._messages))
        has_tables = len(bars) > len(log_bars)
        if has_tables or partition_bar:
            pull_back_statistics(
                self._problem,
                self._logs,
                self._messages,
                self.log_marginals if has_tables else _NO_BARS,
                frozen(bars) if has_tables else _NO_BARS,
                partition_bar,
                log_bars,
                message_bars,
                gradient,
                Work.of(self._problem),
            )
        return gradient, log_bars, message_bars


class MessageReadOut(ReadOut):
    """The state is a message vector of finite logs, each up to a constant.

    log Z is the Lagrangian Σ ĉ_i log Z_i + Σ c_α log Z_α. Near a fixed point its error is of second
    order, where that of θ·μ + H(μ) is of first order, because the marginals are not consistent.
    """

    def __init__(self, graph: FlatGraph, problem: Problem, messages: Floats) -> None:
        self._graph = graph
        logs = sum_beliefs(problem, messages)
        shifts = normalise_beliefs(problem.layout.variable_start, logs)
        super().__init__(problem, logs, messages)
        self.log_partition = float(np.sum(problem.totals * shifts)) + self._of_factors

    def _factor_marginals(self) -> tuple[Floats, float]:
        """Edges without tables take the batched way, which is quicker but gives no logs."""
        graph = self._graph
        if not graph.structure:
            return super()._factor_marginals()
        rho = self._problem.factors
        common = float(rho[0]) if len(rho) and (rho == rho[0]).all() else 0.0
        factors = prepare_edges(graph, self._problem.theta, Weights(rho, common))
        cavities = spread_onto_slots(graph, self._logs, self._messages, -1.0)
        edges, of_factors = evaluate_edges(graph, factors, cavities)
        marginals = np.empty(graph.size)
        marginals[graph.node_size :] = expected_statistics(graph, edges)
        return marginals, of_factors

    def pull_back_logs(self, bars: Floats) -> tuple[Floats, Floats]:
        return self._pull_back(bars, partition_bar=0.0)

    def pull_back_log_partition(self) -> tuple[Floats, Floats]:
        return self._pull_back(np.zeros(len(self._logs)), partition_bar=1.0)

    def _pull_back(self, bars: Floats, partition_bar: float) -> tuple[Floats, Floats]:
        layout = self._problem.layout
        gradient, log_bars, message_bars = self._pull_back_factors(bars, partition_bar)
        pull_back_normalisation(layout.variable_start, self._logs, log_bars)
        if partition_bar:
            totals = np.repeat(self._problem.totals, layout.states)
            log_bars += partition_bar * totals * self.marginals[: len(log_bars)]
        pull_back_beliefs(self._problem, log_bars, message_bars, gradient)
        return gradient, message_bars


class ProductReadOut(ReadOut):
    """The state is mean field's log-beliefs, and log Z is its bound θ·μ + H(μ)."""

    def __init__(self, problem: Problem, logs: Floats) -> None:
        # A product of beliefs is the belief of a factor that has no log-potentials.
        without_tables = problem._replace(theta=frozen(np.zeros(len(problem.theta))))
        super().__init__(without_tables, logs, NO_MESSAGES)
        weights = problem.theta.copy()
        np.subtract(problem.unaries, logs, out=weights[: len(logs)], where=logs > -math.inf)
        self._terms = weights * self.marginals
        self.log_partition = float(self._terms.sum())

    def pull_back_logs(self, bars: Floats) -> tuple[Floats, Floats]:
        _, log_bars, _ = self._pull_back_factors(bars, partition_bar=0.0)
        return np.zeros(len(self.marginals)), log_bars

    def pull_back_log_partition(self) -> tuple[Floats, Floats]:
        # The entropy's derivative has a term −1 too, which the normalisation takes out.
        _, log_bars = self.pull_back_logs(self._terms)
        return self.marginals.copy(), log_bars
