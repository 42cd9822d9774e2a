"""A pairwise conditional random field, as a scikit-learn estimator."""

import contextlib
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from gradmethods.arrays import (
    Floats,
    Integers,
    require_choice,
    require_count,
    require_non_negative,
    require_tolerance,
)
from gradmethods.backend.runtime.threads import thread_count, thread_map, threads
from gradmethods.extras import dask_client
from gradmethods.inference.base import Inference, Solution
from gradmethods.inference.infer import infer
from gradmethods.inference.reweighted import TreeReweighted
from gradmethods.learning import factor_choice, storage
from gradmethods.learning.checkpoint import Checkpoint
from gradmethods.learning.cluster import ClusterMapper
from gradmethods.learning.dataset import Mapper, Term, naming_example, thread_mapper
from gradmethods.learning.examples import Features, Weights
from gradmethods.learning.inputs import Inputs, checked_examples, checked_label_arrays, count_labels
from gradmethods.learning.losses import LOSSES, MISSING, Loss, Surrogate
from gradmethods.learning.objective import Objective
from gradmethods.learning.standardise import Standardisation
from gradmethods.learning.storage import FitResult
from gradmethods.learning.training import Training
from gradmethods.methods.auto import Auto
from gradmethods.methods.base import GradientMethod
from gradmethods.model.kinds import FactorKind
from gradmethods.model.model import Model
from gradmethods.specs import look_up

_Result = TypeVar("_Result")

_NEGATIVE_SURROGATE = (
    "Its surrogate loss is negative, so inference underestimates log Z, and the loss may have no "
    "minimum: use a loss on the marginals, or TreeReweighted with more sweeps"
)


