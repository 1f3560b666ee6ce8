"""Parquet files of a Hub data set, at one commit."""

import io
import logging
from bisect import bisect_right
from collections.abc import Iterator
from fnmatch import fnmatchcase
from itertools import accumulate
from random import Random

import pyarrow.parquet as pq
from huggingface_hub import is_offline_mode
from huggingface_hub.errors import HfUriError
from huggingface_hub.utils import parse_hf_uri

from quantplan.checkpoint.hub import Snapshot, Unreachable, resolve
from quantplan.data.readers import Table, join, parquet_errors, read_groups, read_rows
from quantplan.data.request import HUB, Request
from quantplan.errors import QuantplanError, some

SMALL_BYTES = 64 << 20  # files that total less are downloaded, and so serve offline later
PLACE_BITS = 5  # with a seed, row groups are read at 32 evenly spaced places,
GROUP_BYTES = 256 << 20  # or at fewer once they hold this much,
MIN_GROUPS = 4  # but at no fewer than these


class Dataset:
    """`source` has the commit written in, and `opened` names the files that have been read."""

    def __init__(self, request: Request) -> None:
        try:
            uri = parse_hf_uri(request.source)
        except HfUriError:
            raise QuantplanError(
                f"Cannot read {request.source}. Write {HUB}OWNER/NAME[@REVISION]/FILE.parquet."
            ) from None
        self.snapshot, listing = resolve(uri.id, uri.revision, "dataset")
        tables = sorted(name for name in listing if name.endswith(".parquet"))
        # A folder is not enough: it would mix the training and the test split.
        self.sizes = {n: listing[n]["size"] for n in tables if fnmatchcase(n, uri.path_in_repo)}
        if self.snapshot.offline and uri.path_in_repo not in listing:
            # The cache may hold any few of the files, and an outage must not choose the text.
            if not self.sizes or (request.seed is not None and not is_offline_mode()):
                raise Unreachable(
                    f"The Hub is out of reach, so the files of {request.source} are not known. "
                    "Run again online, or with HF_HUB_OFFLINE=1 to use any that are cached."
                )
            logging.getLogger(__name__).warning(
                "Offline, %s matches only the cached %s.", request.source, some(self.sizes)
            )
        if not self.sizes:
            choices = f"Name one of {some(tables, 6)}, or a pattern with *."
            copy = f"Try the Hub's copy, {HUB}{uri.id}@refs/convert/parquet."
            raise QuantplanError(
                f"{request.source} names no Parquet file. {choices if tables else copy}"
            )
        self.request = request
        self.source = f"{HUB}{uri.id}@{self.snapshot.commit}/{uri.path_in_repo}"
        self.opened: set[str] = set()
        self._files: dict[str, pq.ParquetFile] = {}

    def tables(self) -> Iterator[Table]:
        """All the rows, fetched as they are asked for. With a seed, a spread of them is first."""
        if self.request.seed is None:
            for name in self.sizes:
                self.opened.add(name)
                yield read_rows(self.snapshot.download(name), self.request.column)
            return
        drawn = self._draw()
        yield join(self._read(name, group) for name, group in drawn)
        for name in self.sizes:
            for group in range(self._open(name).num_row_groups):
                if (name, group) not in drawn:
                    yield self._read(name, group)

    def _draw(self) -> list[tuple[str, int]]:
        """Row groups from all over the files. Both roles draw the same, and share out the rows."""
        names, starts = list(self.sizes), [0, *accumulate(self.sizes.values())]
        shift = Random(f"groups {self.request.seed}").random()
        drawn: dict[tuple[str, int], int] = {}
        for step in range(1 << PLACE_BITS):
            # With its bits reversed, each step halves the widest gap, so any first few are spread.
            place = int(f"{step:0{PLACE_BITS}b}"[::-1], 2) / (1 << PLACE_BITS)
            byte = int((place + shift) % 1 * starts[-1])
            index = min(bisect_right(starts, byte), len(names)) - 1
            name, footer = names[index], self._open(names[index]).metadata
            held = [footer.row_group(n).total_byte_size for n in range(footer.num_row_groups)]
            if not sum(held):
                continue
            within = (byte - starts[index]) * sum(held) // self.sizes[name]
            group = bisect_right(list(accumulate(held)), within)
            drawn[name, group] = held[group]
            if len(drawn) >= MIN_GROUPS and sum(drawn.values()) >= GROUP_BYTES:
                break
        return sorted(drawn)

    def _open(self, name: str) -> pq.ParquetFile:
        if name not in self._files:
            small = sum(self.sizes.values()) <= SMALL_BYTES
            path = self.snapshot.download(name) if small else self.snapshot.cached(name)
            with parquet_errors(name):
                self._files[name] = pq.ParquetFile(
                    path or _Remote(self.snapshot, name, self.sizes[name])
                )
        return self._files[name]

    def _read(self, name: str, group: int) -> Table:
        self.opened.add(name)
        with parquet_errors(name):
            return read_groups(self._open(name), [group], self.request.column, name)


class _Remote(io.RawIOBase):
    """A file on the Hub, of which only the bytes that are read are fetched."""

    def __init__(self, snapshot: Snapshot, name: str, size: int) -> None:
        self.snapshot, self.name, self.size, self.position = snapshot, name, size, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def read(self, size: int = -1) -> bytes:
        left = self.size - self.position
        size = left if size < 0 else min(size, left)
        data = self.snapshot.read(self.name, self.position, size) if size > 0 else b""
        self.position += len(data)
        return data
