"""Figures that weigh accuracy and reliability against time."""

import itertools
import math

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes

from gradmethods.report.results import PROBLEM, Results
from gradmethods.report.style import (
    TALL_PANEL_HEIGHT,
    Plot,
    Styles,
    panel_title,
    panels,
    set_only_xticks,
    short,
)
from gradmethods.study.cases import BASE_STRENGTH, FILE_FAMILY

_SMALLEST_ERROR = 1e-16
"""Float64's rounding. It stands in for an error of 0, which a logarithmic scale cannot show."""

# A profile's axis runs this far past the slowest run, so that each curve's last step shows.
_PROFILE_OVERHANG = 1.5
_PROFILE_MIN_END = 2.0
_PROFILE_TICKS = (1, 2, 5, 10, 20, 50, 100, 300, 1e3, 1e4, 1e5)

# The colours of the agreement matrix span these decades around the tolerance.
_DECADES_BELOW_TOL = 4
_DECADES_ABOVE_TOL = 3


def work_precision_figure(results: Results, styles: Styles) -> Plot | None:
    """Time against achieved error, with a panel for each setting and for each model file."""
    frame = results.frame.dropna(subset=["error", "seconds"])
    if frame.tol.nunique() < 2:
        return None
    is_generated = frame.family != FILE_FAMILY
    frame = frame.assign(
        error=frame.error.clip(lower=_SMALLEST_ERROR),
        panel=frame.setting.where(is_generated, frame.setting + frame.instance + frame.loss),
    )
    figure, all_axes = panels(frame.panel.nunique(), height=TALL_PANEL_HEIGHT)
    for axes, (_, rows) in zip(all_axes, frame.groupby("panel", sort=False), strict=True):
        _draw_work_precision(axes, rows, styles)
    styles.add_legend(figure)
    caption = (
        "Each large point is one tolerance, as the median over seeds; small points are the seeds. "
        "Answers that missed their tolerance are drawn too, so a biased method stops moving to the "
        "right."
    )
    return Plot("work-precision", "Work and precision", caption, figure)


def _draw_work_precision(axes: Axes, rows: pd.DataFrame, styles: Styles) -> None:
    """For the largest of the models, at the strength nearest the base."""
    ranked = rows.assign(from_base=(rows.strength - BASE_STRENGTH).abs())
    chosen = ranked.sort_values(["entries", "from_base"], ascending=[False, True]).iloc[0]
    for method, own in rows[rows.instance == chosen.instance].groupby("method", sort=False):
        medians = own.groupby("tol")[["error", "seconds"]].median()
        axes.plot(medians.error, medians.seconds, **styles.line(method))
        small_points = styles.line(method, markersize=3.5)
        axes.plot(own.error, own.seconds, linestyle="", alpha=0.3, **small_points)
    setting = panel_title(chosen.inference, f"{chosen.loss} loss")
    title = f"{short(chosen.instance)}\n{setting}"
    axes.set(xscale="log", xlabel="relative error achieved")
    axes.set(yscale="log", ylabel="seconds", title=title)
    axes.invert_xaxis()


def profile_figure(results: Results, styles: Styles) -> Plot | None:
    """Dolan and Moré's performance profile."""
    # Where every method failed, any finite divisor keeps their ratios infinite.
    fastest = results.times.replace(np.inf, np.nan).min(axis=1).fillna(1.0)
    ratios = results.times.div(fastest, axis=0)
    finite = ratios.to_numpy()[np.isfinite(ratios.to_numpy())]
    if len(results.methods) < 2 or len(finite) == 0:
        return None
    end = max(_PROFILE_MIN_END, _PROFILE_OVERHANG * finite.max())

    figure, (axes,) = panels(1, height=TALL_PANEL_HEIGHT)
    for method in results.methods:
        tried = np.sort(ratios[method].dropna())
        x = np.concatenate([[1.0], tried[tried < np.inf], [end]])
        share = np.searchsorted(tried, x, "right") / len(tried)
        marked = [0, len(x) // 2, -1]
        axes.step(x, share, where="post", markevery=marked, clip_on=False, **styles.line(method))
    axes.set(xscale="log", xlim=(1, end), xlabel="time over the fastest")
    axes.set(ylim=(0, 1.02), ylabel="share of problems solved")
    set_only_xticks(axes, [tick for tick in _PROFILE_TICKS if tick <= end])
    styles.add_legend(figure)
    caption = (
        "The share of problems that a method solves within a factor of the fastest. A failure is "
        "never solved."
    )
    return Plot("profile", "Performance profile", caption, figure)


def agreement_figure(results: Results, _: Styles) -> Plot | None:
    """A matrix of the distances between the methods' gradients."""
    sketched = results.at_tol.dropna(subset="sketch")
    methods = [method for method in results.methods if method in set(sketched.method)]
    if len(methods) < 2:
        return None
    distances = _largest_distances(sketched, methods)
    if distances.isna().all(axis=None):
        return None

    figure, (axes,) = panels(1, height=1.6 + 0.4 * len(methods))
    figure.set_figwidth(3 + 0.7 * len(methods))
    sns.heatmap(
        np.log10(distances),
        vmin=np.log10(results.tol) - _DECADES_BELOW_TOL,
        vmax=np.log10(results.tol) + _DECADES_ABOVE_TOL,
        cmap="cividis_r",
        annot=distances,
        fmt=".0e",
        cbar=False,
        linewidths=1,
        xticklabels=[short(method, length=28) for method in distances.columns],
        yticklabels=[short(method, length=28) for method in distances.index],
        ax=axes,
    )
    axes.grid(False)
    axes.tick_params("y", labelrotation=0)
    for label in axes.get_xticklabels():
        label.set(rotation=30, horizontalalignment="right")
    caption = (
        f"The largest relative distance between two methods' gradients at tol = {results.tol:g}, "
        "over all problems. It is estimated from stored sketches of the gradients, to about 10%."
    )
    return Plot("agreement", "Pairwise agreement", caption, figure)


def _largest_distances(sketched: pd.DataFrame, methods: list[str]) -> pd.DataFrame:
    """For each pair of methods, over all problems. Only the lower triangle is filled."""
    largest = pd.DataFrame(np.nan, index=methods[1:], columns=methods[:-1])
    for _, problem in sketched.groupby(PROBLEM):
        for first, second in itertools.permutations(problem.itertuples(), 2):
            if methods.index(first.method) > methods.index(second.method):
                pair = (first.method, second.method)
                distance = max(math.dist(first.sketch, second.sketch), _SMALLEST_ERROR)
                largest.loc[pair] = np.fmax(largest.loc[pair], distance)
    return largest
