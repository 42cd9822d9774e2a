"""`gradmethods methods` and `gradmethods check`."""

import shutil

from helpers import DATA, ROOT

from gradmethods.cli import main
from gradmethods.methods.registry import make_method


def test_a_package_can_offer_a_method(tmp_path, monkeypatch, capsys):
    package = tmp_path / "theirs-1.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: theirs\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[gradmethods.methods]\ntheirs = theirs:Bad\n")
    shutil.copy(DATA / "misbehaving.py", tmp_path / "theirs.py")
    monkeypatch.syspath_prepend(tmp_path)
    assert make_method("theirs[how=lies]", 1e-3).how == "lies"
    assert main(["methods"]) == 0
    assert "theirs[tol=1e-06,how=prints" in capsys.readouterr().out


def test_check_passes_ours_and_fails_the_biased_example(capsys):
    assert main(["check", "backbp"]) == 0
    assert main(["check", f"{ROOT / 'examples/biased_method.py'}:LooseRerun"]) == 1
    assert "does not conform" in capsys.readouterr().out
