"""From a user's options to the attempts of a comparison."""

import dataclasses
import shutil

import pytest
from helpers import DATA

from gradmethods.study.config import Config
from gradmethods.study.options import PRESETS, make_config, read_toml

SWEEP = """\
sizes = [4, 8]
strengths = 1
time-limit = 5
methods = ["misbehaving.py:Bad[how=lies]"]
"""


def test_a_toml_file_is_the_same_as_flags(tmp_path):
    shutil.copy(DATA / "misbehaving.py", tmp_path)
    (tmp_path / "sweep.toml").write_text(SWEEP, encoding="utf-8-sig", newline="\r\n")
    expected = Config(
        sizes=(4, 8),
        strengths=(1.0,),
        time_limit=5.0,
        methods=(f"{tmp_path}/misbehaving.py:Bad[how=lies]",),
    )
    assert make_config(read_toml(tmp_path / "sweep.toml")) == expected


def test_the_paper_preset_is_the_papers_sweep():
    config = make_config(PRESETS["paper"])
    cases = {(c.instance.size, c.instance.strength, c.inference) for c in config.cases()}
    cells = [(8, 1), (128, 1), (512, 1), (32, 0.5), (32, 1), (32, 2), (32, 4)]
    entropies = ["bethe", "trw[rho=0.49]"]
    assert cases == {(*cell, entropy) for cell in cells for entropy in entropies}


def test_unrolled_joins_in_under_truncated_inference_unless_methods_are_named():
    truncated = {"entropies": ["bethe", "truncated[inference=trw,rho=0.5,sweeps=2]"]}
    assert make_config({}).methods == Config.methods
    assert make_config(truncated).methods == (*Config.methods, "unrolled")
    assert "unrolled" in make_config(truncated, PRESETS["accuracy"]).methods
    assert make_config(truncated | {"methods": "auto"}).methods == ("auto",)


def test_a_method_with_its_own_tolerance_runs_once():
    methods = ["backbp", "symmlq[tol=0.1]"]
    one_case = {"sizes": 4, "strengths": 1, "entropies": "bethe"}
    config = make_config(one_case | {"methods": methods, "tolerances": [1e-3, 1e-6]})
    attempts = [(attempt.method, attempt.tol) for attempt in config.attempts()]
    assert attempts == [("backbp", 1e-3), ("symmlq[tol=0.1]", 0.1), ("backbp", 1e-6)]


@pytest.mark.parametrize("option", [field.name for field in dataclasses.fields(Config)])
def test_every_option_refuses_a_value_of_the_wrong_type(option):
    with pytest.raises(ValueError, match=f"{option} must be"):
        make_config({option: {"a": "table"}})
