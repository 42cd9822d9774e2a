"""Reading and writing model files and evidence."""

import gzip
import lzma
import re

import numpy as np
import pytest
from helpers import DATA, SHARED, needs_shared, public_model
from hypothesis import given
from hypothesis import strategies as st

import gradmethods as gm
from gradmethods.formats import tokens
from gradmethods.formats.read import evidence_beside

UAI = (
    "MARKOV\n3\n2 3 2\n4\n1 0\n2 1 0\n1 0\n2 1 0\n\n"
    "2\n1 2\n6\n1 2 3\n4 5 0\n2\n3 1\n6\n1 1 1 1 1 2\n"
)
FG = "2\n\n2\n7 3\n2 3\n3\n0 1\n1 2\n4 5\n\n1\n7\n2\n2\n0 3\n1 4\n"


def as_bytes(text):
    return text if isinstance(text, bytes) else text.encode()


def read(folder, text, name="model.uai", evidence=None):
    (folder / name).write_bytes(as_bytes(text))
    if evidence is None:
        return gm.read_model(folder / name)
    (folder / "e.evid").write_text(evidence)
    return gm.read_model(folder / name, folder / "e.evid")


def test_uai_adds_up_unaries_and_keeps_repeated_scopes(tmp_path):
    model = read(tmp_path, UAI)
    assert model.graph.scopes == [(1, 0), (1, 0)]
    assert np.allclose(
        np.exp(model.theta), [3, 2, 1, 1, 1, 1, 1, 1, 2, 3, 4, 5, 0, 1, 1, 1, 1, 1, 2]
    )
    assert model.theta[12] == -np.inf


def test_fg_has_the_first_variable_fastest_and_labels_with_gaps(tmp_path):
    model = read(tmp_path, FG, "model.fg")
    assert model.graph.cardinalities.tolist() == [3, 2]
    assert model.graph.scopes == [(1, 0)]
    assert np.allclose(np.exp(model.graph.factor_view(model.theta, 0)), [[1, 0, 5], [2, 0, 0]])
    assert np.allclose(np.exp(model.graph.variable_view(model.theta, 1)), [3, 4])


VARIANTS = {
    "byte-order mark": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr with a comment": lambda text: "# note\r" + text.replace("\n", "\r"),
    "lower case": str.lower,
    "hash comments": lambda text: "# 3 4\n" + text.replace("\n", " # 1 2\n"),
    "c comments": lambda text: "c made by a tool\n" + text.replace("\n\n", "\nc 1 2\nc\nc-----\n"),
    "latin-1 comment": lambda text: b"# caf\xe9\n" + text.encode(),
    "one line": lambda text: "\t".join(text.split()),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("text", "name"), [(UAI, "m.uai"), (FG, "m.fg")], ids=["uai", "fg"])
def test_files_as_people_save_them(tmp_path, variant, text, name):
    clean = read(tmp_path, text, name)
    changed = as_bytes(VARIANTS[variant](text))
    for model in (
        read(tmp_path, changed, name.upper()),
        read(tmp_path, gzip.compress(changed, mtime=0), f"{name}.gz"),
    ):
        assert model.graph.same_structure(clean.graph)
        assert np.array_equal(model.theta, clean.theta)


@pytest.mark.parametrize(
    ("evidence", "observed"),
    [
        ("1 1 2", {1: 2}),
        ("1\n1 1 2", {1: 2}),
        ("1\n2 0 1 2 0", {0: 1, 2: 0}),
        ("0\n2 0", {}),
        ("1\n0", {}),
        ("", {}),
    ],
)
def test_evidence_in_both_forms(tmp_path, evidence, observed):
    expected = read(tmp_path, UAI).theta.copy()
    for variable, state in observed.items():
        entries = read(tmp_path, UAI).graph.variable_view(expected, variable)
        entries[np.arange(len(entries)) != state] = -np.inf
    assert np.array_equal(read(tmp_path, UAI, evidence=evidence).theta, expected)


