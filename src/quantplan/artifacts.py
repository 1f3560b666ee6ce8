"""Stored JSON and Parquet. Each file carries the version of its own kind."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from quantplan.errors import QuantplanError
from quantplan.migrations import MIGRATIONS
from quantplan.paths import STAMPS

if TYPE_CHECKING:
    import pyarrow as pa

T = TypeVar("T")


def format_version(kind: str) -> int:
    """The version in which this quantplan writes files of that kind."""
    return 1 + len(MIGRATIONS.get(kind, ()))


def migrated(kind: str, version: object, content: T, where: object) -> T:
    """What was stored at `version`, as today's version would hold it."""
    if str(version) not in map(str, range(1, format_version(kind) + 1)):
        raise QuantplanError(
            f"{where} has format version {version}, but this quantplan reads up to "
            f"{format_version(kind)}. Upgrade quantplan, or make the file again."
        )
    for step in MIGRATIONS.get(kind, [])[int(str(version)) - 1 :]:
        content = step(content)
    return content


def _kind(path: Path) -> str:
    """A stamp is named after its stage, as that stage's report may be too."""
    return "stamp" if path.parent.name == STAMPS.name else path.stem


def json_text(kind: str, data: dict[str, Any]) -> str:
    """Sorted and indented, so that a diff shows only what changed."""
    versioned = {**data, "format_version": format_version(kind)}
    return json.dumps(versioned, indent=2, sort_keys=True, allow_nan=False) + "\n"


def write_json(path: Path, data: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json_text(_kind(path), data), "utf-8", newline="\n")


def read_json(path: Path) -> dict[str, Any]:
    data = json.loads(path.read_bytes())
    return migrated(_kind(path), data.pop("format_version", None), data, path)


def write_table(path: Path, table: "pa.Table") -> None:
    import pyarrow.parquet as pq

    path.parent.mkdir(parents=True, exist_ok=True)
    versioned = table.replace_schema_metadata({"format_version": str(format_version(path.stem))})
    pq.write_table(versioned, path, compression="zstd")


def read_table(path: Path) -> "pa.Table":
    import pyarrow.parquet as pq

    table = pq.read_table(path)
    version = (table.schema.metadata or {}).get(b"format_version", b"none").decode()
    return migrated(path.stem, version, table, path)
