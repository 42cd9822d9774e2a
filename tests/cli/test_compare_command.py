"""`gradmethods compare`, and through it the runner, the sandbox and the measuring routine."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import psutil
import pytest
from helpers import DATA

import gradmethods as gm
from gradmethods.cli import compare, main
from gradmethods.methods.registry import CONTENDERS
from gradmethods.study.rows import ENVIRONMENT, key_of
from gradmethods.study.store import read_rows

BAD = f"{DATA / 'misbehaving.py'}:Bad"
TINY = ["--sizes", "3", "--strengths", "1", "--states", "2", "--entropies", "bethe"]

PATIENCE_SECONDS = 120  # enough to compile kernels on a busy machine
POLL_SECONDS = 0.05

# A process that a shell started in the background ignores SIGINT, and so would its children.
INTERRUPTIBLE_MAIN = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
import gradmethods.__main__
"""


@pytest.fixture
def without_report(monkeypatch):
    monkeypatch.setattr(compare, "write_report", lambda *_: None)


def tiny_comparison(out, *options):
    return ["compare", *TINY, *options, "--out", str(out)]


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(POLL_SECONDS)


def is_alive(process):
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def local_cluster(workers):
    distributed = pytest.importorskip("distributed")
    return distributed.LocalCluster(
        n_workers=workers, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    )


def test_a_model_file_gives_a_table_a_csv_and_a_page(tmp_path, capsys):
    model = tmp_path / "net.uai"
    out = tmp_path / "out"
    gm.write_model(gm.random_grid(3, 2), model)
    (tmp_path / "net.evid").write_text("1 0 1")
    assert main(["compare", str(model), "--entropies", "bethe", "--out", str(out)]) == 0

    printed = capsys.readouterr()
    assert "using the evidence in net.evid" in printed.err
    assert "[6/6]" in printed.err
    assert "cholesky[system=full]" in printed.out

    table = pd.read_csv(out / "results.csv")
    assert table.method.tolist() == list(CONTENDERS)
    assert (table.status == "ok").all()
    assert (table.error < 1e-5).all()
    assert (table.reference_error < 1e-7).all()
    assert table.marginal_error.between(1e-9, 0.1).all()
    assert table[[name for name in ENVIRONMENT if name != "commit"]].notna().all(axis=None)
    parts = table.setup_seconds + table.solve_seconds
    assert table.seconds.to_numpy() == pytest.approx(parts, rel=1e-4)
    assert "net.uai" in (out / "index.html").read_text()


def test_a_truncated_inference_and_counting_numbers_give_checked_rows(tmp_path):
    truncated = "truncated[inference=trw,rho=0.5,sweeps=2]"
    counting = "counting[factors=1,variables=0.5]"
    sweep = ["--sizes", "3", "--strengths", "1", "--states", "2"]
    assert (
        main(["compare", *sweep, "--inference", truncated, counting, "--out", str(tmp_path)]) == 0
    )

    table = pd.read_csv(tmp_path / "results.csv").set_index(["inference", "method"])
    assert table.status[truncated].to_dict() == dict.fromkeys(CONTENDERS, "declined") | {
        "unrolled": "ok"
    }
    assert table.status[counting].to_dict() == dict.fromkeys([*CONTENDERS, "unrolled"], "ok")
    assert "In 6 of the others, the method does not apply" in (tmp_path / "index.html").read_text()


@pytest.mark.usefixtures("without_report")
def test_every_kind_of_failure_is_a_row_and_the_sweep_goes_on(tmp_path):
    expected = {
        "hangs": "timeout",
        "crashes": "crashed",
        "hoards": "out-of-memory",
        "raises": "error",
        "lies": "inaccurate",
        "prints": "ok",
    }
    methods = [*(f"{BAD}[how={how}]" for how in expected), "backbp[max_iterations=1]"]
    limits = ["--time-limit", "4", "--memory-limit", "0.9"]
    assert main(tiny_comparison(tmp_path, "--methods", *methods, *limits)) == 0

    rows = read_rows(tmp_path)
    assert [row["status"] for row in rows] == [*expected.values(), "unconverged"]
    assert all(row["reason"] for row in rows if row["status"] != "ok")
    inaccurate = rows[list(expected).index("lies")]
    assert inaccurate["error"] == pytest.approx(0.01, rel=1e-2)
    assert inaccurate["seconds"] > 0


