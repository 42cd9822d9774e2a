"""Fitted models on disk: a NumPy `.npz` archive with a JSON header. Nothing in it is pickled."""

import json
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gradmethods.errors import InvalidModelError
from gradmethods.files import atomic_path
from gradmethods.inference.registry import INFERENCES
from gradmethods.learning import losses
from gradmethods.learning.examples import Weights
from gradmethods.methods.registry import BUILT_IN
from gradmethods.methods.sampling import SampleCovariance
from gradmethods.model.kinds import Banded, Dense, Potts, Shared
from gradmethods.specs import options_of

FORMAT = "gradmethods-crf"
VERSION = 2
"""Version 2 added the parameter `factors`, edge weights by distance, and objects within objects."""

_PARAMETERS_SINCE_VERSION_1 = {"factors": None}
"""What a file of version 1 means by leaving them out."""

_UNSTORED_PARAMETERS = ("scheduler", "checkpoint", "n_jobs", "verbose")
"""These say how one run goes, and are no part of the model."""

_LOSSES = losses.Likelihood, losses.Quadratic, losses.SmoothedError, losses.Surrogate
_METHODS = *BUILT_IN.values(), SampleCovariance
_FACTORS = Dense, Shared, Banded, Potts
_KINDS: list[Any] = [*INFERENCES.values(), *_METHODS, *_LOSSES, *_FACTORS]
_KNOWN = {kind.__name__: kind for kind in _KINDS}


@dataclass(frozen=True)
class FitResult:
    """What a fit has reached. The weights are for the features as the user gave them."""

    weights: Weights
    loss_curve: list[float]
    loss: float
    converged: bool


@dataclass(frozen=True)
class SavedModel:
    """The contents of a file. Only a checkpoint has a fingerprint."""

    encoded_parameters: dict[str, Any]
    result: FitResult
    fingerprint: str | None

    def parameters(self, replacements: Mapping[str, Any]) -> dict[str, Any]:
        """The estimator's parameters. Those that were code must be among the replacements."""
        parameters = dict(replacements)
        for name, value in self.encoded_parameters.items():
            if name not in replacements:
                parameters[name] = _decode(name, value)
        return parameters


def save(
    path: Path, parameters: Mapping[str, Any], result: FitResult, fingerprint: str | None = None
) -> None:
    """Write an estimator's parameters and its fit. A crash leaves the file as it was."""
    stored = [name for name in parameters if name not in _UNSTORED_PARAMETERS]
    header = {
        "format": FORMAT,
        "version": VERSION,
        "parameters": {name: encode(parameters[name]) for name in stored},
        "loss_curve": result.loss_curve,
        "loss": float(result.loss),
        "converged": bool(result.converged),
        "fingerprint": fingerprint,
    }
    weights = result.weights
    with atomic_path(path) as scratch, scratch.open("wb") as file:
        np.savez(file, header=json.dumps(header), node=weights.node, edge=weights.edge)


def load(path: Path) -> SavedModel:
    with path.open("rb") as file:
        try:
            archive = np.lib.npyio.NpzFile(file, allow_pickle=False)
            header = json.loads(str(archive["header"]))
            is_ours = header["format"] == FORMAT
            if is_ours and header["version"] <= VERSION:  # a newer file may hold other arrays
                return _contents(header, Weights(archive["node"], archive["edge"]))
        except (zipfile.BadZipFile, ValueError, KeyError, TypeError, EOFError):
            is_ours = False
    if not is_ours:
        raise InvalidModelError(f"{path} is not a saved CRF, or it is damaged")
    raise InvalidModelError(
        f"{path} has format version {header['version']}: upgrade gradmethods to read it"
    )


def _contents(header: Mapping[str, Any], weights: Weights) -> SavedModel:
    parameters = _PARAMETERS_SINCE_VERSION_1 | header["parameters"]
    result = FitResult(weights, header["loss_curve"], header["loss"], header["converged"])
    return SavedModel(parameters, result, header["fingerprint"])


def encode(value: Any) -> Any:
    """A parameter as JSON. An object of the user's own is stored by name only."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Path):
        return str(value)
    if type(value) in _KNOWN.values():
        options = {name: encode(option) for name, option in options_of(value).items()}
        return {"class": type(value).__name__, "options": options}
    return {"custom": getattr(value, "__name__", type(value).__name__)}


def _decode(name: str, value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if "custom" in value:
        raise InvalidModelError(
            f"this model was fitted with a custom {name}, {value['custom']}, and code is not "
            f"stored: pass it to load as {name}=..."
        )
    if value["class"] not in _KNOWN:
        raise InvalidModelError(
            f"this model's {name} is a {value['class']}: upgrade gradmethods to read it"
        )
    options = {key: _decode(name, option) for key, option in value["options"].items()}
    return _KNOWN[value["class"]](**options)
