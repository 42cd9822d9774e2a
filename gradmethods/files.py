"""Writing a file so that a crash leaves either the old one or the new one."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """A scratch path to write to. It replaces `path` if the block ends without an error."""
    scratch = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
