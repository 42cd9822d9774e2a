"""The UAI competition's formats: models, evidence and exact marginals."""

import gzip
import itertools
import math
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from gradmethods.arrays import TINY, Floats, Integers, expand_blocks
from gradmethods.errors import InvalidModelError
from gradmethods.files import atomic_path
from gradmethods.formats import normalisation
from gradmethods.formats.assemble import absorb_unaries, listed_graph
from gradmethods.formats.tokens import Tokens
from gradmethods.model.graph import FactorGraph
from gradmethods.model.model import Model

# The log-potentials whose exponentials float64 holds to full precision.
_LOWEST_LOG = math.log(TINY)
_HIGHEST_LOG = math.log(np.finfo(np.float64).max)


def read_uai(path: Path) -> Model:
    """The file lists the cardinalities, then each factor's scope, then each table in C order."""
    tokens = Tokens(path, ("MARKOV", "BAYES"))
    n_variables = tokens.take_one("the number of variables")
    cardinalities = tokens.take(n_variables, "the cardinalities", minimum=1)
    n_factors = tokens.take_one("the number of factors")

    scope_starts, arities = tokens.take_lists(n_factors, "scope")
    places = expand_blocks(scope_starts, arities)
    members = tokens.whole_numbers(places, "a variable in a scope")
    listed = listed_graph(tokens, cardinalities, arities, members, places)

    table_starts, sizes = tokens.take_lists(n_factors, "table", np.diff(listed.layout.table_start))
    # Some tools append data of their own, which opens with a 0. Anything else means a miscount.
    has_appendix = tokens.remaining > 1 and tokens.values[tokens.position] == 0
    if tokens.remaining and not has_appendix:
        raise tokens.error(
            tokens.position,
            f"{tokens.remaining} more numbers follow the last of the {n_factors} tables that the "
            "file declares",
        )
    tables = tokens.log_potentials(expand_blocks(table_starts, sizes))
    if tokens.keyword == "BAYES":
        _refuse_child_slowest(tokens, listed, table_starts)
    return absorb_unaries(listed, tables)


def _refuse_child_slowest(tokens: Tokens, listed: FactorGraph, starts: Integers) -> None:
    """A table's child is the last variable of its scope. `starts` says where each table is."""
    layout = listed.layout
    conditionals = np.flatnonzero(np.diff(layout.slot_start) > 1)
    children = layout.slot_variable[layout.slot_start[conditionals + 1] - 1]
    sizes = np.diff(layout.table_start)[conditionals]
    entries = tokens.values[expand_blocks(starts[conditionals], sizes)]
    suspects = normalisation.child_slowest_tables(entries, sizes, layout.states[children])
    if len(suspects):
        first = conditionals[suspects[0]]
        raise tokens.error(
            starts[first],
            f"table {first} sums to 1 only with its child running slowest, as pgmpy 1.1 writes "
            f"BAYES files, but the format has the child fastest (such tables: {len(suspects)}). "
            "For a file from pgmpy, reverse the variables of each scope and change BAYES to "
            "MARKOV. If the tables are meant as they stand, only change BAYES to MARKOV",
        )


def read_evidence(path: Path) -> dict[int, int]:
    """`n variable state ...`, or the older form with a sample count in front."""
    tokens = Tokens(path)
    if not tokens.remaining or tokens.values[0] == 0:
        return {}
    count = tokens.take_one("the number of observed variables")
    # One sample in the older form has an even number of tokens, and the newer form an odd number.
    if count == 1 and tokens.remaining % 2:
        count = tokens.take_one("the number of observed variables")
    pairs = tokens.take(2 * count, "the observed variables and states").reshape(-1, 2).tolist()
    if tokens.remaining:
        raise tokens.error(
            tokens.position,
            f"{tokens.remaining} more numbers follow the {count} observations; only one sample "
            "can be read",
        )
    observed: dict[int, int] = {}
    for k, (variable, state) in enumerate(pairs):
        earlier = observed.setdefault(variable, state)
        if earlier != state:
            cause = f"variable {variable} is observed in state {earlier} and in state {state}"
            raise tokens.error(tokens.position - 2 * (count - k), cause)
    return observed


