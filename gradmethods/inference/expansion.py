"""The check that comes before `Shared` or `Banded` factors are expanded into dense tables."""

from gradmethods.errors import NotApplicableError
from gradmethods.model.graph import FactorGraph
from gradmethods.model.model import Model
from gradmethods.model.scopes import MAX_SIZE

_BYTES_PER_ENTRY = 48  # θ, the marginals, a loss gradient, its seeds, the gradient, and a copy
_ALWAYS_FITS = 2**22  # entries: reading the limits on memory would take longer than expanding


def dense_table_entries(graph: FactorGraph) -> int:
    """How many entries a pairwise graph's tables would have, without making them."""
    shapes = graph.cardinalities[graph.layout.slot_variable].reshape(-1, 2)
    return int(shapes.prod(axis=1).sum())


def dense_model(model: Model, user: str) -> Model:
    """`model.dense()`. Declines before it allocates, in the name of `user`, if that cannot fit."""
    graph = model.graph
    if not graph.structure:
        return model
    entries = graph.node_size + dense_table_entries(graph)
    if entries > _ALWAYS_FITS:
        _require_room(entries, user)
    return model.dense()


def _require_room(entries: int, user: str) -> None:
    from gradmethods.linalg.memory import available_memory  # psutil is slow to import

    limit = min(MAX_SIZE, available_memory() // _BYTES_PER_ENTRY)
    if entries > limit:
        raise NotApplicableError(
            f"{user} needs a table for each edge: {entries:.3g} entries, where {limit:.3g} fit. "
            "Sweeps, MeanField, Truncated, BackBP, Perturbation and Unrolled need no tables"
        )
