"""Writing a file so that a reader, or a crash, never leaves half of it."""

import os
import secrets
from collections.abc import Iterable
from pathlib import Path


def write_atomically(path: Path, chunks: Iterable[bytes], *, durable: bool = False) -> None:
    """Writes beside `path` and renames, so `path` holds either its old or its new contents.

    If `durable`, that holds through a power cut too, at the cost of waiting for the disk.
    """
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            file.writelines(chunks)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
