"""Results that are computed once per graph, model or solution, and freed with it."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

_Owner = TypeVar("_Owner", bound="Memoising")
_Result = TypeVar("_Result")


class Memoising:
    """An immutable object that carries what has been derived from it. Pickles leave that behind."""

    def __init__(self) -> None:
        self.memo: dict[object, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "memo": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        for value in state.values():
            if hasattr(value, "setflags"):
                value.setflags(write=False)


def memoised(derive: Callable[[_Owner], _Result]) -> Callable[[_Owner], _Result]:
    """Cache `derive(owner)` on the owner. Threads that race both compute it, and one result is kept."""

    @functools.wraps(derive)
    def lookup(owner: _Owner) -> _Result:
        result: _Result = owner.memo[derive] if derive in owner.memo else owner.memo.setdefault(derive, derive(owner))
        return result

    return lookup
