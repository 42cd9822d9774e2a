"""The tables of a comparison's report."""

import math

import pandas as pd

from gradmethods.report.results import Results, succeeded
from gradmethods.report.text import MISSING, Table, duration, scientific, significant
from gradmethods.study.rows import ENVIRONMENT

_MAX_TOLERANCES_LISTED = 3
"""With more, the table of times would be too long, and it shows only one of them."""


def all_tables(results: Results) -> list[Table]:
    """Those that have any rows, with the times first."""
    tables = [
        time_table(results),
        _method_table(results.frame),
        _inference_table(results.frame),
        _environment_table(results.frame),
    ]
    return [table for table in tables if table.rows]


def time_table(results: Results) -> Table:
    """A row for each problem and a column for each method, with the median over seeds."""
    frame = results.frame
    if frame.tol.nunique() > _MAX_TOLERANCES_LISTED:
        frame = results.at_tol
    labels = ["instance", "inference"]
    labels += [name for name in ("loss", "tol") if frame[name].nunique() > 1]
    leading_columns = [*labels, "inference alone"]

    rows: list[list[str]] = []
    bold = set()
    for key, problem in frame.groupby(labels, sort=False):
        medians = succeeded(problem).groupby("method").seconds.median()
        if not medians.empty:
            column = len(leading_columns) + results.methods.index(medians.idxmin())
            bold.add((len(rows), column))
        cells = [_time_cell(problem[problem.method == method]) for method in results.methods]
        rows.append([*map(str, key), duration(problem.inference_seconds.median()), *cells])

    tolerance = "" if "tol" in labels else f" at tol = {frame.tol.iloc[0]:g}"
    caption = (
        f"The gradient alone{tolerance}, from a solution, with nothing reused. Inference ran to "
        "1e-9, unless it is truncated. Medians over seeds; the fastest is bold."
    )
    header = [*leading_columns, *results.methods]
    return Table("Time", caption, header, rows, labels=len(labels), bold=frozenset(bold))


def _time_cell(attempts: pd.DataFrame) -> str:
    if attempts.empty:
        return MISSING
    ok = succeeded(attempts)
    if ok.empty:
        return str(attempts.status.mode()[0])
    cell = duration(ok.seconds.median())
    if len(ok) < len(attempts):
        cell += f" ({len(ok)} of {len(attempts)})"
    return cell


def _method_table(frame: pd.DataFrame) -> Table:
    header = [
        "method",
        "ok",
        "median error / tol",
        "largest error / tol",
        "repeat / first time",
        "what ran",
    ]
    rows = []
    for method, attempts in frame.groupby("method", sort=False):
        error_over_tol = attempts.error / attempts.tol
        repeat_over_first = (attempts.repeat_seconds / attempts.seconds).median()
        row = [
            method,
            f"{len(succeeded(attempts))} of {len(attempts)}",
            scientific(error_over_tol.median()),
            scientific(error_over_tol.max()),
            MISSING if math.isnan(repeat_over_first) else f"{repeat_over_first:.2f}",
            ", ".join(sorted(set(attempts.algorithm) - {""})),
        ]
        rows.append(row)
    caption = "A repeat is a second gradient at the same solution, which may reuse the set-up."
    return Table("Methods", caption, header, rows)


def _inference_table(frame: pd.DataFrame) -> Table:
    labels = ["instance", "inference", "what ran"]
    solved = frame.dropna(subset="inference_iterations")
    rows = []
    for (instance, inference), attempts in solved.groupby(["instance", "inference"], sort=False):
        algorithms = "; ".join(attempts.inference_algorithm.dropna().unique())
        iterations = significant(attempts.inference_iterations.median())
        error = scientific(attempts.marginal_error.median())
        rows.append([instance, inference, algorithms, iterations, error])
    caption = (
        "The last column is the largest error in a variable's marginal, where the exact ones are "
        "in reach."
    )
    header = [*labels, "iterations", "from exact"]
    return Table("Inference", caption, header, rows, labels=len(labels))


def _environment_table(frame: pd.DataFrame) -> Table:
    """A column for each distinct environment."""
    recorded = frame[list(ENVIRONMENT)].dropna(how="all").dropna(axis=1, how="all")
    environments = recorded.convert_dtypes().drop_duplicates()
    rows = []
    for name, values in environments.items():
        cells = [MISSING if pd.isna(value) else str(value) for value in values]
        rows.append([name, *cells])
    header = ["", *(f"run {index + 1}" for index in range(len(environments)))]
    return Table("Environment", "Where the rows were measured.", header, rows, labels=len(header))
