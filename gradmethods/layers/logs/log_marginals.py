"""Chooses the way to the log-marginals of one model.

Truncated sweeps give them directly. Converged inference gives marginals, so states that their own
log-potentials make too rare are lifted first. What couplings make too rare takes a slower way.
"""

import math
from dataclasses import dataclass

import numpy as np

from gradmethods.arrays import EPSILON, Booleans, Floats, frozen
from gradmethods.backend.layout import node_entries
from gradmethods.errors import ConvergenceError, NotApplicableError
from gradmethods.inference.base import Inference, Solution
from gradmethods.inference.exact import Exact
from gradmethods.inference.expansion import dense_model
from gradmethods.inference.gibbs import Gibbs
from gradmethods.inference.infer import infer
from gradmethods.inference.truncated import Truncated
from gradmethods.layers.evaluation import Array, Evaluation, padded, unrolls
from gradmethods.layers.logs import lifting
from gradmethods.layers.logs.clamping import by_clamping
from gradmethods.layers.logs.settling import SMALLEST, logs_agree, logs_of, settled
from gradmethods.layers.logs.unrolling import by_sweeps, of_tape
from gradmethods.methods.base import GradientMethod
from gradmethods.model.graph import FactorGraph
from gradmethods.model.model import Model
from gradmethods.model.support import pruned_unaries

_DEEP_MARGIN = 200.0  # lifted states then vanish from most sums, and a pair is still above SMALLEST
_SECOND_MARGIN = lifting.MARGIN + 10  # far enough from the first to show another slope


