"""What can be asked of an inference before it has solved any model."""

from gradmethods.inference.base import Inference


def is_asymmetric(inference: Inference) -> bool:
    """Whether it declares that dμ/dθ is not symmetric, as that of truncated sweeps is not.

    Its marginals are then not the gradient of its log Z, and the paper's four methods
    decline them.
    """
    return getattr(inference, "has_symmetric_jacobian", None) is False


def is_sampler(inference: Inference) -> bool:
    """Whether it offers covariances over samples, as `Gibbs` does."""
    return hasattr(inference, "covariance")
