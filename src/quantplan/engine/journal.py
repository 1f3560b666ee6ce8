"""Finished layers on disk, so that a run that was stopped solves none of them again."""

import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor

from quantplan.artifacts import read_json, write_json
from quantplan.engine.ranks import Ranks
from quantplan.errors import QuantplanError
from quantplan.grids.codes import Codes
from quantplan.grids.store import CodeStore, write_codes

Record = dict[str, Any]
"""What happened to one matrix: a row of modules.parquet."""


class Journal:
    """A folder for each layer, which gets its name only when all of it is safely written.

    Every rank reads it, and the first alone writes.
    """

    def __init__(self, folder: Path, writer: ThreadPoolExecutor, ranks: Ranks) -> None:
        self._folder, self._writer, self._ranks = folder, writer, ranks
        self._writing: Future[None] | None = None
        self._parts = 0
        self._finished = {path.parent.name for path in folder.glob("layers/*/records.json")}
        self._draft = folder / "draft"
        self._later(shutil.rmtree, self._draft, True)

    def has(self, layer: str) -> bool:
        return layer in self._finished

    def store(self, layer: str) -> CodeStore:
        self._settle()
        return CodeStore(self._folder / "layers" / layer)

    def add(self, codes: dict[str, Codes], floats: dict[str, Tensor]) -> None:
        """Write part of the layer in hand, while the next part is being solved."""
        self._later(self._write, self._draft / f"{self._parts:04}.safetensors", codes, floats)
        self._parts += 1

    def finish(self, layer: str, records: list[Record]) -> None:
        self._later(self._commit, layer, records)
        self._finished.add(layer)
        self._parts = 0

    def records(self) -> list[Record]:
        self._settle()
        files = sorted(self._folder.glob("layers/*/records.json"))
        return [record for path in files for record in read_json(path)["records"]]

    def publish(self, out: Path) -> None:
        """Copy the codes into `out`. Through a link, an edit there would reach the journal."""
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir(parents=True)
        for part in self._folder.glob("layers/*/*.safetensors"):
            shutil.copyfile(part, out / f"{part.parent.name}-{part.name}")

    def _later(self, work: Callable[..., None], *args: Any) -> None:
        self._wait()
        if self._ranks.index == 0:
            self._writing = self._writer.submit(work, *args)

    def _wait(self) -> None:
        if self._writing is not None:
            self._writing.result()

    def _settle(self) -> None:
        self._wait()
        self._ranks.gather(None)

    def _write(self, path: Path, codes: dict[str, Codes], floats: dict[str, Tensor]) -> None:
        self._draft.mkdir(exist_ok=True)
        write_codes(path, codes, floats)

    def _commit(self, layer: str, records: list[Record]) -> None:
        write_json(self._draft / "records.json", {"records": records})
        for path in self._draft.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        self._draft.rename(self._folder / "layers" / layer)


@contextmanager
def open_journal(folder: Path, ranks: Ranks) -> Iterator[Journal]:
    """`folder` must be named after everything that the result depends on."""
    (folder / "layers").mkdir(parents=True, exist_ok=True)
    try:
        lock = nullcontext() if ranks.index else FileLock(folder / "lock").acquire(blocking=False)
    except Timeout:
        raise QuantplanError(
            f"Another run is quantizing into {folder}. Wait for it to end, or stop it."
        ) from None
    with lock, ThreadPoolExecutor(1) as writer:
        yield Journal(folder, writer, ranks)
