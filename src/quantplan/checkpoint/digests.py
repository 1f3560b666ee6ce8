"""File hashes, remembered so that a large file is read once and not once per stage."""

import hashlib
import sys
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

REMEMBER_ABOVE = 32 << 20  # bytes; a smaller file is hashed in a few hundredths of a second


def signature(path: Path) -> tuple[int, ...]:
    """What changes when a file is rewritten. No tool can put the change time back."""
    stat = path.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def digest(path: Path, kind: str = "sha256") -> str:
    """`sha256:HEX`, or `git:HEX`, the blob id by which the Hub lists its small files."""
    size = path.stat().st_size
    if size <= REMEMBER_ABOVE:
        return _compute(path, kind, size)
    identity = hashlib.sha256(ascii((kind, path.resolve(), signature(path))).encode())
    # A link's target is written in one step, so two runs never see half of a note.
    note = Path(constants.HF_ASSETS_CACHE, "quantplan", "digests", identity.hexdigest())
    with suppress(OSError):
        return str(note.readlink())
    sys.stderr.write(f"Hashing {path.name} ({size / 1e9:.2f} GB), once\n")
    value = _compute(path, kind, size)
    with suppress(OSError):  # a read-only cache only costs time
        note.parent.mkdir(parents=True, exist_ok=True)
        note.symlink_to(value)
    return value


def _compute(path: Path, kind: str, size: int) -> str:
    state = hashlib.sha1(b"blob %d\0" % size) if kind == "git" else hashlib.sha256()
    with path.open("rb") as file:
        return f"{kind}:{hashlib.file_digest(file, lambda: state).hexdigest()}"
