"""The file from which an interrupted fit resumes: a saved model, with a fingerprint of the fit."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gradmethods.learning import storage
from gradmethods.learning.dataset import Term
from gradmethods.learning.examples import Features
from gradmethods.learning.storage import FitResult
from gradmethods.model.kinds import Banded

_DEFINING_PARAMETERS = ("loss", "inference", "ridge", "n_labels")
"""With the data and any band, these define the objective. The others may change in between."""


class Checkpoint:
    """The checkpoint of one fit. `examples` has the features as the user gave them."""

    def __init__(
        self,
        path: Path,
        parameters: Mapping[str, Any],
        examples: Sequence[Features],
        terms: Sequence[Term],
    ) -> None:
        self._path = path
        self._parameters = parameters
        self._fingerprint = _fingerprint(parameters, examples, terms)

    def read(self) -> FitResult | None:
        """How far the fit has come, or None if there is no file yet."""
        if not self._path.exists():
            return None
        saved = storage.load(self._path)
        if saved.fingerprint != self._fingerprint:
            raise ValueError(
                f"{self._path} is not a checkpoint of this fit: its data, loss, inference, factors "
                "or ridge differ. Delete it, or choose another file"
            )
        return saved.result

    def write(self, result: FitResult) -> None:
        storage.save(self._path, self._parameters, result, self._fingerprint)


def _fingerprint(
    parameters: Mapping[str, Any], examples: Sequence[Features], terms: Sequence[Term]
) -> str:
    """This is part of the stored format: after any change to it, no older checkpoint resumes."""
    settings = [storage.encode(parameters[name]) for name in _DEFINING_PARAMETERS]
    if isinstance(parameters["factors"], Banded):  # the other kinds all give the same model
        settings.append(parameters["factors"].radius)
    digest = hashlib.sha256(json.dumps(settings).encode())
    for example, term in zip(examples, terms, strict=True):
        digest.update(example.nodes.tobytes())
        digest.update(example.edges.tobytes())
        digest.update(term.objective.labels.tobytes())
        digest.update(term.objective.graph.layout.slot_variable.tobytes())
    return digest.hexdigest()
