"""Sparse direct solvers: CHOLMOD where scikit-sparse is installed, and SciPy's SuperLU."""

import contextlib
import functools
import importlib.util
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeAlias

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
import threadpoolctl

from gradmethods.arrays import Floats, Integers
from gradmethods.errors import NotApplicableError

Factoriser: TypeAlias = Literal["cholmod", "superlu"]
Solve: TypeAlias = Callable[[Floats], Floats]

_DISSECTION_SIZE = 10_000
_NO_PIVOTING = {"diag_pivot_thresh": 0.0, "options": {"SymmetricMode": True}}


@functools.cache
def _has_cholmod() -> bool:
    return importlib.util.find_spec("sksparse") is not None


def choose_factoriser(wanted: Factoriser | Literal["auto"]) -> Factoriser:
    if wanted == "cholmod" and not _has_cholmod():
        raise NotApplicableError("CHOLMOD is missing: install the cholmod extra, or use factoriser='superlu'")
    return wanted if wanted != "auto" else "cholmod" if _has_cholmod() else "superlu"


def _cholmod() -> Any:
    return importlib.import_module("sksparse.cholmod")


@functools.cache
def _openmp_runtimes() -> list[Any]:
    _cholmod()
    return [each.dynlib for each in threadpoolctl.ThreadpoolController().select(user_api="openmp").lib_controllers]


@contextlib.contextmanager
def _without_openmp() -> Iterator[None]:
    """CHOLMOD asks OpenMP for four threads whatever the cores, and they fight with those of BLAS. On two
    cores that doubles its time; after a fork it hangs. With no active levels allowed, OpenMP runs serially."""
    previous = [(runtime, runtime.omp_get_max_active_levels()) for runtime in _openmp_runtimes()]
    for runtime, _ in previous:
        runtime.omp_set_max_active_levels(0)
    try:
        yield
    finally:
        for runtime, levels in previous:
            runtime.omp_set_max_active_levels(levels)


def fill_reducing_order(lower: scipy.sparse.csc_matrix, factoriser: Factoriser) -> Integers:
    """An elimination order for the symmetric pattern whose strict lower triangle is given."""
    pattern = lower + scipy.sparse.identity(lower.shape[0], format="csc")
    if factoriser == "cholmod":
        # On large grids, nested dissection saves more in one factorisation than it costs.
        method = "metis" if lower.shape[0] > _DISSECTION_SIZE else "amd"
        try:
            symbolic = _cholmod().analyze(pattern, mode="simplicial", ordering_method=method)
        except _cholmod().CholmodNotInstalledError:  # METIS is an optional part of SuiteSparse
            symbolic = _cholmod().analyze(pattern, mode="simplicial", ordering_method="amd")
        return np.array(symbolic.P(), np.int64)
    # SciPy gives out SuperLU's ordering only with a factorisation, so ask for one that drops all fill.
    dominant = (pattern + lower.T).tocsc()
    dominant.setdiag(2.0 * np.diff(dominant.indptr))
    ilu = scipy.sparse.linalg.spilu(dominant, 1.0, 1.0, permc_spec="MMD_AT_PLUS_A", **_NO_PIVOTING)
    return np.argsort(ilu.perm_c)


class DefiniteFactoriser:
    """Factorises positive definite matrices of one pattern, given as lower triangles that need no reordering."""

    def __init__(self, factoriser: Factoriser, pattern: scipy.sparse.csc_matrix) -> None:
        self._symbolic = None
        if factoriser == "cholmod":
            # Only the supernodal mode rejects an indefinite matrix.
            self._symbolic = _cholmod().analyze(pattern, mode="supernodal", ordering_method="natural")

    def factorise(self, lower: scipy.sparse.csc_matrix) -> Solve | None:
        """A function that solves with the matrix, or None where it is not positive definite."""
        if self._symbolic is None:
            return _superlu_definite(lower)
        try:
            with _without_openmp():
                solve: Solve = self._symbolic.cholesky(lower).solve_A
        except _cholmod().CholmodNotPositiveDefiniteError:
            return None
        return solve


def _superlu_definite(lower: scipy.sparse.csc_matrix) -> Solve | None:
    whole = (lower + scipy.sparse.tril(lower, -1).T).tocsc()
    try:
        lu = scipy.sparse.linalg.splu(whole, permc_spec="NATURAL", **_NO_PIVOTING)
    except RuntimeError:  # exactly singular
        return None
    # Without row exchanges U's diagonal is the D of LDLᵀ, whose signs are those of the eigenvalues.
    is_definite = np.array_equal(lu.perm_r, lu.perm_c) and (lu.U.diagonal() > 0).all()
    return lu.solve if is_definite else None


def factorise_ldl(matrix: scipy.sparse.csc_matrix) -> Solve | None:
    """CHOLMOD's LDLᵀ of a symmetric matrix, without pivoting. None where it meets a zero pivot."""
    cholmod = _cholmod()
    with warnings.catch_warnings(action="ignore", category=cholmod.CholmodWarning):
        try:
            solve: Solve = cholmod.cholesky(matrix, mode="simplicial", ordering_method="natural").solve_A
        except cholmod.CholmodNotPositiveDefiniteError:
            return None
    return solve


def factorise_lu(matrix: scipy.sparse.csc_matrix, threshold: float) -> Solve | None:
    """SuperLU, which leaves the diagonal where that is under `threshold` times its column. None where singular."""
    try:
        solve: Solve = scipy.sparse.linalg.splu(matrix, "NATURAL", threshold, options={"SymmetricMode": True}).solve
    except RuntimeError:
        return None
    return solve
