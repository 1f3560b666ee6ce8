"""Data files to rows: texts, or conversations."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from quantplan.data.request import STREAMS
from quantplan.errors import QuantplanError, some

Row = str | list[dict[str, Any]]  # a blank row is ""
Cells = tuple[str, Iterable[tuple[str, Any]]]  # a column's name, and each value with its place

CHAT_COLUMNS = ("messages", "conversations")
COLUMNS = (*CHAT_COLUMNS, "text", "content")  # in order of preference
ROLES = ("system", "developer", "user", "assistant", "tool")
ROLE_ALIASES = {"human": "user", "gpt": "assistant", "model": "assistant"}
PIECE = 1 << 21  # characters; a tokenizer needs hundreds of bytes for each that it gets at once
TITLE_LINES = 20  # how far down a CSV file's header may be


def read_rows(path: Path, column: str | None = None) -> tuple[str | None, list[Row]]:
    """The column that was read, and its rows. A text stream has no column and is one row."""
    suffix = path.suffix.lower()
    if suffix in STREAMS:
        return None, list(_pieces(_text(path)))
    reader = {".jsonl": _jsonl, ".csv": _csv, ".parquet": _parquet}[suffix]
    name, cells = reader(path, column)
    name = _plain(name)
    return name, [_row(value, name, f"{path.name}, {place}") for place, value in cells]


def _text(path: Path) -> str:
    remedy = "Save it as UTF-8."
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise QuantplanError(f"{path} is not UTF-8 at byte {error.start}. {remedy}") from None
    if "\0" in text:
        raise QuantplanError(f"{path} holds zero bytes, so it is UTF-16 or not text. {remedy}")
    return text


def _pieces(text: str) -> Iterator[str]:
    """A long stream in parts, so that only those that are needed get tokenized."""
    lines = io.StringIO(text)
    while piece := lines.read(PIECE):
        yield piece + lines.readline(PIECE)


def _plain(name: str) -> str:
    return name.strip().casefold()


def _matches(names: Iterable[str], column: str | None) -> list[str]:
    """Those of `names` that spell the wanted column, in any letter case."""
    wanted = (_plain(column),) if column else COLUMNS
    found = ([name for name in names if _plain(name) == one] for one in wanted)
    return next(filter(None, found), [])


def _column(names: list[str], column: str | None, where: object) -> str:
    match _matches(names, column):
        case [name]:
            return name
        case [name, *_]:
            raise QuantplanError(f"{where} has more than one column {name!r}. Rename the others.")
    raise QuantplanError(
        f"{where} has no column {column or ' or '.join(COLUMNS)}; it has "
        f"{some((repr(name[:30]) for name in names), 8) or 'none'}. "
        "Name one in calibration.column or evaluation.column."
    )


def _jsonl(path: Path, column: str | None) -> Cells:
    name, cells = column, []
    for number, line in enumerate(_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise QuantplanError(
                f"{path.name}, line {number} is not a JSON object. "
                'Write one to a line, such as {"text": "..."}.'
            )
        name = _column(list(record), name, f"{path.name}, line {number}")
        cells.append((f"line {number}", record[name]))
    return name or "", cells


def _ends_in_header(lines: list[str], separator: str, column: str | None) -> bool:
    """Whether the last line names the column, and is not a row of a table that began above it."""
    rows = [next(csv.reader([line], delimiter=separator, skipinitialspace=True)) for line in lines]
    begun = any(
        len(row) == len(rows[-1]) and sum(map(bool, row)) > 1 and any(following)
        for row, following in pairwise(rows)
    )
    return bool(_matches(rows[-1], column)) and not begun


def _csv(path: Path, column: str | None) -> Cells:
    csv.field_size_limit(2**31 - 1)  # the default refuses a long document
    lines = io.StringIO(_text(path)).readlines()
    # The header is the first line that names the column, and shows which separator is in use.
    headers = (
        (above, separator)
        for above in range(min(len(lines), TITLE_LINES))
        for separator in ",;\t|"
        if _ends_in_header(lines[: above + 1], separator, column)
    )
    above, separator = next(headers, (0, ","))
    first = lines[above] if lines else ""
    reader = csv.reader(
        lines[above:],
        delimiter=separator if separator in first else "\0",  # a single column is never split
        skipinitialspace=f"{separator} " in first,
        strict=True,
    )
    try:
        header = next(reader, [])
        name = _column(header, column, path.name)
        cells = []
        for fields in reader:
            filled = "".join(fields).strip()
            if filled and len(fields) != len(header):
                raise csv.Error(f"{len(fields)} fields, where the header has {len(header)}")
            value = fields[header.index(name)] if filled else ""
            cells.append((f"line {above + reader.line_num}", value))
    except csv.Error as error:
        raise QuantplanError(
            f"{path.name}, line {above + reader.line_num}: {error}. Give each row every column, "
            f"and put text that holds {separator!r} or a line break in double quotes."
        ) from None
    return name, cells


def _parquet(path: Path, column: str | None) -> Cells:
    try:
        with pq.ParquetFile(path) as file:
            name = _column(file.schema_arrow.names, column, path.name)
            values = file.read([name])[name].to_pylist()
    except (pa.ArrowException, OSError):
        raise QuantplanError(f"{path} is damaged or not Parquet. Download it again.") from None
    return name, ((f"row {number}", value) for number, value in enumerate(values, 1))


def _row(value: Any, column: str, where: str) -> Row:
    if value is None or value == [] or (isinstance(value, str) and not value.strip()):
        return ""
    if isinstance(value, str) and column not in CHAT_COLUMNS:
        return value
    try:
        messages = json.loads(value) if isinstance(value, str) else value
        chat = [_message(message) for message in messages]
    except (ValueError, TypeError, KeyError, AttributeError):
        raise QuantplanError(
            f"{where}: {column} is {str(value)[:40]!r}. Give text, or for a chat a JSON list "
            'such as [{"role": "user", "content": "..."}].'
        ) from None
    # Many templates pass over a role that they do not know, and its text would be lost.
    if unknown := [message["role"] for message in chat if message["role"] not in ROLES]:
        raise QuantplanError(f"{where} has the role {unknown[0]!r}. Use {', '.join(ROLES)}.")
    return chat


def _message(message: dict[str, Any]) -> dict[str, Any]:
    # Parquet gives each message the fields of all, and templates act on a field's presence.
    fields = {_plain(name): value for name, value in message.items() if value is not None}
    role = _plain(fields.pop("from", None) or fields["role"])
    if not fields.keys() & {"content", "value", "tool_calls"}:
        raise KeyError("content")
    return {"content": fields.pop("value", "")} | fields | {"role": ROLE_ALIASES.get(role, role)}