@pytest.mark.usefixtures("without_report")
def test_a_case_whose_inference_fails_gives_each_method_a_row(tmp_path):
    entropy = "bethe[max_iterations=1]"
    options = ["--entropies", entropy, "--methods", "backbp,symmlq"]
    assert main(tiny_comparison(tmp_path, *options)) == 0
    rows = read_rows(tmp_path)
    assert [row["status"] for row in rows] == ["ok", "ok", "unconverged", "unconverged"]
    for row in rows[2:]:
        assert row["inference"] == entropy
        assert row["reason"].startswith("before any method ran: ")


@pytest.mark.usefixtures("without_report")
@pytest.mark.parametrize("interruption", [signal.SIGKILL, signal.SIGINT], ids=["kill -9", "Ctrl-C"])
def test_the_same_command_resumes(interruption, tmp_path):
    gate = tmp_path / "gate"
    out = tmp_path / "out"
    methods = ["backbp", f"{BAD}[how=waits,gate={gate}]", "perturbation"]
    command = tiny_comparison(out, "--methods", *methods)
    in_new_process = [sys.executable, "-c", INTERRUPTIBLE_MAIN, *command]
    with subprocess.Popen(in_new_process, stderr=subprocess.PIPE) as process:
        wait_for(gate.with_suffix(".reached").exists)
        workers = psutil.Process(process.pid).children()
        assert main(command) == 2  # the folder is in use
        process.send_signal(interruption)
        assert b"Traceback" not in process.stderr.read()
    wait_for(lambda: not any(map(is_alive, workers)))

    (first,) = read_rows(out)
    with (out / "rows.jsonl").open("a") as file:
        file.write('{"instance": "cut off by the ki')
    gate.touch()
    assert main(command) == 0
    rows = read_rows(out)
    assert rows[0] == first
    assert len(rows) == len(set(map(key_of, rows))) == 3


@pytest.mark.usefixtures("without_report")
def test_a_cluster_finishes_the_sweep_although_a_worker_is_killed(tmp_path):
    gate = tmp_path / "gate"
    reached = gate.with_suffix(".reached")
    out = tmp_path / "out"
    options = ["--methods", "backbp", f"{BAD}[how=waits,gate={gate}]", "--seeds", "0,1,2"]
    with local_cluster(workers=2) as cluster, ThreadPoolExecutor(1) as pool:
        command = tiny_comparison(out, *options, "--scheduler", cluster.scheduler_address)
        running = pool.submit(main, command)
        try:
            wait_for(lambda: reached.exists() and reached.read_text())
            _, dask_worker = reached.read_text().split()
            os.kill(int(dask_worker), signal.SIGKILL)
        finally:
            gate.touch()
        assert running.result(PATIENCE_SECONDS) == 0

    rows = read_rows(out)
    outcomes = sorted((row["seed"], row["status"]) for row in rows)
    assert outcomes == [(seed, "ok") for seed in (0, 0, 1, 1, 2, 2)]
    inference_runs = {(row["seed"], row["inference_seconds"]) for row in rows}
    assert len(inference_runs) == 3  # a case's methods ran together


def test_a_cluster_without_workers_ends_the_sweep_with_an_error(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("gradmethods.extras._WORKER_TIMEOUT_SECONDS", 0.2)
    with local_cluster(workers=0) as cluster:
        assert main(tiny_comparison(tmp_path, "--scheduler", cluster.scheduler_address)) == 2
    assert "has had no worker for 0.2 seconds" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.uai"], "missing.uai: No such file"),
        (["bad.uai"], "bad.uai, line 1"),
        (["--methods", "backpb"], "did you mean backbp"),
        (["--methods", "cholesky[sistem=full]"], "no option 'sistem'"),
        (["--methods", "cholesky[system]"], "name[key=value"),
        (["--methods", "perturbation[sides=3]"], "sides must be one of"),
        (["--methods", "nowhere.py:Mine"], "cannot load"),
        (["--entropies", "trw[rho=2]"], "rho must be"),
        (["--entropies", "gibbs"], "a sampler has no fixed point"),
        (["--sizes", "0"], "sizes must be"),
        (["--sizes", "100000"], "over the limit"),
        (["--sizes", "big"], "whole numbers"),
        (["--tol", "2"], "between 0 and 1"),
        (["--losses", "surrogate"], "choose from"),
        (["--config", "bad.uai"], "bad.uai"),
        (["--unknown"], "unrecognized"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(
    arguments, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.uai").write_text("MARKOV 2 2")
    with pytest.raises(SystemExit) as caught:
        sys.exit(main(["compare", *arguments, "--out", "out"]))
    (line,) = capsys.readouterr().err.splitlines()
    assert caught.value.code == 2
    assert message in line
    assert not (tmp_path / "out").exists()