@pytest.mark.parametrize(
    ("evidence", "message"),
    [
        ("2 0 1", "ends before"),
        ("1 9 0", "variable 9"),
        ("1 0 2", "state 2"),
        ("2 0 1 0 0", "variable 0 is observed in state 1 and in state 0"),
        ("2\n1 0 1\n1 0 0", "only one sample"),
    ],
)
def test_bad_evidence_is_named(tmp_path, evidence, message):
    with pytest.raises(gm.InvalidModelError, match=rf"e\.evid.*{message}"):
        read(tmp_path, UAI, evidence=evidence)


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ("", "m.uai", "is empty"),
        (FG, "m.uai", "should start with MARKOV or BAYES"),
        (UAI[:-6], "m.uai", "line 18: the file ends after 3 of its 4 tables"),
        (UAI.replace("4 5 0", "4 x 0"), "m.uai", "line 14: 'x' is not a number"),
        (UAI.replace("4 5 0", "4 0,5 0"), "m.uai", "line 14: '0,5' is not a number"),
        (UAI.replace("4 5 0", "4 -5 0"), "m.uai", "line 14: .*not negative"),
        (UAI.replace("4 5 0", "4 nan 0"), "m.uai", "line 14: .*finite"),
        (UAI.replace("4 5 0", "4 1e999 0"), "m.uai", "line 14: .*finite"),
        (UAI.replace("4 5 0", "4 1e-999 0"), "m.uai", "line 14: 1e-999 is too small"),
        (
            UAI.replace("6\n1 2 3", "5\n1 2 3"),
            "m.uai",
            "line 12: table 1 declares 5 entries, but its scope has 6",
        ),
        (UAI.replace("2 1 0\n1", "2 1 3\n1"), "m.uai", "line 6: .*has variable 3"),
        (UAI.replace("2 1 0\n1", "2 1 1\n1"), "m.uai", "line 6: .*variable 1 twice"),
        (UAI.replace("2 3 2", "2 0 2"), "m.uai", "line 3: .*from 1 up"),
        (UAI + "2\n1 1\n", "m.uai", "line 19: 3 more numbers follow"),
        ("MARKOV 99999999999 2 2", "m.uai", "ends before the cardinalities"),
        ("MARKOV 1 2 99999999999 1 0", "m.uai", "ends after 1 of its 99999999999 scopes"),
        ("MARKOV 2 999999 999999 1 2 0 1 1 1", "m.uai", "over the limit"),
        ("1 2 0 1 999999 999999 0", "m.fg", "over the limit"),
        ("99999999999 1 0 2 0", "m.fg", "ends after 1 of its"),
        (FG.replace("4 5", "6 5"), "m.fg", "line 9: index 6 is past the end"),
        (FG.replace("4 5", "1 5"), "m.fg", "lists index 1 twice"),
        (
            FG.replace("7\n2\n2", "7\n3\n2"),
            "m.fg",
            "line 13: variable 7 has 3 states here, but 2 earlier",
        ),
        (UAI.encode("utf-16"), "m.uai", "not UTF-8"),
        (gzip.compress(UAI.encode(), mtime=0)[:-9], "m.uai.gz", "cannot decompress"),
        (UAI, "m.txt", "must end in .uai or .fg"),
    ],
)
def test_a_bad_file_gets_its_name_the_place_and_the_cause(tmp_path, text, name, message):
    with pytest.raises(gm.InvalidModelError, match=f"{re.escape(name)}.*{message}"):
        read(tmp_path, text, name)


def test_a_file_that_inflates_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tokens, "MAX_FILE_SIZE", 1000)
    with pytest.raises(gm.InvalidModelError, match="over the limit"):
        read(tmp_path, gzip.compress(b" " * 2000), "m.uai.gz")


WORDS = st.sampled_from(
    ["", "0", "1", "2", "3", "7", "-1", "0.5", "1e9", "1e300", "nan", "inf", "x", "#", "1 1", "٣"]
)


@pytest.mark.parametrize(("text", "name"), [(UAI, "m.uai"), (FG, "m.fg")], ids=["uai", "fg"])
@given(
    edits=st.lists(st.tuples(st.integers(0, 99), WORDS), min_size=1, max_size=3),
    kept=st.integers(0, 99),
)
def test_fuzzed_files_load_or_are_refused(tmp_path_factory, text, name, edits, kept):
    words = text.split()
    for place, word in edits:
        words[place % len(words)] = word
    try:
        outcome = read(tmp_path_factory.mktemp("fuzz"), "\n".join(words[:kept]), name)
    except gm.InvalidModelError as error:
        outcome = str(error)
    if isinstance(outcome, str):
        assert name in outcome
    else:
        assert not np.isnan(outcome.theta).any()


@given(seed=st.integers(0, 1000), name=st.sampled_from(["m.uai", "m.uai.gz"]))
def test_writing_round_trips(tmp_path_factory, seed, name):
    graph = gm.random_factor_graph(5, 4, seed=seed)
    model = gm.random_model(graph, strength=700, seed=seed).with_evidence({0: 1})
    path = tmp_path_factory.mktemp("written") / name
    gm.write_model(model, path)
    assert gm.read_model(path).graph.scopes == model.graph.scopes
    assert np.allclose(gm.read_model(path).theta, model.theta, rtol=0, atol=1e-12)


@pytest.mark.parametrize(("value", "becomes"), [(710, "inf"), (-720, "0")])
def test_writing_refuses_what_the_format_would_lose(tmp_path, value, becomes):
    path = tmp_path / "m.uai"
    path.write_text("before")
    with pytest.raises(gm.InvalidModelError, match=f"state 1 of variable 0.*become {becomes}"):
        gm.write_model(gm.Model(gm.FactorGraph([2]), [0, value]), path)
    assert path.read_text() == "before"


def test_evidence_is_found_under_either_name(tmp_path):
    assert evidence_beside(tmp_path / "x.uai") is None
    for name in ("x.evid", "x.uai.evid"):
        (tmp_path / name).touch()
        assert evidence_beside(tmp_path / "x.uai") == tmp_path / name
        assert evidence_beside(tmp_path / "x.uai.gz") == tmp_path / name


