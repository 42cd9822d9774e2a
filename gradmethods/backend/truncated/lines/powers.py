"""The form in which a message m is stored, chosen so that its powers are cheap at a given ρ.

A pixel has two messages along a line. Its belief takes (m · m')^ρ from them. Its cavity takes
m^ρ · m'^(ρ − 1), where m' comes from the neighbour that the cavity is for.
"""

from typing import NamedTuple, TypeAlias

import numpy as np

from gradmethods.arrays import Reals
from gradmethods.backend.runtime.methods import with_compiled_methods
from gradmethods.backend.runtime.simd import Vector, sqrt
from gradmethods.backend.runtime.vector_math import exp, log


@with_compiled_methods
class Plain(NamedTuple):
    """m itself, for ρ = 1."""

    rho: float
    uniform: float = 1.0

    def stored(self, message: Vector) -> Vector:
        return message

    def for_cavity(self, message: Vector, opposite: Vector) -> Vector:
        return message

    def for_belief(self, message: Vector, opposite: Vector) -> Vector:
        return message * opposite


@with_compiled_methods
class Roots(Plain):
    """√m, for ρ = 1/2."""

    def stored(self, message: Vector) -> Vector:
        return sqrt(message)

    def for_cavity(self, message: Vector, opposite: Vector) -> Vector:
        return message / opposite


@with_compiled_methods
class Logs(NamedTuple):
    """log m, for any other ρ."""

    rho: float
    uniform: float = 0.0

    def stored(self, message: Vector) -> Vector:
        return log(message)

    def for_cavity(self, message: Vector, opposite: Vector) -> Vector:
        return exp((message + opposite) * self.rho - opposite)

    def for_belief(self, message: Vector, opposite: Vector) -> Vector:
        return exp((message + opposite) * self.rho)


Form: TypeAlias = Plain | Logs


def form_for(rho: float) -> Form:
    if rho == 1:
        return Plain(rho)
    return Roots(rho) if rho == 0.5 else Logs(rho)


def logs_of(stored: Reals, form: Form) -> Reals:
    """log m, from the stored form."""
    if isinstance(form, Logs):
        return stored
    return np.log(stored) / form.rho
