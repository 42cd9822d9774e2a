"""`gradmethods compare`."""

import argparse
import dataclasses
import functools
from collections.abc import Iterable
from pathlib import Path

from gradmethods.cli.report import write_report
from gradmethods.cli.terminal import AddParser, ListOption, note
from gradmethods.formats.read import read_model
from gradmethods.report.text import duration, scientific
from gradmethods.study.cases import BASE_SIZE, BASE_STRENGTH, LOSS_NAMES
from gradmethods.study.config import Config
from gradmethods.study.options import PRESETS, make_config, read_toml
from gradmethods.study.rows import Row


def register(add_parser: AddParser) -> None:
    parser = add_parser(
        "compare",
        help="time gradient methods on the same models, check their answers and write a report",
        description=(
            "Time gradient methods on the same models at the same requested error, and check each "
            "answer against a reference. The command prints a table of times, and writes a report "
            "to DIR/index.html. If it is interrupted, run it again with the same options to resume."
        ),
    )
    parser.set_defaults(
        run=compare, after_interrupt="; finished rows are stored, and the same command resumes"
    )
    _add_inputs_and_outputs(parser)
    _add_sweep_options(parser)
    _add_limits(parser)


def _add_inputs_and_outputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models",
        nargs="*",
        metavar="MODEL",
        help="model files in UAI (.uai) or libDAI (.fg) format; without any, grids are generated",
    )
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="the folder for the results and the report",
    )
    parser.add_argument(
        "--evidence",
        metavar="FILE",
        help="the evidence file for a single model, or 'none' to use no evidence (default: the "
        ".evid file beside each model, if there is one)",
    )
    parser.add_argument(
        "--preset",
        choices=list(PRESETS),
        help="start from a ready-made sweep: 'paper' repeats the paper's timings, and 'accuracy' "
        "varies the tolerance too; any other option overrides it",
    )
    parser.add_argument(
        "--config",
        type=Path,
        metavar="TOML",
        help="read options from this file; those on the command line override it",
    )


def _add_sweep_options(parser: argparse.ArgumentParser) -> None:
    sweep = parser.add_argument_group(
        "what to compare",
        "Separate several values with commas or spaces, as in --sizes 8,16. Options of a method or "
        "an entropy follow its name in brackets, in quotes: 'perturbation[sides=4]'.",
    )
    add_list = functools.partial(sweep.add_argument, action=ListOption)
    add_list(
        "--methods",
        metavar="METHOD",
        help="the gradient methods: names that 'gradmethods methods' lists, or path.py:Class for "
        f"one of your own (default: {', '.join(Config.methods)}, and unrolled too where an "
        "inference is truncated)",
    )
    add_list(
        "--entropies",
        "--inference",
        metavar="ENTROPY",
        help="the kinds of inference: bethe, trw, meanfield, exact, "
        "'counting[factors=1,variables=0.5]', or 'truncated[inference=trw,rho=0.5,sweeps=10]' "
        "(default: bethe, and trw for files or trw[rho=0.49] for generated models)",
    )
    add_list(
        "--families",
        metavar="FAMILY",
        help="the models to generate: grids with mixed, attractive or frustrated couplings, or "
        "regular random graphs (default: mixed, unless you give model files)",
    )
    add_list(
        "--sizes",
        item_type=int,
        metavar="N",
        help="the sizes of generated models, which have N×N variables "
        f"(default: {_numbers(Config.sizes)})",
    )
    add_list(
        "--strengths",
        item_type=float,
        metavar="S",
        help=f"how strongly their variables interact (default: {_numbers(Config.strengths)})",
    )
    sweep.add_argument(
        "--cross",
        action="store_const",
        const=True,
        help="run every size at every strength; without this, sizes vary at the strength nearest "
        f"{BASE_STRENGTH:g}, and strengths at the size nearest {BASE_SIZE}",
    )
    add_list(
        "--states",
        item_type=int,
        metavar="K",
        help=f"how many states each generated variable has (default: {_numbers(Config.states)})",
    )
    add_list(
        "--losses",
        metavar="LOSS",
        help=f"the losses to differentiate, from {', '.join(LOSS_NAMES)} "
        f"(default: {', '.join(Config.losses)})",
    )
    add_list(
        "--tolerances",
        "--tol",
        item_type=float,
        metavar="TOL",
        help="the relative errors in the gradient that each method is asked for "
        f"(default: {_numbers(Config.tolerances)})",
    )
    add_list(
        "--seeds",
        item_type=int,
        metavar="SEED",
        help="repeat everything with a model and a loss drawn from each of these seeds "
        f"(default: {_numbers(Config.seeds)})",
    )
    add_list(
        "--extras",
        metavar="STUDY",
        help="add side studies: 'steps' plots the error of perturbation against its step size, and "
        "'bias' sets the bias of each entropy against the noise of a sampler",
    )


def _add_limits(parser: argparse.ArgumentParser) -> None:
    limits = parser.add_argument_group(
        "how to run it",
        "A run that goes over a limit is recorded as a failure, and the comparison goes on.",
    )
    limits.add_argument(
        "--time-limit",
        type=float,
        metavar="SECONDS",
        help=f"how long one run of one method may take (default: {Config.time_limit:g})",
    )
    limits.add_argument(
        "--memory-limit",
        type=float,
        metavar="GB",
        help="how much memory the process that runs the methods may use "
        f"(default: {Config.memory_limit:g})",
    )
    limits.add_argument(
        "--scheduler",
        metavar="ADDRESS",
        help="run on the Dask cluster whose scheduler has this address, not on this machine",
    )


def _numbers(values: Iterable[float]) -> str:
    return ",".join(f"{value:g}" for value in values)


def compare(options: argparse.Namespace) -> int:
    from gradmethods.study.runner import count_rows, run_study
    from gradmethods.study.store import open_store

    config = _config_from(options)
    _check_model_files(config)
    with open_store(options.out, config.identity()) as store:
        total = count_rows(config)
        if store.rows:
            note(f"resuming, with {len(store.rows)} of {total} rows stored")
        else:
            note(f"{total} attempts to run")
        for row in run_study(config, store, options.scheduler):
            note(f"[{len(store.rows)}/{total}] {_describe_row(row)}")
        write_report(store.rows, options.out)
    return 0


def _config_from(options: argparse.Namespace) -> Config:
    """Flags override the TOML file, which overrides the preset."""
    preset = PRESETS.get(options.preset, {})
    from_file = read_toml(options.config) if options.config else {}
    flags = {field.name: getattr(options, field.name) for field in dataclasses.fields(Config)}
    flags["models"] = options.models or None  # argparse gives [] where there are none
    given = {name: value for name, value in flags.items() if value is not None}
    return make_config(from_file | given, preset)


def _check_model_files(config: Config) -> None:
    """Reads each one, so that a bad file stops the command before anything is written."""
    for path, instance in zip(config.models, config.file_instances(), strict=True):
        read_model(path, instance.evidence)
        if instance.evidence:
            note(f"{instance.name}: using the evidence in {Path(instance.evidence).name}")


def _describe_row(row: Row) -> str:
    if "extra" in row:
        return f"side study {row['extra']}: {row.get('status', 'ok')}"
    attempt = f"{row['instance']}, {row['inference']}, {row['method']}, tol {row['tol']:g}"
    if "error" in row:
        detail = f"{duration(row['seconds'])}, error {scientific(row['error'])}"
    else:
        detail = row["reason"]
    return f"{attempt}: {row['status']}, {detail}"
