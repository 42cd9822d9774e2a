"""A fit on a Dask cluster, also while its workers come and go."""

import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import gradmethods as gm
from gradmethods import extras
from gradmethods.learning import cluster as on_cluster
from gradmethods.learning import training
from gradmethods.learning.images import add_noise, generate_images

distributed = pytest.importorskip("distributed")

RNG = np.random.default_rng(0)
Y = generate_images(11, (8, 10), RNG)
X = [add_noise(y, RNG, exponent=2.5) for y in Y]
PATIENCE = 120  # seconds, after which a test counts as hung


def start(workers, processes=False):
    return distributed.LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        processes=processes,
        protocol="tcp",
        host="127.0.0.1",
        dashboard_address=None,
    )


def crf(cluster=None, **options):
    scheduler = None if cluster is None else cluster.scheduler_address
    return gm.CRF(ridge=1e-2, scheduler=scheduler, **options)


def assert_same_fit(remote, local):
    assert remote.converged_
    assert np.allclose(remote.weights_.flat(), local.weights_.flat(), rtol=0, atol=1e-3)
    assert remote.loss_ == pytest.approx(local.loss_, abs=1e-7)


def retire(cluster, count):
    with distributed.Client(cluster, set_as_default=False) as client:
        assert len(client.retire_workers(list(client.nthreads())[:count])) == count


def retire_one(cluster):
    retire(cluster, 1)


def close_all(cluster):
    cluster.scale(0)
    cluster.sync(cluster._correct_state)


def replace_all(cluster):
    close_all(cluster)
    cluster.scale(2)


def disturb(monkeypatch, name, action):
    """Run `action` before the fifth call of a method of the mapper."""
    method = getattr(on_cluster.ClusterMapper, name)
    calls = []

    def disturbed(*arguments):
        calls.append(None)
        if len(calls) == 5:
            action()
        return method(*arguments)

    monkeypatch.setattr(on_cluster.ClusterMapper, name, disturbed)
    return calls


def test_a_cluster_gives_the_same_weights_as_threads(monkeypatch):
    monkeypatch.setattr(training, "_PILOT_LABELS_PER_WEIGHT", 1)
    with start(2) as cluster:
        remote = crf(cluster).fit(X, Y)
    assert np.array_equal(remote.weights_.flat(), crf().fit(X, Y).weights_.flat())


@pytest.mark.parametrize("moment", ["__call__", "_run"], ids=["between passes", "in a pass"])
@pytest.mark.parametrize("change", [retire_one, replace_all])
def test_a_fit_goes_on_when_the_workers_change(monkeypatch, moment, change):
    with ThreadPoolExecutor(1) as pool, start(2) as cluster:
        calls = disturb(monkeypatch, moment, lambda: change(cluster))
        remote = pool.submit(crf(cluster).fit, X, Y).result(PATIENCE)
    assert len(calls) > 5
    assert_same_fit(remote, crf().fit(X, Y))


def test_em_goes_on_when_the_workers_lose_its_e_step(monkeypatch):
    labels = [np.where(np.eye(8, 10), -1, y) for y in Y]
    options = {"loss": "surrogate", "optimizer": "em"}
    with start(2) as cluster:
        disturb(monkeypatch, "_run", lambda: replace_all(cluster))
        remote = crf(cluster, **options).fit(X, labels)
    assert_same_fit(remote, crf(**options).fit(X, labels))


def test_a_fit_goes_on_when_a_worker_is_killed(monkeypatch, tmp_path):
    trigger = tmp_path / "trigger"

    def likelihood(*arguments):
        try:
            trigger.unlink()
        except FileNotFoundError:
            return gm.losses.Likelihood()(*arguments)
        os._exit(1)

    disturb(monkeypatch, "_run", trigger.touch)
    with start(1, processes=True) as cluster:
        first = set(cluster.scheduler.workers)
        remote = crf(cluster, loss=likelihood).fit(X, Y)
        assert first.isdisjoint(cluster.scheduler.workers)
    assert_same_fit(remote, crf().fit(X, Y))


def test_an_example_that_kills_every_worker_ends_the_fit(monkeypatch):
    monkeypatch.setattr(on_cluster, "_MAX_ATTEMPTS", 1)
    expected = pytest.raises(gm.GradMethodsError, match="lost a worker in each of 1 attempts")
    with start(1, processes=True) as cluster, expected:
        crf(cluster, loss=lambda *_: os._exit(1)).fit(X, Y)


@pytest.mark.parametrize("workers", [0, 2], ids=["from the start", "in a pass"])
def test_a_cluster_without_workers_ends_the_fit(monkeypatch, workers):
    monkeypatch.setattr(extras, "_WORKER_TIMEOUT_SECONDS", 0.2)
    with start(workers) as cluster:
        disturb(monkeypatch, "_run", lambda: close_all(cluster))
        with pytest.raises(gm.GradMethodsError, match=r"has had no worker for 0\.2 seconds"):
            crf(cluster).fit(X, Y)


def test_an_error_on_a_worker_reaches_the_caller():
    def broken(*_):
        raise FileNotFoundError("the loss's own file")

    with start(1) as cluster, pytest.raises(FileNotFoundError, match="the loss's own file"):
        crf(cluster, loss=broken).fit(X, Y)


def test_shards_are_balanced_by_their_edges_although_those_share_a_table():
    """The first example has as many edges as the other three together, and θ does not show it."""
    pairs = np.transpose(np.triu_indices(30, 1))
    graphs = [
        gm.FactorGraph([2] * 30, pairs[:count], gm.Shared()) for count in (300, 100, 100, 100)
    ]
    terms = [SimpleNamespace(index=0, objective=SimpleNamespace(graph=graph)) for graph in graphs]
    shards = on_cluster._split(terms, 2)
    assert [len(shard.map(lambda *_: None, None, 1)) for shard in shards] == [1, 3]
