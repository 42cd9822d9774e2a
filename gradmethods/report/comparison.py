"""The report of a comparison of gradient methods."""

from pathlib import Path

from gradmethods.report import accuracy_figures, sweep_figures
from gradmethods.report.findings import findings, other_tables, time_table
from gradmethods.report.pages import write_csv, write_pages
from gradmethods.report.results import Results
from gradmethods.report.style import Styles, house_style
from gradmethods.study.rows import COLUMNS

_FIGURES = (
    sweep_figures.time_figure,
    sweep_figures.instance_figure,
    sweep_figures.winner_figure,
    accuracy_figures.work_precision_figure,
    accuracy_figures.profile_figure,
    sweep_figures.memory_figure,
    accuracy_figures.agreement_figure,
    accuracy_figures.step_figure,
    accuracy_figures.bias_figure,
)


def write_comparison(results: Results, folder: Path) -> None:
    """Draws each figure that the data allow."""
    folder.mkdir(parents=True, exist_ok=True)
    write_csv(folder / "results.csv", results.frame[list(COLUMNS)])
    with house_style():
        styles = Styles(results.methods)
        plots = [plot for draw in _FIGURES if (plot := draw(results, styles))]
        tables = [time_table(results), *other_tables(results)]
        write_pages(folder, "Gradient methods compared", findings(results), tables, plots)