@dataclass(frozen=True)
class LogMarginals:
    """The logs of the variables' marginals, and of the factors' too if `with_factors`."""

    inference: Inference
    method: GradientMethod
    tol: float
    with_factors: bool

    def evaluate(self, model: Model) -> Evaluation:
        if isinstance(self.inference, Truncated):
            return self._truncated(model)
        if model.graph.structure and self.with_factors:
            if type(self.inference) is Exact:  # only an entry of a dense table can be clamped
                return self._through_tables(model)
            return self._without_tables(model) or self._through_tables(model)
        evaluation = self._lifted(model, lifting.MARGIN)
        if not lifting.is_built_in(self.inference):
            self._require_unit_slope(model, evaluation)
        return evaluation

    def _count(self, graph: FactorGraph) -> int:
        return graph.size if self.with_factors else graph.node_size

    def _truncated(self, model: Model) -> Evaluation:
        solution = infer(model, self.inference, self.tol)
        taped = of_tape(solution, self._count(model.graph))
        if unrolls(self.method):
            return taped
        is_possible = taped.output > -math.inf
        return Evaluation(taped.output, self._of_solution(solution, is_possible).pull_back)

    def _lifted(self, model: Model, margin: float) -> Evaluation:
        """For the variables' states, and the entries of dense tables."""
        lifted, rises = lifting.lift(model, self.inference, margin)
        evaluation = self._at_any_depth(infer(lifted, self.inference, self.tol))
        if rises is None:
            return evaluation
        return Evaluation(
            evaluation.output - self._by_entry(model.graph, rises), evaluation.pull_back
        )

    def _by_entry(self, graph: FactorGraph, values: Floats) -> Floats:
        """For each output, the sum of the values of its states."""
        if not self.with_factors:
            return values
        return np.append(values, lifting.table_sums(graph, values.take(node_entries(graph))))

    def _at_any_depth(self, solution: Solution) -> Evaluation:
        graph = solution.model.graph
        count = self._count(graph)
        is_possible = self._possible_entries(solution)
        lost = np.flatnonzero(is_possible & (solution.marginals[:count] < SMALLEST))
        if type(self.inference) is Exact:
            return by_clamping(solution, self._of_solution(solution, is_possible), lost, self.tol)
        if not len(lost) and (checked := settled(solution, count, self.tol)):
            return self._of_solution(checked, is_possible)
        if self._is_bounded and (swept := by_sweeps(solution, count, self.tol, self.method.tol)):
            return swept

        if len(lost):
            cause = f"gives {graph.describe_entry(int(lost[0]))} a probability below {SMALLEST:g}"
        else:
            cause = "leaves the logs of some rare entries unsettled, as on a loop of tied variables"
        if not self._is_bounded:
            raise NotApplicableError(
                f"log=True cannot be met, because {self.inference!r} {cause}: use Bethe, "
                "TreeReweighted, MeanField, Exact or Truncated"
            )
        raise ConvergenceError(
            f"log=True cannot be met, because {self.inference!r} {cause}, and sweeps in logs do "
            "not settle on its solution: weaken the couplings, or use Truncated"
        )

    @property
    def _is_bounded(self) -> bool:
        """Whether the marginals are known to obey the bounds of `lifting`."""
        return lifting.is_built_in(self.inference) and not isinstance(self.inference, Gibbs)

    def _possible_entries(self, solution: Solution) -> Booleans:
        """False at each output that the hard zeros are seen to rule out."""
        model = solution.model
        count = self._count(model.graph)
        is_positive = solution.marginals[:count] > 0
        if is_positive.all():
            return is_positive
        is_ruled_out = pruned_unaries(model) == -math.inf
        has_possible_states = self._by_entry(model.graph, is_ruled_out.astype(float)) == 0
        return np.asarray(has_possible_states & (model.theta[:count] > -math.inf))

    def _of_solution(self, solution: Solution, is_possible: Booleans) -> Evaluation:
        """The logs of the marginals as they are, with the method as the backward pass."""
        graph = solution.model.graph
        marginals = solution.marginals[: len(is_possible)]

        def pull_back(g: Array) -> Floats:
            is_needed = is_possible & (g != 0)
            is_lost = is_needed & (marginals < SMALLEST)
            if is_lost.any():
                raise NotApplicableError(
                    f"the loss depends on {graph.describe_entry(int(is_lost.argmax()))}, whose "
                    f"probability is too small for {self.method!r}: use Auto or Unrolled"
                )
            slopes = np.divide(g, marginals, np.zeros(len(g)), where=is_needed)
            return self.method.gradient(solution, padded(slopes, graph.size)).values

        return Evaluation(logs_of(marginals), pull_back)

    def _require_unit_slope(self, model: Model, evaluation: Evaluation) -> None:
        """Lifting is right only if its depth does not matter, which another lift tests."""
        if lifting.lift(model, self.inference).rises is None:
            return
        if not logs_agree(evaluation.output, self._lifted(model, _SECOND_MARGIN).output, self.tol):
            raise NotApplicableError(
                f"log=True cannot be met, because under {self.inference!r} the log-marginal of a "
                "very unlikely state does not follow its log-potential one to one: bound the "
                "log-potentials, or use a built-in inference"
            )

    def _without_tables(self, model: Model) -> Evaluation | None:
        """For `Shared` and `Banded` factors. None if a statistic is too rare for this way.

        A statistic sums entries whose states have different lifts, so those must not show in it.
        """
        graph = model.graph
        lifted, rises = model, None
        if self._is_bounded:
            lifted, rises = lifting.lift(model, self.inference, _DEEP_MARGIN)
        solution = infer(lifted, self.inference, self.tol)
        floors = np.full(graph.size, SMALLEST)
        if rises is not None:
            # The edges of a shared table count a state's mass once for each of them.
            lifted_mass = solution.marginals[: graph.node_size].sum(where=rises > 0)
            floors[graph.node_size :] += graph.n_factors * lifted_mass / EPSILON

        is_possible = lifted.theta > -math.inf
        is_positive = solution.marginals > 0
        if self._is_bounded and (is_possible & ~is_positive).any():
            can_underflow = lifting.lowest_log_marginal(lifted, self.inference) < math.log(SMALLEST)
            is_possible = is_possible if can_underflow else is_positive
        if (is_possible & (solution.marginals < floors)).any():
            return None
        checked = settled(solution, graph.size, self.tol)
        if checked is None:
            return None
        evaluation = self._of_solution(checked, is_possible)
        if rises is not None:
            evaluation.output[: graph.node_size] -= rises
        return evaluation

    def _through_tables(self, model: Model) -> Evaluation:
        """Each statistic as a sum, in logs, over the entries of the dense tables."""
        graph = model.graph
        dense = self.evaluate(dense_model(model, "log=True, for these statistics,"))
        statistics = graph.expand(np.arange(1, graph.size + 1)).astype(int)  # 0 is beyond a band
        sums = np.full(graph.size + 1, -math.inf)
        np.logaddexp.at(sums, statistics, dense.output)

        def pull_back(g: Array) -> Floats:
            is_possible = dense.output > -math.inf
            shares = np.exp(dense.output[is_possible] - sums[statistics[is_possible]])
            by_entry = np.zeros(len(statistics))
            by_entry[is_possible] = graph.expand(g)[is_possible] * shares
            return graph.contract(dense.pull_back(by_entry))

        return Evaluation(frozen(sums[1:]), pull_back)
