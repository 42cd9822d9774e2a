"""Which kind of factor a CRF's graphs have: the one that was asked for, or else the leanest."""

from gradmethods.inference.base import Inference, needs_tables
from gradmethods.learning.losses import LOSSES, Loss, Surrogate
from gradmethods.methods.base import GradientMethod
from gradmethods.model.graph import FactorGraph
from gradmethods.model.kinds import Dense, FactorKind, Shared, checked_kind

_BUILT_IN_LOSSES = frozenset(map(type, LOSSES.values()))

# A binary table is no larger than its messages. Sharing it only adds the sweeps that a sum over all
# edges needs to meet the method's tolerance.
_FEWEST_SHARED_LABELS = 3


def for_prediction(
    asked: FactorKind | None, edge_features: int, inference: Inference
) -> FactorKind:
    """The kind for the variables' marginals alone."""
    if asked is not None:
        return _checked(asked, edge_features)
    # A shared table would only be expanded again for an inference that needs each edge's own.
    return Dense() if edge_features or needs_tables(inference) else Shared()


def for_solutions(asked: FactorKind | None, edge_features: int) -> FactorKind:
    """The kind for vectors that the user reads, whose layout no choice of ours may change."""
    return _checked(asked, edge_features)


def for_fitting(
    asked: FactorKind | None,
    edge_features: int,
    labels: int,
    inference: Inference,
    loss: Loss,
    method: GradientMethod,
) -> FactorKind:
    """The kind for the loss and its gradient."""
    if isinstance(loss, Surrogate):
        return for_prediction(asked, edge_features, inference)
    if _level(loss) == "univariate" and not method.needs_tables and labels >= _FEWEST_SHARED_LABELS:
        return for_prediction(asked, edge_features, inference)
    return for_solutions(asked, edge_features)


def graph_for_loss(graph: FactorGraph, loss: Loss) -> FactorGraph:
    """A clique loss needs each pair of labels. Distances alone could not tell the labels apart."""
    return graph.dense() if _level(loss) == "clique" else graph


def _level(loss: Loss) -> str | None:
    """Whose marginals a built-in loss reads. A loss of the user's own may read any."""
    return getattr(loss, "level", None) if type(loss) in _BUILT_IN_LOSSES else None


def _checked(asked: FactorKind | None, edge_features: int) -> FactorKind:
    if isinstance(asked, Shared) and asked.groups is not None:
        raise ValueError(
            "a CRF takes Shared() without groups, since each example has edges of its own: give "
            "the edges an indicator feature for each group, and leave factors out"
        )
    if isinstance(asked, Shared) and edge_features:
        raise ValueError(
            "Shared() gives all edges the same table, so they cannot have features: leave factors "
            "out, or use Banded(radius) or Potts()"
        )
    return checked_kind(asked)
