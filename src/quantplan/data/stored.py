"""Windows of tokens on disk, with their record. Who reads them needs no tokenizer or reader."""

from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from quantplan.artifacts import read_table, write_json, write_table

TOKENS = "tokens.parquet"
RECORD = "record.json"


def store_tokens(folder: Path, windows: Tensor, record: dict[str, Any]) -> None:
    """`windows` is [samples, length]."""
    ids = pa.array(windows.tolist(), pa.list_(pa.int32()))
    write_table(folder / TOKENS, pa.table({"ids": ids}))
    write_json(folder / RECORD, record)


def read_tokens(folder: Path) -> Tensor:
    """The stored windows, int64 [samples, length]."""
    return torch.tensor(read_table(folder / TOKENS)["ids"].to_pylist())
