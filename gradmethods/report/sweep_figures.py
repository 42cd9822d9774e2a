"""Figures of time and memory: along the sweeps over size and strength, and model by model."""

import itertools
import math

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from gradmethods.report.results import OTHER_AXIS, Results, failed, growth_exponent, succeeded
from gradmethods.report.style import (
    GREY,
    Plot,
    Styles,
    median_line,
    panel_title,
    panels,
    set_only_xticks,
    short,
    tick_labels,
)
from gradmethods.study.cases import FILE_FAMILY

_AXIS_LABELS = {"size": "size (√variables)", "strength": "interaction strength"}
_INFERENCE_LINE = {"color": GREY, "linestyle": ":"}
_BYTES_PER_MEGABYTE = 1e6

_EXPONENT_HEADROOM = 0.08
"""The share by which the time axis grows, so that the list of exponents clears the curves."""

_METHOD_SPREAD = 0.5
"""The share of a model's row that its methods are spread over, so that their points stay apart."""

# The layout of one square of the winners' figure, whose side is 1, from its centre. The upper line
# has the winner's marker and lead, and the lower line a cross and the markers of the failures.
_SQUARE_WIDTH = 0.96
_SQUARE_HEIGHT = 0.94
_UPPER_LINE = 0.14
_WINNER_X = -0.27
_LEAD_X = -0.1
_LOWER_LINE = -0.25
_CROSS_X = -0.42
_FAILURES_X = -0.2
_FAILURES_WIDTH = 0.65
_MAX_FAILURE_SPACING = 0.14


def time_figure(results: Results, styles: Styles) -> Plot | None:
    """The four panels of the paper's Figure 2, for as many entropies and settings as were run."""
    sweeps = _sweeps(results)
    if not sweeps:
        return None
    settings = pd.concat(sweeps.values()).setting.unique()
    figure, all_axes = panels(len(settings) * len(sweeps))
    for axes, (setting, axis) in zip(all_axes, itertools.product(settings, sweeps), strict=True):
        rows = sweeps[axis][sweeps[axis].setting == setting]
        median_line(axes, rows, axis, "inference_seconds", **_INFERENCE_LINE)
        _draw_sweep(axes, rows, axis, "seconds", styles)
        axes.set(ylabel="seconds", title=_sweep_title(setting, rows, axis))
        if axis == "size":
            _list_exponents(axes, succeeded(rows), styles)
    styles.add_legend(figure, ("inference alone", _INFERENCE_LINE))
    caption = (
        f"Time for one gradient at tol = {results.tol:g}: medians, with bands that span the seeds. "
        "Failures have no point. p is the fitted exponent in time ∝ variablesᵖ, over each method's "
        "three largest sizes."
    )
    return Plot("time", "Time against size and strength", caption, figure)


def memory_figure(results: Results, styles: Styles) -> Plot | None:
    """Memory against size, or model by model where there is no such sweep."""
    sweep = results.sweep("size")
    sweep = sweep.assign(megabytes=sweep.peak_bytes / _BYTES_PER_MEGABYTE)
    if sweep.megabytes.notna().any():
        figure, all_axes = panels(sweep.setting.nunique())
        settings = sweep.groupby("setting", sort=False)
        for axes, (setting, rows) in zip(all_axes, settings, strict=True):
            _draw_sweep(axes, rows, "size", "megabytes", styles)
            axes.set(ylabel="MB", title=_sweep_title(setting, rows, "size"))
    elif (results.ok.peak_bytes > 0).any():
        megabytes = results.ok.peak_bytes / _BYTES_PER_MEGABYTE
        figure = _points_by_instance(results, styles, megabytes, "MB")
    else:
        return None
    styles.add_legend(figure)
    caption = (
        "How far memory rose during one gradient, above what the model and its solution hold. A "
        "factoriser's own memory counts only where it grows the process, so on small models it is "
        "missed."
    )
    return Plot("memory", "Peak memory", caption, figure)


def instance_figure(results: Results, styles: Styles) -> Plot | None:
    """Time for the models that no sweep covers."""
    rows = results.ok
    if _sweeps(results):
        rows = rows[rows.family == FILE_FAMILY]
    if rows.empty:
        return None
    figure = _points_by_instance(results, styles, rows.seconds, "seconds")
    styles.add_legend(figure)
    return Plot("instances", "Time by model", "A point for each successful attempt.", figure)


def winner_figure(results: Results, styles: Styles) -> Plot | None:
    """A square for each size and strength, with the fastest method and those that failed."""
    frame = results.generated
    if frame["size"].nunique() < 2 or frame.strength.nunique() < 2:
        return None
    sizes = sorted(frame["size"].unique())
    strengths = sorted(frame.strength.unique())
    figure, all_axes = panels(frame.setting.nunique(), height=1.1 + 0.55 * len(strengths))
    for axes, (setting, rows) in zip(all_axes, frame.groupby("setting", sort=False), strict=True):
        for (size, strength), attempts in rows.groupby(["size", "strength"]):
            _draw_square(axes, sizes.index(size), strengths.index(strength), attempts, styles)
        axes.set_xticks(range(len(sizes)), tick_labels(sizes))
        axes.set_yticks(range(len(strengths)), tick_labels(strengths))
        axes.set(xlim=(-0.5, len(sizes) - 0.5), xlabel=_AXIS_LABELS["size"])
        axes.set(ylim=(-0.5, len(strengths) - 0.5), ylabel=_AXIS_LABELS["strength"])
        axes.set_title(short(setting))
        axes.grid(False)
    styles.add_legend(figure)
    caption = (
        "The fastest method that succeeded on every seed, and its lead over the next. Small "
        "markers after ✗ are the methods that failed or declined on any seed. Empty cells were not "
        "run."
    )
    return Plot("winners", "Winners and failures", caption, figure)