def read_marginals(path: str | os.PathLike[str]) -> Floats:
    """Read the variables' marginals from a UAI `.MAR` file.

    Of several answers, each after `-BEGIN-`, the last one counts. An answer may open with a sample
    count, as in the older form of the format, but that count must be 1.

    Args:
        path: The file, whose name ends in `.gz` if it is gzipped.

    Returns:
        The probabilities of each variable's states, one variable after the other. They line up
        with `solution.marginals[:graph.node_size]`.

    Raises:
        InvalidModelError: The file is malformed, it holds several samples, or a marginal does not
            sum to 1 up to its rounding.
        OSError: The file cannot be opened.
    """
    tokens = Tokens(Path(path), ("MAR",), restart="-BEGIN-")
    # No answer is valid in both forms. Read without its sample count, the older form has a
    # cardinality among the probabilities, and so a marginal above 1 or numbers left over.
    try:
        (marginals,) = _take_samples(tokens, 1)
        return marginals
    except InvalidModelError as error:
        refusal = error
    tokens.position = 0
    try:
        samples = _take_samples(tokens, tokens.take_one("the number of samples"))
    except InvalidModelError:
        # It is valid in neither form, so name the fault of the one that it opens like.
        has_sample_count = len(tokens.values) > 2 and tokens.values[0] == 1 and tokens.values[2] > 1
        if has_sample_count:
            raise
        raise refusal from None
    if len(samples) != 1:
        cause = f"the file has marginals for {len(samples)} samples; only one sample can be read"
        raise tokens.error(0, cause)
    return samples[0]


def _take_samples(tokens: Tokens, count: int) -> list[Floats]:
    """The marginals for `count` samples of evidence, which must end the file."""
    samples = [_take_marginals(tokens) for _ in range(count)]
    if tokens.remaining:
        cause = f"{tokens.remaining} more numbers follow the last marginal that the file declares"
        raise tokens.error(tokens.position, cause)
    return samples


def _take_marginals(tokens: Tokens) -> Floats:
    count = tokens.take_one("the number of variables")
    starts, sizes = tokens.take_lists(count, "marginal")
    places = expand_blocks(starts, sizes)
    marginals = tokens.values[places]
    is_valid = (marginals >= 0) & (marginals <= normalisation.MAX_PROBABILITY)
    if not is_valid.all():
        bad = int(np.argmin(is_valid))
        raise tokens.error(places[bad], f"{marginals[bad]:g} is not a probability")
    sums = np.bincount(np.repeat(np.arange(count), sizes), marginals, count)
    # A solver's 0.2 is a longer number less its trailing zeros, not one rounded to a tenth.
    decimals = normalisation.decimals_of(marginals, fewest=2)
    is_normalised = np.abs(sums - 1) <= normalisation.allowance(sizes, decimals)
    if not is_normalised.all():
        bad = int(np.argmin(is_normalised))
        cause = f"the marginal of variable {bad} sums to {sums[bad]:g}, not to 1"
        raise tokens.error(starts[bad] - 1, cause)
    return marginals


def write_model(model: Model, path: str | os.PathLike[str]) -> None:
    """Write a model as a UAI `MARKOV` file. A crash leaves the file as it was.

    Each variable's own entries of θ become a factor over that one variable, so `read_model` gives
    the same model back, up to rounding. The format has a table for each factor, so `Shared` and
    `Banded` factors are written as `model.dense()`.

    Args:
        model: The model to write.
        path: A file whose name ends in `.uai`, or in `.uai.gz` to have it gzipped.

    Raises:
        ValueError: The name has another ending.
        InvalidModelError: The format holds exp(θ), and float64 would overflow or underflow at a
            finite entry of θ. Or `model.dense()` would have more than 2²⁸ entries.
        OSError: The file cannot be written.
    """
    path = Path(path)
    if not path.name.lower().endswith((".uai", ".uai.gz")):
        raise ValueError(f"{path}: models are written as .uai or .uai.gz")
    model = model.dense()
    _require_writable(model)
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with atomic_path(path) as scratch, opener(scratch, "wt", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in _lines(model))


def _require_writable(model: Model) -> None:
    theta = model.theta
    overflows = theta > _HIGHEST_LOG
    underflows = (theta < _LOWEST_LOG) & (theta > -math.inf)
    is_lost = overflows | underflows
    if is_lost.any():
        entry = int(np.argmax(is_lost))
        result = "inf" if overflows[entry] else "0"
        raise InvalidModelError(
            f"theta is {theta[entry]:g} at {model.graph.describe_entry(entry)}. A .uai file holds "
            f"exp(theta), which would become {result}: shift that table nearer to 0"
        )


def _lines(model: Model) -> Iterator[object]:
    graph = model.graph
    layout = graph.layout
    yield "MARKOV"
    yield graph.n_variables
    yield " ".join(map(str, layout.states))
    yield graph.n_variables + graph.n_factors

    for variable in range(graph.n_variables):
        yield f"1 {variable}"
    for start, stop in itertools.pairwise(layout.slot_start.tolist()):
        scope = layout.slot_variable[start:stop].tolist()
        yield " ".join(map(str, [len(scope), *scope]))

    potentials = np.exp(model.theta)
    boundaries = np.append(layout.variable_start, layout.table_start[1:])
    for start, stop in itertools.pairwise(boundaries.tolist()):
        entries = " ".join(map(repr, potentials[start:stop].tolist()))
        yield f"\n{stop - start}\n{entries}"
