"""What is asked of a data source, and the checks that need no model."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from quantplan.errors import QuantplanError

if TYPE_CHECKING:
    import pyarrow as pa

GENERATED = "generated"
MEMORY = "data in memory"
MEMORY_FILE = "quantplan-memory.jsonl"
MEMORY_HEAD_FILE = "quantplan-memory-head.jsonl"  # of an iterator that was not read to its end
HUB = "hf://datasets/"
STREAMS = (".txt", ".raw")
SUFFIXES = (*STREAMS, ".jsonl", ".csv", ".parquet")
MIN_TOKENS = 32_768
TOKENS_PER_COLUMN = 16


@dataclass(frozen=True)
class Request:
    """`samples` windows of `length` tokens. With no seed, a file is read from its start."""

    source: str
    samples: int
    length: int
    seed: int | None = None
    column: str | None = None


def check_source(source: str) -> Path | None:
    """Refuse a source that cannot work. Returns its file, if it is a local one."""
    if source == GENERATED or source.startswith(HUB):
        return None
    path = Path(source).expanduser()
    kinds = f"`{GENERATED}`, a file ({', '.join(SUFFIXES)}) or {HUB}OWNER/NAME/FILE.parquet"
    if not os.path.isfile(path):  # noqa: PTH113 (pathlib raises on a text that is too long a name)
        raise QuantplanError(f"There is no data file {source:.150}. A source is {kinds}.")
    if path.suffix.lower() not in SUFFIXES:
        raise QuantplanError(f"{source} is not a kind of file that can be read. Give {kinds}.")
    if not path.stat().st_size:
        raise QuantplanError(f"{source} is empty. Give a file with text in it.")
    return path


def source_name(path: Path) -> str:
    """What records and messages call a data file. Its folder is private, and is left out."""
    names = {MEMORY_FILE: MEMORY, MEMORY_HEAD_FILE: f"{MEMORY} (its first rows)"}
    return names.get(path.name, path.name)


def default_samples(owners: "pa.Table", length: int) -> int:
    """Enough windows to estimate the second moment of the decoder's widest input."""
    columns = zip(owners["region"].to_pylist(), owners["columns"].to_pylist(), strict=True)
    widest = max((n for region, n in columns if n and region == "decoder"), default=0)
    return math.ceil(max(MIN_TOKENS, TOKENS_PER_COLUMN * widest) / length)
