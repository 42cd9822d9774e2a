"""One look for all figures, and one colour and marker for each method.

Here and in the figures, sizes of figures are in inches, and those of markers and fonts in points.
Such values are a matter of appearance, and no result depends on them.
"""

import contextlib
import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from gradmethods.report.text import for_matplotlib

# Okabe and Ito's colour-blind-safe palette, and then Paul Tol's muted one.
_BUILT_IN = {
    "perturbation": ("#E69F00", "o"),
    "backbp": ("#009E73", "s"),
    "cholesky": ("#0072B2", "^"),
    "symmlq": ("#D55E00", "D"),
    "cholesky[system=full]": ("#56B4E9", "v"),
    "symmlq[system=full]": ("#CC79A7", "P"),
    "unrolled": ("#332288", "*"),
    "auto": ("#000000", "X"),
}
_SPARE_COLOURS = ("#999933", "#882255", "#44AA99", "#AA4499", "#117733", "#CC6677")
_SPARE_MARKERS = ("h", "<", ">", "p", "d")
GREY = "#777777"

_PANEL_WIDTH = 3.9
_PANEL_HEIGHT = 2.9
TALL_PANEL_HEIGHT = 3.1
_MIN_FIGURE_WIDTH = 5.4
_FIGURE_MARGIN = 0.2
_TITLE_CHARACTERS = 44  # about as many as fit above a panel

# A legend gets as many columns as fit, by an estimate of an entry's width in characters.
_LEGEND_CHARACTERS_PER_INCH = 13
_LEGEND_HANDLE_CHARACTERS = 7
_LEGEND_MAX_COLUMNS = 4
_LEGEND_ROW_HEIGHT = 0.22

_SETTINGS = {
    "font.family": "DejaVu Sans",
    "grid.color": "#E6E6E6",
    # Real text in SVG and TrueType in PDF keep figures small and editable.
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
    # With a fixed salt, the same results give the same file.
    "svg.hashsalt": "gradmethods",
}


@dataclass(frozen=True)
class Plot:
    """A figure, with the name of its files and the text that stands above it."""

    name: str
    title: str
    caption: str
    figure: Figure


class Styles:
    """A colour and a marker for each name. The built-in methods have the same in every report."""

    def __init__(self, names: Sequence[str]) -> None:
        spares = zip(itertools.cycle(_SPARE_COLOURS), itertools.cycle(_SPARE_MARKERS))
        self._styles = {name: _BUILT_IN.get(name) or next(spares) for name in names}

    def colour(self, name: str) -> str:
        colour, _ = self._styles[name]
        return colour

    def line(self, name: str, markersize: float = 5.5) -> dict[str, Any]:
        """The keyword arguments for `Axes.plot`."""
        colour, marker = self._styles[name]
        return {"color": colour, "marker": marker, "markersize": markersize, "markeredgewidth": 0}

    def add_legend(self, figure: Figure, *others: tuple[str, dict[str, Any]]) -> None:
        """Lists every name below the figure, and then any other lines with their own styles."""
        entries = [(name, self.line(name)) for name in self._styles]
        entries += others
        handles = [Line2D([], [], **style) for _, style in entries]
        labels = [short(name) for name, _ in entries]

        entry_characters = max(map(len, labels)) + _LEGEND_HANDLE_CHARACTERS
        fitting = int(figure.get_figwidth() * _LEGEND_CHARACTERS_PER_INCH / entry_characters)
        columns = max(1, min(_LEGEND_MAX_COLUMNS, fitting))
        rows = math.ceil(len(labels) / columns)
        figure.set_figheight(figure.get_figheight() + _LEGEND_ROW_HEIGHT * rows)
        figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)


@contextlib.contextmanager
def figure_settings() -> Iterator[None]:
    """Figures are both drawn and saved inside this block."""
    settings = {**sns.axes_style("whitegrid"), **sns.plotting_context("paper"), **_SETTINGS}
    with matplotlib.rc_context(settings), warnings.catch_warnings():
        # SVG viewers fall back on their own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def panels(
    count: int, columns: int = 2, height: float = _PANEL_HEIGHT
) -> tuple[Figure, list[Axes]]:
    """A figure with `count` panels of that height, row by row."""
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    width = max(_MIN_FIGURE_WIDTH, _PANEL_WIDTH * columns)
    figure = Figure((width, height * rows + _FIGURE_MARGIN), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def short(name: str, length: int = _TITLE_CHARACTERS) -> str:
    """A name that fits a legend or a title. The end of a path says more than its start."""
    if len(name) > length:
        name = "…" + name[-(length - 1) :]
    return for_matplotlib(name)


def panel_title(name: str, detail: str) -> str:
    """Both on one line if they fit a panel, and otherwise on two."""
    separator = ", " if len(name) + len(detail) <= _TITLE_CHARACTERS else "\n"
    return f"{short(name)}{separator}{short(detail)}"


def tick_labels(values: Iterable[float]) -> list[str]:
    return [f"{value:g}" for value in values]


def set_only_xticks(axes: Axes, ticks: Sequence[float]) -> None:
    """Plain numbers at these places, without the minor ticks of a logarithmic axis."""
    axes.set_xticks(ticks, tick_labels(ticks))
    axes.set_xticks([], minor=True)


def median_line(axes: Axes, rows: pd.DataFrame, x: str, y: str, **style: Any) -> None:
    """The median over seeds, in a band from the least to the greatest."""
    positive = rows[rows[y] > 0]  # the axis is logarithmic
    if positive.empty:
        return
    sns.lineplot(
        data=positive,
        x=x,
        y=y,
        ax=axes,
        legend=False,
        estimator="median",
        errorbar=("pi", 100),
        err_kws={"linewidth": 0, "alpha": 0.15},
        **style,
    )
