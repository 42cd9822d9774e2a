"""A study's files."""

import json

import pytest
from helpers import DATA

import gradmethods as gm
from gradmethods.study.config import Config
from gradmethods.study.options import make_config
from gradmethods.study.rows import key_of
from gradmethods.study.store import open_store, read_header, read_rows

FROZEN = DATA / "study-v1"


def open_and_close(folder, config):
    with open_store(folder, config.identity()):
        pass


def test_another_configuration_is_never_mixed_in(tmp_path):
    path = tmp_path / "net.uai"
    out = tmp_path / "out"
    gm.write_model(gm.random_grid(2), path)
    open_and_close(out, Config(models=(str(path),)))
    with pytest.raises(ValueError, match="other seeds"):
        open_and_close(out, Config(models=(str(path),), seeds=(1,)))

    gm.write_model(gm.random_grid(2, seed=1), path)
    with pytest.raises(ValueError, match="other file contents"):
        open_and_close(out, Config(models=(str(path),)))

    (tmp_path / "results.csv").write_text("somebody's data")
    with pytest.raises(ValueError, match="would overwrite"):
        open_and_close(tmp_path, Config())


def test_the_frozen_study_of_format_1_opens_and_a_newer_one_does_not(tmp_path):
    rows = read_rows(FROZEN)
    assert len(rows) == len((FROZEN / "rows.jsonl").read_text().splitlines()) > 0
    assert {"ok", "declined", "inaccurate"} <= {row.get("status") for row in rows}
    header = json.loads((FROZEN / "study.json").read_text())
    (tmp_path / "study.json").write_text(json.dumps(header | {"version": 2}))
    with pytest.raises(ValueError, match="upgrade"):
        read_rows(tmp_path)


def test_the_frozen_studys_options_still_give_its_header_and_its_attempts(tmp_path, monkeypatch):
    """Both are needed to resume it. Another method stands in for the file that it ran."""
    method = tmp_path / "examples" / "truncated_method.py"
    method.parent.mkdir()
    method.write_text("from gradmethods import BackBP as Truncated\n")
    monkeypatch.chdir(tmp_path)
    stored = read_header(FROZEN)["config"]
    del stored["file contents"]
    config = make_config({name: value for name, value in stored.items() if value is not None})

    identity = json.loads(json.dumps(config.identity()))
    del identity["file contents"]
    assert identity == stored
    stored_keys = [key_of(row) for row in read_rows(FROZEN) if "extra" not in row]
    assert [key_of(attempt.columns()) for attempt in config.attempts()] == stored_keys
