"""Line sweeps from the flat layout to a message vector, in place of a `Tape` of sweeps in logs."""

import numpy as np

from gradmethods.arrays import Floats, Integers, Reals
from gradmethods.backend.layout import FlatGraph
from gradmethods.backend.truncated.edges import Problem
from gradmethods.backend.truncated.lines.powers import logs_of
from gradmethods.backend.truncated.lines.run import LineSweeps, Messages
from gradmethods.backend.truncated.order import grid_shape

_SHORTEST_SIDE = 8  # a thinner grid would leave many lanes idle


def line_tape(graph: FlatGraph, problem: Problem, sweeps: int) -> "LineTape | None":
    """The messages after that many sweeps, or None where they must be passed in logs.

    It takes a grid with one cardinality, one ρ ≤ 1 on all edges and ĉ = 1, as Bethe's entropy and
    a uniform tree-reweighted one have. Shared tables must not change along either direction.
    """
    shape = grid_shape(graph)
    if shape is None or min(shape) < _SHORTEST_SIDE or graph.states is None:
        return None
    rho = float(problem.factors[0])
    if (problem.factors != rho).any() or (problem.totals != 1).any():
        return None
    grid = _FlatGrid(graph, *shape, graph.states)
    if not grid.has_uniform_directions:
        return None
    logits = grid.image(problem.unaries)
    lines = LineSweeps.of(logits, *grid.terms(problem.theta), grid.is_banded, rho)
    return None if lines is None else LineTape(grid, lines, sweeps)


class _FlatGrid:
    """Views of a grid's flat vectors and message vectors."""

    def __init__(self, graph: FlatGraph, height: int, width: int, states: int) -> None:
        self.graph = graph
        self._shape = height, width, states
        self._edge_shapes = (height, width - 1), (height - 1, width)
        self._horizontal_edges = height * (width - 1)
        self._groups: list[Integers] = []  # of the shared tables, by direction
        structure = graph.structure
        self.is_banded = bool(structure and structure.radius)
        if structure and not structure.radius:
            self._groups = np.split(structure.block, [self._horizontal_edges])
        self.has_uniform_directions = all((each == each[0]).all() for each in self._groups)

    def image(self, flat: Floats) -> Floats:
        """The variables' part, as (states, height, width)."""
        return flat[: self.graph.node_size].reshape(self._shape).transpose(2, 0, 1)

    def terms(self, flat: Floats) -> tuple[Floats, Floats]:
        """The horizontal and the vertical edge terms, which may be one shared table."""
        states = self._shape[2]
        factors = flat[self.graph.node_size :]
        if self._groups:
            tables = factors.reshape(-1, states, states)
            return tables[self._groups[0][0]], tables[self._groups[1][0]]
        return self._by_direction(factors, (-1,) if self.is_banded else (states, states))

    def messages(self, vector: Floats) -> list[tuple[Floats, tuple[slice, ...]]]:
        """Rightwards, leftwards, downwards and upwards, each with the pixels that it goes to."""
        across, down = self._by_direction(vector, (2, self._shape[2]))
        across = across.transpose(2, 3, 0, 1)
        down = down.transpose(2, 3, 0, 1)
        return [
            (across[1], np.s_[:, :, 1:]),
            (across[0], np.s_[:, :, :-1]),
            (down[1], np.s_[:, 1:]),
            (down[0], np.s_[:, :-1]),
        ]

    def _by_direction(self, vector: Floats, block: tuple[int, ...]) -> tuple[Floats, Floats]:
        split = len(vector) // self.graph.n_factors * self._horizontal_edges
        across, down = self._edge_shapes
        return vector[:split].reshape(*across, *block), vector[split:].reshape(*down, *block)


class LineTape:
    """The log-messages after that many sweeps, each up to a constant, as a function of θ."""

    def __init__(self, grid: _FlatGrid, lines: LineSweeps, sweeps: int) -> None:
        self._grid = grid
        self._lines = lines
        tiling = lines.tiling
        rightwards = tiling.empty()
        downwards = tiling.empty()
        last = lines.run(sweeps, True, rightwards, downwards)
        stored = tiling.turn(rightwards), tiling.turn(last.leftwards), downwards, last.upwards
        self.state = np.empty(grid.graph.message_size)
        self._write([logs_of(tiles, lines.form) for tiles in stored], self.state)

    def pull_back(self, bars: Floats) -> Floats:
        """dL/dθ in the flat layout. `bars` is ∂L/∂state, and is left as that of the cold state.

        The bars of each message must add up to 0.
        """
        tiling = self._lines.tiling
        rho = self._lines.form.rho
        rightwards, leftwards, downwards, upwards = self._read(bars)
        # Each onward message's bar goes to the product of both, and so comes off the other's.
        from_columns = tiling.turn(downwards / rho)
        seeds = Messages(from_columns, tiling.turn(leftwards - rightwards), upwards - downwards)
        row_bars = rightwards / rho
        unary_bars = tiling.turn(-row_bars)
        in_terms = self._lines.pull_back(seeds, row_bars, unary_bars, 1.0)

        gradient = np.zeros(self._grid.graph.size)
        tiling.unpack(tiling.turn(unary_bars), self._grid.image(gradient))
        for target, part in zip(self._grid.terms(gradient), in_terms, strict=True):
            target += part

        # The first sweep never reads the rightward messages that it starts with.
        downwards = tiling.turn(seeds.from_columns) * rho
        leftwards = tiling.turn(seeds.leftwards)
        self._write([tiling.full(0.0), leftwards, downwards, downwards + seeds.upwards], bars)
        return gradient

    def _write(self, all_tiles: list[Reals], vector: Floats) -> None:
        tiling = self._lines.tiling
        image = self._zero_image()
        for (target, pixels), tiles in zip(self._grid.messages(vector), all_tiles, strict=True):
            target[...] = tiling.unpack(tiles, image)[pixels]

    def _read(self, vector: Floats) -> list[Reals]:
        all_tiles = []
        for source, pixels in self._grid.messages(vector):
            image = self._zero_image()
            image[pixels] = source
            all_tiles.append(self._lines.tiling.pack(image))
        return all_tiles

    def _zero_image(self) -> Floats:
        """With the states innermost, as in a message vector."""
        return self._grid.image(np.zeros(self._grid.graph.node_size))
