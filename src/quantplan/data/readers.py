"""Data files to rows: texts, or chats."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate, pairwise
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from quantplan.data.request import STREAMS, source_name
from quantplan.data.rows import Cells, Row, find_columns, has_column, to_row, unpadded
from quantplan.errors import QuantplanError

Table = tuple[str | None, list[Row]]  # the columns that gave rows, and the rows
Records = Iterable[tuple[str, Cells]]  # each row's place, and its cells

PIECE = 1 << 21  # characters; a tokenizer needs hundreds of bytes for each that it gets at once
TITLE_LINES = 20  # how far down a CSV file's header may be


def read_rows(path: Path, column: str | None = None) -> Table:
    """The columns that were read, and their rows. A text stream has none, and comes in pieces."""
    suffix = path.suffix.lower()
    if suffix in STREAMS:
        return None, list(_pieces(_text(path)))
    if suffix == ".jsonl":
        return _table(_jsonl(path, column), column)
    if suffix == ".csv":
        with _long_fields():
            return _table(_csv(path, column), column)
    with parquet_errors(path.name), pq.ParquetFile(path) as file:
        return read_groups(file, range(file.num_row_groups), column, path.name)


def read_groups(
    file: pq.ParquetFile, groups: Iterable[int], column: str | None, name: str
) -> Table:
    """The rows of some row groups of a Parquet file."""
    return _table(_parquet(file, groups, column, name), column)


def join(tables: Iterable[Table]) -> Table:
    """The rows of several tables, one after another."""
    tables = list(tables)
    columns = [name for names, _ in tables if names for name in names.split(", ")]
    return ", ".join(dict.fromkeys(columns)) or None, [row for _, rows in tables for row in rows]


@contextmanager
def parquet_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, MemoryError):
            raise
        raise QuantplanError(f"{name} is damaged or not Parquet. Download it again.") from None


def _table(records: Records, column: str | None) -> Table:
    names: dict[str | None, None] = {}  # a set that keeps its order
    rows = []
    for where, cells in records:
        name, row = to_row(cells, column, where)
        rows.append(row)
        names[name] = None
    return ", ".join(filter(None, names)), rows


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
    """A long stream in parts that end with a line, where there is one to end with."""
    start = 0
    while start < len(text):
        stop = text.find("\n", start + PIECE, start + 2 * PIECE) + 1 or start + 2 * PIECE
        yield text[start:stop]
        start = stop


def _jsonl(path: Path, column: str | None) -> Records:
    source, keys = source_name(path), None
    names: dict[str, str] = {}
    for number, line in enumerate(_text(path).split("\n"), 1):
        if not line.strip():
            continue
        where = f"{source}, line {number}"
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise QuantplanError(
                f'{where} is not a JSON object. Write one to a line, such as {{"text": "..."}}.'
            )
        if record.keys() != keys:
            # A line with no text at all is told which column the lines above it have.
            wanted = column if has_column(record, column) else column or next(iter(names), None)
            keys, names = set(record), find_columns(list(record), wanted, where)
        yield where, {plain: record[name] for plain, name in names.items()}


@contextmanager
def _long_fields() -> Iterator[None]:
    """The csv module refuses a long document, by a limit that the whole process shares."""
    before = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _ends_in_header(lines: list[str], separator: str, column: str | None) -> bool:
    """Whether the last line names the column, and is not a row of a table that began above it."""
    rows = [next(csv.reader([line], delimiter=separator, skipinitialspace=True)) for line in lines]
    begun = any(
        len(row) == len(rows[-1]) and sum(map(bool, row)) > 1 and any(following)
        for row, following in pairwise(rows)
    )
    return has_column(rows[-1], column) and not begun


def _csv(path: Path, column: str | None) -> Records:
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
        places = {
            plain: header.index(name)
            for plain, name in find_columns(header, column, path.name).items()
        }
        for fields in reader:
            filled = "".join(fields).strip()
            if filled and len(fields) != len(header):
                raise csv.Error(f"{len(fields)} fields, where the header has {len(header)}")
            cells = {name: fields[place] if filled else "" for name, place in places.items()}
            yield f"{path.name}, line {above + reader.line_num}", cells
    except csv.Error as error:
        raise QuantplanError(
            f"{path.name}, line {above + reader.line_num}: {error}. Give each row every column, "
            f"and put text that holds {separator!r} or a line break in double quotes."
        ) from None


def _parquet(file: pq.ParquetFile, groups: Iterable[int], column: str | None, name: str) -> Records:
    names = find_columns(file.schema_arrow.names, column, name)
    sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
    firsts = list(accumulate(sizes, initial=1))
    for group in groups:
        table = file.read_row_group(group, list(names.values()))
        values = zip(*(table[stored].to_pylist() for stored in names.values()), strict=True)
        for number, cells in enumerate(values, firsts[group]):
            yield f"{name}, row {number}", dict(zip(names, map(unpadded, cells), strict=True))
