"""Gradients of losses on the marginals of graphical models, through approximate inference."""

import importlib
from typing import TYPE_CHECKING, Any

from gradmethods.backend.runtime.threads import threads
from gradmethods.errors import (
    ConvergenceError,
    GradMethodsError,
    ImpossibleLabelError,
    InvalidModelError,
    NotAMaximumError,
    NotApplicableError,
)
from gradmethods.formats.read import read_model
from gradmethods.formats.uai import read_marginals, write_model
from gradmethods.inference.base import Inference, Solution
from gradmethods.inference.exact import Exact
from gradmethods.inference.gibbs import Gibbs
from gradmethods.inference.infer import infer
from gradmethods.inference.mean_field import MeanField
from gradmethods.inference.reweighted import Bethe, Counting, TreeReweighted
from gradmethods.inference.truncated import Truncated
from gradmethods.learning import losses
from gradmethods.learning.examples import Example
from gradmethods.methods.auto import Auto
from gradmethods.methods.back_bp import BackBP
from gradmethods.methods.base import Gradient, GradientMethod, Work
from gradmethods.methods.cholesky import Cholesky
from gradmethods.methods.perturbation import Perturbation
from gradmethods.methods.sampling import SampleCovariance
from gradmethods.methods.symmlq import Symmlq
from gradmethods.methods.unrolled import Unrolled
from gradmethods.model.generators import (
    random_factor_graph,
    random_grid,
    random_model,
    random_regular_graph,
)
from gradmethods.model.graph import FactorGraph
from gradmethods.model.kinds import Banded, Dense, Potts, Shared
from gradmethods.model.model import Model

if TYPE_CHECKING:
    from gradmethods.learning.crf import CRF

__all__ = [
    "CRF",
    "Auto",
    "BackBP",
    "Banded",
    "Bethe",
    "Cholesky",
    "ConvergenceError",
    "Counting",
    "Dense",
    "Exact",
    "Example",
    "FactorGraph",
    "Gibbs",
    "GradMethodsError",
    "Gradient",
    "GradientMethod",
    "ImpossibleLabelError",
    "Inference",
    "InvalidModelError",
    "MeanField",
    "Model",
    "NotAMaximumError",
    "NotApplicableError",
    "Perturbation",
    "Potts",
    "SampleCovariance",
    "Shared",
    "Solution",
    "Symmlq",
    "TreeReweighted",
    "Truncated",
    "Unrolled",
    "Work",
    "infer",
    "losses",
    "random_factor_graph",
    "random_grid",
    "random_model",
    "random_regular_graph",
    "read_marginals",
    "read_model",
    "threads",
    "write_model",
]


def __getattr__(name: str) -> Any:
    """Load what is slow to import on first use: scikit-learn for `CRF`, and the metadata."""
    if name == "CRF":
        return importlib.import_module("gradmethods.learning.crf").CRF
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
