"""What a comparison's data say, in sentences. Every statement is computed."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd

from gradmethods.report.results import Results, failed, succeeded
from gradmethods.report.text import counted, duration, significant
from gradmethods.study.rows import ENVIRONMENT, KEY, Status

_BASELINE = "perturbation"
"""The paper's own method, which the others are set against."""

_MAX_INSTANCES_NAMED = 3
"""More would make a finding too long to read."""


def findings(results: Results) -> list[str]:
    return [
        _summary(results),
        *_winners(results),
        *_against_baseline(results),
        *_failures(results),
        *_caveats(results),
    ]


def _summary(results: Results) -> str:
    summary = f"{len(results.ok)} of {counted(len(results.frame), 'attempt')} succeeded."
    worst = (results.ok.error / results.ok.tol).max()
    if math.isfinite(worst):
        summary += f" Their largest error is {significant(worst)} times the tolerance asked for."
    declined = (results.frame.status == Status.DECLINED).sum()
    if declined:
        summary += f" In {declined} of the others, the method does not apply."
    return summary


def _winners(results: Results) -> Iterator[str]:
    """Under each inference, how often each method is the fastest, by how much, and where."""
    times = results.times.replace(np.inf, np.nan).dropna(how="all")
    if len(results.methods) < 2 or times.empty:
        return
    for inference, problems in times.groupby("inference", sort=False):
        winners = problems.idxmin(axis=1)
        leads = problems.apply(_lead_over_runner_up, axis=1)
        comparisons = counted(len(problems), "comparison")
        for method, wins in winners.value_counts().items():
            own_leads = leads[winners == method]
            sentence = f"Under {inference}, {method} is fastest in {wins} of {comparisons}"
            if own_leads.count():
                sentence += f", by a median of {significant(own_leads.median())}×"
                sentence += " over the runner-up"
            if wins < len(problems):
                sentence += f" (on {_most_frequent_instances(own_leads)})"
            yield sentence + "."


def _lead_over_runner_up(times: pd.Series) -> float:
    if times.count() < 2:
        return math.nan
    fastest, runner_up = times.nsmallest(2)
    return float(runner_up / fastest)


def _most_frequent_instances(problems: pd.Series) -> str:
    counts = problems.groupby("instance", sort=False).size()
    instances = list(counts.sort_values(ascending=False, kind="stable").index)
    named = instances[:_MAX_INSTANCES_NAMED]
    if len(instances) > len(named):
        named.append(f"and {len(instances) - len(named)} more")
    return "; ".join(named)


def _against_baseline(results: Results) -> Iterator[str]:
    """How each method fares against the baseline at the far end of each sweep."""
    for axis, far_end in (("size", "the largest size"), ("strength", "the strongest coupling")):
        sweep = results.sweep(axis)
        largest = sweep[axis].max()
        for setting, rows in sweep[sweep[axis] == largest].groupby("setting", sort=False):
            baseline = succeeded(rows[rows.method == _BASELINE])
            others = rows[rows.method != _BASELINE]
            if baseline.empty or others.empty:
                continue
            seconds = baseline.seconds.median()
            ratios = [
                f"{method} {_time_ratio(own, seconds)}"
                for method, own in others.groupby("method", sort=False)
            ]
            yield (
                f"At {far_end} ({largest:g}) under {setting}, {_BASELINE} takes "
                f"{duration(seconds)}. Relative to that: {', '.join(ratios)}."
            )


def _time_ratio(rows: pd.DataFrame, baseline_seconds: float) -> str:
    ok = succeeded(rows)
    if ok.empty:
        return f"none ({rows.status.mode()[0]})"
    return f"{significant(ok.seconds.median() / baseline_seconds)}×"


def _failures(results: Results) -> Iterator[str]:
    for (method, status), rows in failed(results.frame).groupby(["method", "status"], sort=False):
        first = rows.iloc[0]
        preposition = "on" if len(rows) == 1 else "first on"
        where = f"{preposition} {first.instance} under {first.inference}"
        reason = first.reason.rstrip(".")
        yield f"{method}: {status} in {counted(len(rows), 'attempt')}, {where}: {reason}."


def _caveats(results: Results) -> Iterator[str]:
    frame = results.frame
    differing = [name for name in ENVIRONMENT if frame[name].nunique() > 1]
    if differing:
        yield (
            f"The rows differ in {', '.join(differing)}, so times from different runs may not be "
            "comparable."
        )
    repeats = frame.duplicated(list(KEY)).sum()
    if repeats:
        yield (
            f"{counted(repeats, 'attempt')} came from more than one study. Rankings take the best "
            "of each."
        )
    for name, row in results.extras.items():
        if "status" in row:
            yield f"The side study {name} failed ({row['status']}): {row['reason']}."
