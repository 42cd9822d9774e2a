"""Optional dependencies, with an error that says how to get them."""

import importlib
from typing import Any

from gradmethods.errors import NotApplicableError


def dask_client(address: str) -> Any:
    try:
        distributed = importlib.import_module("distributed")
    except ImportError:
        raise NotApplicableError("a scheduler needs Dask: install gradmethods with its dask extra") from None
    return distributed.Client(address, timeout=10, set_as_default=False)
