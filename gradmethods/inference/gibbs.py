"""Gibbs sampling: unbiased in the limit, at the price of variance."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from gradmethods.arrays import Floats, frozen, require_count
from gradmethods.backend.runtime.threads import thread_map
from gradmethods.backend.sampling import Chain
from gradmethods.errors import ConvergenceError, NotApplicableError
from gradmethods.inference.base import Sampled, Solution
from gradmethods.inference.chain_starts import ChainStarts
from gradmethods.inference.expansion import dense_model, dense_table_entries
from gradmethods.model.conditioning import levelled
from gradmethods.model.graph import FactorGraph
from gradmethods.model.model import Model
from gradmethods.model.support import finite_tables, pruned_unaries

_SMALLEST_VARIANCE = 1e-12  # keeps R̂ defined for an entry that never changes within a chain
_BYTES_PER_CHAIN_ENTRY = 64  # a chain's three means, and the temporaries of their spread


class SampledSolution(Solution):
    """The solution that `Gibbs` gives, whose marginals are means over samples.

    Attributes:
        standard_errors: The standard error of each marginal, in the flat layout, from the spread
            between the chains.
        error: The largest of the standard errors. No `tol` tightens it.
        r_hat: The largest split-R̂ of any marginal of `dense()`: near 1 where the chains agree.
        iterations: The sweeps that counted, over all the chains.
        sampler: The `Gibbs` that drew the samples.
    """

    is_sampled = True

    def __init__(
        self, model: Model, sampler: "Gibbs", sampled: Sampled, dense: Solution | None = None
    ) -> None:
        super().__init__(
            model,
            sampler,
            sampled.values,
            math.nan,
            error=float(sampled.standard_errors.max(initial=0.0)),
            iterations=sampler.chains * sampler.sweeps,
            algorithms=("gibbs",),
        )
        self.sampler = sampler
        self.standard_errors = frozen(sampled.standard_errors)
        self.r_hat = sampled.r_hat
        self._dense = dense

    @property
    def log_partition(self) -> float:
        """Sampling gives no log Z, so reading this raises `NotApplicableError`."""
        raise NotApplicableError(
            "Gibbs sampling does not estimate log Z: use another inference for it"
        )

    def dense(self) -> Solution:
        """The means of the same samples, with a table for each factor."""
        return self._dense or super().dense()

    def sampled_covariance(self, g: Floats) -> Sampled:
        """Run the same chains again, for `Gibbs.covariance` with this `g`."""
        return self.sampler.covariance(self.model, g)

    def tightened(self, tol: float) -> Solution:
        """This same solution, because only a larger budget makes a sample more accurate."""
        return self


class _ChainMeans(NamedTuple):
    """One chain's means, for the indicator statistics f of the dense model."""

    halves: Floats  # of f, with a row for each half of the sweeps
    product: Floats  # of f·(g·f)
    score: float  # of g·f


