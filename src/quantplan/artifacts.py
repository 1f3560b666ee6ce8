"""Stored JSON and Parquet. Each file carries the version of its format."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantplan.errors import QuantplanError

if TYPE_CHECKING:
    import pyarrow as pa

FORMAT_VERSION = 1


def check_version(version: object, where: object) -> None:
    if str(version) != str(FORMAT_VERSION):
        raise QuantplanError(
            f"{where} has format version {version}, but this quantplan reads {FORMAT_VERSION}. "
            "Upgrade quantplan, or make the file again."
        )


def write_json(path: Path, data: dict[str, Any]) -> None:
    """Write sorted, indented JSON, so that a diff shows only what changed."""
    text = json.dumps(
        {**data, "format_version": FORMAT_VERSION}, indent=2, sort_keys=True, allow_nan=False
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text + "\n", "utf-8")


def read_json(path: Path) -> dict[str, Any]:
    data = json.loads(path.read_bytes())
    check_version(data.pop("format_version", None), path)
    return data


def write_table(path: Path, table: "pa.Table") -> None:
    import pyarrow.parquet as pq

    path.parent.mkdir(parents=True, exist_ok=True)
    versioned = table.replace_schema_metadata({"format_version": str(FORMAT_VERSION)})
    pq.write_table(versioned, path, compression="zstd")


def read_table(path: Path) -> "pa.Table":
    import pyarrow.parquet as pq

    table = pq.read_table(path)
    check_version((table.schema.metadata or {}).get(b"format_version", b"none").decode(), path)
    return table