def _draw_square(axes: Axes, x: int, y: int, attempts: pd.DataFrame, styles: Styles) -> None:
    failures = list(failed(attempts).method.unique())
    reliable = attempts[~attempts.method.isin(failures)]
    ranking = reliable.groupby("method").seconds.median().sort_values()

    colour = GREY
    if not ranking.empty:
        winner = ranking.index[0]
        colour = styles.colour(winner)
        axes.plot(x + _WINNER_X, y + _UPPER_LINE, **styles.line(winner, markersize=8))
    corner = (x - _SQUARE_WIDTH / 2, y - _SQUARE_HEIGHT / 2)
    square = Rectangle(corner, _SQUARE_WIDTH, _SQUARE_HEIGHT, color=colour, alpha=0.22, linewidth=0)
    axes.add_patch(square)
    axes.text(x + _LEAD_X, y + _UPPER_LINE, _lead(ranking), va="center")

    if failures:
        axes.text(x + _CROSS_X, y + _LOWER_LINE, "✗", va="center", fontsize=8)
        spacing = min(_MAX_FAILURE_SPACING, _FAILURES_WIDTH / len(failures))
        for index, method in enumerate(failures):
            marker = styles.line(method, markersize=4.5)
            axes.plot(x + _FAILURES_X + index * spacing, y + _LOWER_LINE, **marker)


def _lead(ranking: pd.Series) -> str:
    if ranking.empty:
        return "none"
    if len(ranking) == 1:
        return "only"
    return f"{ranking.iloc[1] / ranking.iloc[0]:.1f}×"


def _sweeps(results: Results) -> dict[str, pd.DataFrame]:
    """The rows along each axis that has a sweep."""
    sweeps = {axis: results.sweep(axis) for axis in _AXIS_LABELS}
    return {axis: rows for axis, rows in sweeps.items() if not rows.empty}


def _draw_sweep(axes: Axes, rows: pd.DataFrame, axis: str, measure: str, styles: Styles) -> None:
    for method, own in succeeded(rows).groupby("method", sort=False):
        median_line(axes, own, axis, measure, **styles.line(method))
    ticks = sorted(rows[axis].unique())
    # A logarithmic axis can show neither a strength of 0 nor an empty panel.
    axes.set_xscale("log" if ticks and ticks[0] > 0 else "linear")
    axes.set_yscale("log" if axes.lines else "linear")
    set_only_xticks(axes, ticks)
    axes.set_xlabel(_AXIS_LABELS[axis])


def _sweep_title(setting: str, rows: pd.DataFrame, axis: str) -> str:
    if rows.empty:
        return short(setting)
    held = OTHER_AXIS[axis]
    return panel_title(setting, f"{held} {rows[held].iloc[0]:g}")


def _list_exponents(axes: Axes, rows: pd.DataFrame, styles: Styles) -> None:
    handles = []
    labels = []
    for method, own in rows.groupby("method", sort=False):
        exponent = growth_exponent(own)
        if math.isfinite(exponent):
            handles += axes.plot([], [], linestyle="", **styles.line(method))
            labels.append(f"p = {exponent:.2f}")
    if not handles:
        return
    axes.legend(
        handles,
        labels,
        loc="upper left",
        ncols=2,
        frameon=False,
        fontsize=7,
        handletextpad=0,
        columnspacing=0.3,
        labelspacing=0.2,
        borderpad=0.1,
    )
    low, high = axes.get_ylim()
    axes.set_ylim(low, high * (high / low) ** _EXPONENT_HEADROOM)


def _points_by_instance(results: Results, styles: Styles, values: pd.Series, label: str) -> Figure:
    """A row for each model and inference, with a point for each of the `values`."""
    rows = results.frame.loc[values.index].assign(value=values)
    groups = rows.groupby(["instance", "inference"], sort=False)
    figure, (axes,) = panels(1, height=0.7 + 0.36 * len(groups))
    figure.set_figwidth(7.8)
    row_labels = []
    for row, ((instance, inference), attempts) in enumerate(groups):
        row_labels.append(f"{short(instance, length=36)}, {short(inference, length=24)}")
        for method, own in attempts.groupby("method", sort=False):
            place = (results.methods.index(method) + 0.5) / len(results.methods)  # from 0 to 1
            y = row + _METHOD_SPREAD * (place - 0.5)
            axes.plot(own.value, [y] * len(own), linestyle="", **styles.line(method))
    axes.set_yticks(range(len(groups)), row_labels)
    axes.set(xscale="log", xlabel=label, ylim=(len(groups) - 0.5, -0.5))
    return figure