@dataclass(frozen=True)
class Gibbs:
    """Estimates the true marginals by Gibbs sampling, with several seeded chains.

    The budget of sweeps sets the accuracy, and `tol` is not used. The solution carries
    `standard_errors` and `r_hat`, and has no log Z. Of the gradient methods, `SampleCovariance`
    applies. The result does not depend on the number of threads.

    A quarter of the chains start at random, and the rest at modes that belief propagation or the
    tables suggest. So a narrow mode shows as a failure to mix, unless none of those finds it.

    Args:
        sweeps: How many sweeps of each chain count, at least 2. A sweep resamples every variable.
        chains: The number of independent chains, at least 2.
        burn_in: How many sweeps each chain makes before those that count.
        seed: The seed of the random numbers, at least 0.
        max_r_hat: The largest split-R̂ at which the chains count as having mixed.

    Raises:
        ValueError: A count or the seed is not an integer, or is too small.
    """

    needs_tables: ClassVar[bool] = False  # it expands them itself, to sum each chain apart

    sweeps: int = 2000
    chains: int = 16
    burn_in: int = 200
    seed: int = 0
    max_r_hat: float = 1.1

    def __post_init__(self) -> None:
        require_count("sweeps", self.sweeps, 2)  # R̂ compares the two halves of a chain
        require_count("chains", self.chains, 2)  # standard errors come from their spread
        require_count("burn_in", self.burn_in, 0)
        require_count("seed", self.seed, 0)

    def solve(self, model: Model, tol: float, start: Solution | None = None) -> SampledSolution:
        """Sample the marginals. `gradmethods.infer` calls this.

        Args:
            model: The model to sample from.
            tol: Not used.
            start: Not used.

        Returns:
            The mean of each statistic over all the chains, with its standard error.

        Raises:
            ConvergenceError: The chains have not mixed: R̂ is above `max_r_hat`.
            NotApplicableError: A table has a hard zero between possible states, which can cut a
                chain off from part of the distribution. Or the factors are `Shared` or `Banded`,
                and a table for each edge and chain would not fit in memory.
            InvalidModelError: The hard zeros leave a variable with no possible state.
        """
        dense = self._dense_model(model)
        chains = self._run_chains(dense, None)
        r_hat = self._checked_r_hat(chains)
        marginals = self._marginals(chains)
        solution = SampledSolution(dense, self, _pooled(marginals, r_hat))
        if not model.graph.structure:
            return solution
        estimate = _pooled(_contracted(model.graph, marginals), r_hat)
        return SampledSolution(model, self, estimate, solution)

    def covariance(self, model: Model, g: Floats) -> Sampled:
        """Estimate Cov(f, g·f) for the statistics f, which is the true dL/dθ.

        It runs the same chains as `solve`, and raises the same errors.

        Args:
            model: The model to sample from.
            g: The gradient of the loss in the marginals, as a float64 vector in the flat layout.

        Returns:
            The estimate as `values`, with its `standard_errors` and the chains' `r_hat`.
        """
        chains = self._run_chains(self._dense_model(model), model.graph.expand(g))
        r_hat = self._checked_r_hat(chains)
        marginals = self._marginals(chains)
        products = np.array([chain.product for chain in chains])
        scores = np.array([chain.score for chain in chains])
        # Centre on the means of all chains, so that differences between them count as covariance.
        mean_score = scores.mean()
        covariances = products - marginals * mean_score
        covariances -= np.outer(scores - mean_score, marginals.mean(axis=0))
        return _pooled(_contracted(model.graph, covariances), r_hat)

    @property
    def _halves(self) -> tuple[int, int]:
        """The number of sweeps in each half of a chain."""
        return self.sweeps // 2, self.sweeps - self.sweeps // 2

    def _dense_model(self, model: Model) -> Model:
        if model.graph.structure:
            self._require_room_for_chains(model.graph)
        return dense_model(model, repr(self))

    def _require_room_for_chains(self, graph: FactorGraph) -> None:
        from gradmethods.linalg.memory import available_memory  # psutil is slow to import

        needed = _BYTES_PER_CHAIN_ENTRY * self.chains * dense_table_entries(graph)
        available = available_memory()
        if needed > available:
            raise NotApplicableError(
                f"{self!r} needs a table for each edge and chain: {needed / 1e9:.3g} GB, where "
                f"{available / 1e9:.3g} GB are free. Use fewer chains, or MeanField or Bethe"
            )

    def _run_chains(self, model: Model, g: Floats | None) -> list[_ChainMeans]:
        model, _ = levelled(model)
        theta = finite_tables(model)
        unaries = pruned_unaries(model)
        starts = ChainStarts(model)
        generators = np.random.default_rng(self.seed).spawn(self.chains)
        first_half, second_half = self._halves

        def run(index: int) -> _ChainMeans:
            rng = generators[index]
            chain = Chain(model.graph, theta, unaries, g, starts.of_chain(index, rng), rng)
            chain.burn_in(self.burn_in)
            score = chain.sample(first_half)
            first_counts = chain.counts.copy()
            score += chain.sample(second_half)
            second_counts = chain.counts - first_counts
            halves = np.stack([first_counts / first_half, second_counts / second_half])
            return _ChainMeans(halves, chain.products / self.sweeps, score / self.sweeps)

        return thread_map(run, range(self.chains))

    def _marginals(self, chains: list[_ChainMeans]) -> Floats:
        """A row for each chain."""
        halves = np.array([chain.halves for chain in chains])
        return np.asarray(np.average(halves, axis=1, weights=self._halves))

    def _checked_r_hat(self, chains: list[_ChainMeans]) -> float:
        r_hat = _split_r_hat(np.concatenate([chain.halves for chain in chains]))
        if r_hat > self.max_r_hat:
            raise ConvergenceError(
                f"{self!r} has not mixed, with R̂ = {r_hat:.3g}: its chains stay in different "
                "modes. Raise sweeps and burn_in, or use another inference",
                r_hat - 1,
            )
        return r_hat


def _contracted(graph: FactorGraph, estimates: Floats) -> Floats:
    """Each chain's estimate in the graph's own statistics.

    A statistic's entries are correlated, so its standard error does not follow from theirs.
    """
    if not graph.structure:
        return estimates
    return np.array([graph.contract(estimate) for estimate in estimates])


def _pooled(estimates: Floats, r_hat: float) -> Sampled:
    """The mean of the chains' estimates, which are independent, and its standard error."""
    standard_errors = estimates.std(axis=0, ddof=1) / math.sqrt(len(estimates))
    return Sampled(estimates.mean(axis=0), standard_errors, r_hat)


def _split_r_hat(halves: Floats) -> float:
    """The largest R̂ of any indicator, from its mean in each half of each chain."""
    between = halves.var(axis=0, ddof=1)
    within = (halves * (1 - halves)).mean(axis=0)
    ratios = between / np.maximum(within, _SMALLEST_VARIANCE)
    return math.sqrt(1 + ratios.max(initial=0.0))