class CRF(BaseEstimator):  # type: ignore[misc]
    """A pairwise conditional random field, fitted to a loss on its marginals.

    θ is linear in the node and edge features, with weights that all nodes and all edges share.
    `fit` minimises the loss per labelled variable, plus `ridge` / 2 times the squared weights. It
    standardises the features first, so their scales and offsets do not matter.

    Args:
        loss: A name in `losses.LOSSES`, a loss object, or a function
            `(graph, marginals, labels) -> (value, gradient)`.
        factors: The kind of the edges. By default they learn whole tables, and one table is kept
            for all of them where that changes no result. `Dense()` always keeps one for each edge,
            and `Shared()` never does. `Banded(radius)` and `Potts()` learn a weight for each
            distance between two labels. Solutions, and a loss of your own, have this kind's layout.
        inference: By default `TreeReweighted()`, whose marginals are smooth in the weights. With
            `Truncated`, the weights are fitted to exactly those sweeps.
        method: The gradient method. By default `Auto`, with `inference_tol` as its tolerance.
        ridge: The strength of the penalty on the weights of the standardised features.
        n_labels: The number of labels. By default it is one more than the largest in `y`.
        optimizer: `"lbfgs"`, or `"em"` for variational EM, which fits the surrogate loss only.
        max_iter: The most iterations of the optimiser.
        tol: The fit ends when no entry of the gradient is larger, with the features standardised.
        inference_tol: The tolerance of inference, in fitting and in prediction.
        warm_start: Whether a fit starts from the weights of the last one, rather than from 0.
        n_jobs: The number of threads. None or −1 takes all cores, −2 all but one, and so on.
        scheduler: The address of a Dask scheduler, to fit on its cluster.
        checkpoint: A file that is rewritten at each iteration, and from which the same fit resumes.
        verbose: Whether to print each iteration to standard error. By default, only on a terminal.

    Attributes:
        weights_: The weights, for the features as they were given. `weights_.node` has the shape
            (node features + 1, labels), and `weights_.edge` (edge features + 1, labels, labels).
            With a band, the latter is (edge features + 1, radius). The last feature is the
            constant 1.
        classes_: The labels, which count from 0.
        loss_: The value of the objective, with its penalty, at the end of the fit.
        loss_curve_: That value after each iteration.
        n_iter_: The number of iterations.
        converged_: Whether the fit converged.
    """

    def __init__(
        self,
        loss: str | Loss = "univariate",
        *,
        factors: FactorKind | None = None,
        inference: Inference | None = None,
        method: GradientMethod | None = None,
        ridge: float = 1e-4,
        n_labels: int | None = None,
        optimizer: Literal["lbfgs", "em"] = "lbfgs",
        max_iter: int = 300,
        tol: float = 1e-5,
        inference_tol: float = 1e-6,
        warm_start: bool = False,
        n_jobs: int | None = None,
        scheduler: str | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        verbose: bool | None = None,
    ) -> None:
        self.loss = loss
        self.factors = factors
        self.inference = inference
        self.method = method
        self.ridge = ridge
        self.n_labels = n_labels
        self.optimizer = optimizer
        self.max_iter = max_iter
        self.tol = tol
        self.inference_tol = inference_tol
        self.warm_start = warm_start
        self.n_jobs = n_jobs
        self.scheduler = scheduler
        self.checkpoint = checkpoint
        self.verbose = verbose

    def fit(self, X: Inputs, y: Iterable[ArrayLike]) -> Self:
        """Fit the weights. A fit that stops short gives scikit-learn's `ConvergenceWarning`.

        Args:
            X: The examples. Each is an `Example`, or a grid as a (height, width) or (height, width,
                features) array. They may differ in size.
            y: The labels of each example, as (height, width) for a grid and (variables,) otherwise.
                Labels count from 0, with −1 where one is missing.

        Returns:
            This estimator.

        Raises:
            ValueError: A parameter or an example is invalid, or the checkpoint is of another fit.
            ConvergenceError: Inference or the gradient method fails at the starting weights.
            NotApplicableError: One of those declines a model, or `scheduler` is set without Dask.
            GradMethodsError: The Dask cluster has no workers, or keeps losing them.
        """
        loss = self._checked_parameters()
        is_warm = self.warm_start and hasattr(self, "weights_")
        examples = checked_examples(X, self.weights_.feature_counts if is_warm else None)
        labels = checked_label_arrays(examples, y)
        counts = examples[0].counts
        _, edge_features = counts
        n_labels = self.weights_.n_labels if is_warm else self.n_labels or count_labels(labels)
        factors = factor_choice.for_fitting(
            self.factors, edge_features, n_labels, self._inference(), loss, self._method()
        )
        start = self._warm_weights(factors) if is_warm else Weights.zeros(counts, n_labels, factors)
        units = Standardisation(examples)
        terms = self._terms(examples, labels, loss, units, n_labels, factors)

        loss_curve: list[float] = []
        checkpoint = None
        if self.checkpoint is not None:
            checkpoint = Checkpoint(Path(self.checkpoint), self.get_params(False), examples, terms)
            if saved := checkpoint.read():
                start = saved.weights
                loss_curve = saved.loss_curve

        def report(flat: Floats, value: float) -> None:
            loss_curve.append(float(value))
            self._print_iteration(len(loss_curve), value)
            if checkpoint is not None:
                weights = units.raw_weights(start.like(flat))
                checkpoint.write(FitResult(weights, loss_curve, value, converged=False))

        with self._threads(), self._mapper(terms) as mapper:
            steps = units.step_sizes(start)
            training = Training(terms, mapper, units.weights(start), steps, self.ridge, self.tol)
            budget = max(1, self.max_iter - len(loss_curve))
            if self.optimizer == "em":
                outcome = training.by_em(budget, report)
            else:
                outcome = training.by_lbfgs(budget, report, is_resumed=bool(loss_curve))
        weights = units.raw_weights(start.like(outcome.weights))
        self._set_result(FitResult(weights, loss_curve, outcome.loss, outcome.converged))
        if not outcome.converged:
            message = f"the fit did not converge: {outcome.reason}"
            if isinstance(loss, Surrogate) and outcome.loss < 0:
                message += f". {_NEGATIVE_SURROGATE}"
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    def solutions(self, X: Inputs) -> list[Solution]:
        """Run inference on each example, with the fitted weights.

        Args:
            X: The examples, as for `fit`.

        Returns:
            Each example's solution, which has its model and the marginals of its nodes and edges.
            Each edge has a table of its own, unless `factors` names another kind.

        Raises:
            NotFittedError: The estimator has not been fitted. This is scikit-learn's error.
            ValueError: An example is invalid, or has other numbers of features than in the fit.
            ConvergenceError: Inference fails on an example.
        """
        factors = factor_choice.for_solutions(self.factors, self._fitted_edge_features())
        return self._map_solutions(X, factors, lambda _, solution: solution)

    def predict_proba(self, X: Inputs) -> list[Floats]:
        """The probability of each label at each variable. It raises as `solutions` does.

        Args:
            X: The examples, as for `fit`.

        Returns:
            An array for each example, as (height, width, labels) or (variables, labels).
        """
        edge_features = self._fitted_edge_features()
        factors = factor_choice.for_prediction(self.factors, edge_features, self._inference())
        return self._map_solutions(X, factors, _node_marginals)

    def predict(self, X: Inputs) -> list[Integers]:
        """The label with the largest marginal at each variable. It raises as `solutions` does.

        Args:
            X: The examples, as for `fit`.

        Returns:
            An array for each example, as (height, width) or (variables,).
        """
        return [probabilities.argmax(axis=-1) for probabilities in self.predict_proba(X)]

    def score(self, X: Inputs, y: Iterable[ArrayLike]) -> float:
        """The accuracy of `predict`, whose errors it raises too.

        Args:
            X: The examples, as for `fit`.
            y: Their labels, as for `fit`. A label that the fit never saw counts as a miss.

        Returns:
            The share of all known labels that are predicted right.

        Raises:
            ValueError: The labels are invalid, or all are missing.
        """
        X = list(X)
        predictions = self.predict(X)
        labels = checked_label_arrays(checked_examples(X), y)
        right = 0
        known = 0
        for predicted, truth in zip(predictions, labels, strict=True):
            right += int(np.count_nonzero(predicted == truth))
            known += int(np.count_nonzero(truth != MISSING))
        if not known:
            raise ValueError("every label is missing, so there is nothing to score")
        return right / known

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted model as an `.npz` archive. A crash leaves the file as it was.

        Args:
            path: The file. No suffix is added to its name.

        Raises:
            NotFittedError: The estimator has not been fitted.
            OSError: The file cannot be written.
        """
        check_is_fitted(self)
        result = FitResult(self.weights_, self.loss_curve_, self.loss_, self.converged_)
        storage.save(Path(path), self.get_params(False), result)

    @classmethod
    def load(cls, path: str | os.PathLike[str], **parameters: Any) -> Self:
        """Read a saved model or a checkpoint.

        Args:
            path: The file.
            **parameters: Parameters of `CRF` that replace the stored ones. A loss, inference or
                method of your own is not stored, and must be given here.

        Returns:
            The fitted estimator.

        Raises:
            InvalidModelError: The file is damaged or too new, or needs code that was not given.
            OSError: The file cannot be opened.
        """
        saved = storage.load(Path(path))
        model = cls(**saved.parameters(parameters))
        model._set_result(saved.result)
        return model

    def _set_result(self, result: FitResult) -> None:
        self.weights_: Weights = result.weights
        self.classes_: Integers = np.arange(result.weights.n_labels)
        self.loss_: float = result.loss
        self.loss_curve_: list[float] = result.loss_curve
        self.n_iter_ = len(result.loss_curve)
        self.converged_: bool = result.converged

    def _fitted_edge_features(self) -> int:
        check_is_fitted(self)
        _, edge_features = self.weights_.feature_counts
        return edge_features

    def _warm_weights(self, factors: FactorKind) -> Weights:
        self.weights_.require_kind(factors)
        fitted = self.weights_.n_labels
        if self.n_labels not in (None, fitted):
            raise ValueError(
                f"warm_start needs the {fitted} labels of the last fit, not {self.n_labels}"
            )
        return self.weights_

    def _terms(
        self,
        examples: Sequence[Features],
        labels: Sequence[NDArray[Any]],
        loss: Loss,
        units: Standardisation,
        n_labels: int,
        factors: FactorKind,
    ) -> list[Term]:
        inference = self._inference()
        method = self._method()
        terms = []
        for index, (example, truth) in enumerate(zip(examples, labels, strict=True)):
            with naming_example(index):
                graph = example.graph(n_labels, factors)
                scored = factor_choice.graph_for_loss(graph, loss)
                objective = Objective(scored, truth, loss, inference, method, self.inference_tol)
                terms.append(Term(index, units.features(example), graph, objective))
        return terms

    def _print_iteration(self, iteration: int, loss: float) -> None:
        if self.verbose or (self.verbose is None and sys.stderr.isatty()):
            print(f"iteration {iteration}: loss {loss:.8f}", file=sys.stderr, flush=True)

    def _checked_parameters(self) -> Loss:
        loss = look_up("loss", self.loss, LOSSES) if isinstance(self.loss, str) else self.loss
        if isinstance(loss, type) or not (callable(loss) or isinstance(loss, Surrogate)):
            raise ValueError(f"loss must be a name, a loss object or a function, not {loss!r}")
        if not isinstance(self.method, GradientMethod | None):
            raise ValueError(
                f"method must be a gradient method such as BackBP(), not {self.method!r}"
            )
        require_choice("optimizer", self.optimizer, ("lbfgs", "em"))
        if self.optimizer == "em" and not isinstance(loss, Surrogate):
            raise ValueError("optimizer='em' fits the surrogate loss only")
        require_non_negative("ridge", self.ridge)
        require_count("max_iter", self.max_iter)
        if self.n_labels is not None:
            require_count("n_labels", self.n_labels, minimum=2)
        require_tolerance(self.tol)
        require_tolerance(self.inference_tol)
        return loss

    def _inference(self) -> Inference:
        return TreeReweighted() if self.inference is None else self.inference

    def _method(self) -> GradientMethod:
        return self.method or Auto(self.inference_tol)

    def _threads(self) -> contextlib.AbstractContextManager[None]:
        jobs = -1 if self.n_jobs is None else self.n_jobs
        if jobs < 0:  # −1 is all cores and −2 all but one, as in scikit-learn
            jobs = max(1, thread_count() + 1 + jobs)
        return threads(jobs)

    @contextlib.contextmanager
    def _mapper(self, terms: Sequence[Term]) -> Iterator[Mapper]:
        if self.scheduler is None:
            yield thread_mapper(terms)
        else:
            with dask_client(self.scheduler) as client:
                yield ClusterMapper(client, terms)

    def _map_solutions(
        self, X: Inputs, factors: FactorKind, keep: Callable[[Features, Solution], _Result]
    ) -> list[_Result]:
        """What `keep` takes from each example's solution. The rest is freed at once."""
        self.weights_.require_kind(factors)
        examples = checked_examples(X, self.weights_.feature_counts)

        def solve(index: int) -> _Result:
            with naming_example(index):
                example = examples[index]
                graph = example.graph(len(self.classes_), factors)
                model = Model(graph, example.theta(graph, self.weights_))
                return keep(example, infer(model, self._inference(), self.inference_tol))

        with self._threads():
            return thread_map(solve, range(len(examples)))


def _node_marginals(example: Features, solution: Solution) -> Floats:
    marginals = solution.model.graph.variables_view(solution.marginals)
    return marginals.reshape(*example.shape, -1).copy()