@needs_shared
@pytest.mark.parametrize(
    ("name", "variables", "observed"),
    [
        ("relational_3.uai", 1000, 7),
        ("simple5.uai", 6, 0),
        ("bn.uai", 12, 0),
        ("ChestClinic.uai", 8, 1),
    ],
)
def test_public_files_with_quirks(name, variables, observed):
    model = public_model(name)
    assert model.graph.n_variables == variables
    assert np.isinf(model.graph.variables_view(model.theta)).any(axis=1).sum() == observed


@needs_shared
def test_libdai_published_marginals():
    model = gm.read_model(SHARED / "models/libdai/testfast.fg")
    for inference, published in (
        (gm.Exact(), [0.3500, 0.2800, 0.2408]),
        (gm.Bethe(), [0.3486, 0.2718, 0.2497]),
    ):
        found = model.graph.variables_view(gm.infer(model, inference).marginals)[[0, 8, 14], 0]
        assert np.allclose(found, published, rtol=0, atol=5e-5)


def bayes(*tables):
    """A network of unconnected families, with tables as (*parents, child) arrays."""
    states = [count for table in tables for count in np.shape(table)]
    lines = [["BAYES", len(states)], states, [len(tables)]]
    variables = iter(range(len(states)))
    lines += [[np.ndim(table), *(next(variables) for _ in np.shape(table))] for table in tables]
    lines += [[np.size(table), *np.ravel(table)] for table in tables]
    return "\n".join(" ".join(map(str, line)) for line in lines)


def child_slowest(table):
    """As pgmpy 1.1 writes it: with all axes reversed, under the same scope."""
    return np.transpose(table).reshape(np.shape(table))


ROOT_TABLE = [0.9, 0.1]
CONDITIONAL = [[0.8, 0.2], [0.4, 0.6]]
BOTH_WAYS = [[0.7, 0.3], [0.3, 0.7]]
UNNORMALISED = [[0.8, 0], [0.4, 0]]


def test_a_child_slowest_file_is_refused_and_the_remedy_works(tmp_path):
    text = (DATA / "child-slowest.uai").read_text()
    with pytest.raises(gm.InvalidModelError, match=r"line 11: table 1 .*pgmpy.*reverse .*MARKOV"):
        read(tmp_path, text)
    mended = read(tmp_path, text.replace("BAYES", "MARKOV").replace("2 0 1", "2 1 0"))
    assert gm.infer(mended, gm.Exact()).marginals[2] == pytest.approx(0.76)


@pytest.mark.parametrize("decimals", [1, 2, 4, 17])
@pytest.mark.parametrize("parents", [(5,), (3, 4), (2, 4, 3)])
@pytest.mark.parametrize("states", [2, 3, 7])
def test_the_order_is_told_through_rounding(tmp_path, states, parents, decimals):
    table = np.random.default_rng(0).dirichlet(np.ones(states), parents).round(decimals)
    assert np.allclose(np.exp(read(tmp_path, bayes(table)).theta[-table.size :]), table.ravel())
    with pytest.raises(gm.InvalidModelError, match="child running slowest"):
        read(tmp_path, bayes(ROOT_TABLE, BOTH_WAYS, BOTH_WAYS, child_slowest(table)))


@pytest.mark.parametrize(
    "tables",
    [
        [child_slowest([[0.999, 0.001], [0.002, 0.998]])],
        [child_slowest(CONDITIONAL), UNNORMALISED, [3, 4], [5, 6]],
    ],
    ids=["rare events", "beside unnormalised tables"],
)
def test_other_child_slowest_files_are_refused(tmp_path, tables):
    with pytest.raises(gm.InvalidModelError, match="child running slowest"):
        read(tmp_path, bayes(*tables))


@pytest.mark.parametrize(
    "tables",
    [
        [BOTH_WAYS],
        [np.full((3, 3), 0.333)],
        [UNNORMALISED],
        [np.full((2, 2), 1e308)],
        [CONDITIONAL, [[1, 1], [0, 0]]],
        [UNNORMALISED, UNNORMALISED, [[1, 1], [0, 0]]],
    ],
)
def test_other_bayes_tables_are_taken_as_they_are(tmp_path, tables):
    model = read(tmp_path, bayes(ROOT_TABLE, *tables))
    entries = np.concatenate([np.ravel(table) for table in tables])
    assert np.allclose(np.exp(model.theta[model.graph.node_size :]), entries)


@needs_shared
def test_every_public_file_reads(tmp_path):
    pedigree = lzma.decompress((SHARED / "faults/pedigree9.uai.xz").read_bytes())
    assert read(tmp_path, pedigree).graph.n_variables == 1118
    for path in [*SHARED.glob("models/*/*.uai"), *SHARED.glob("suite/*.uai")]:
        graph = gm.read_model(path, evidence_beside(path)).graph
        answer = path.with_suffix(".uai.MAR")
        if answer.exists():
            assert len(gm.read_marginals(answer)) == graph.node_size
