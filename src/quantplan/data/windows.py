"""Rows packed end to end and cut into windows, so that no padding exists."""

from collections.abc import Iterable
from pathlib import Path
from random import Random
from typing import Any

import torch
from torch import Tensor

from quantplan.data.encoder import Encoder
from quantplan.data.readers import read_rows
from quantplan.data.request import Request
from quantplan.errors import QuantplanError


def pack(
    files: Iterable[Path], encoder: Encoder, request: Request, role: str, random: Random
) -> tuple[Tensor, dict[str, Any]]:
    """Windows [samples, length], and what became of the rows of the files that were opened."""
    width = request.length - len(encoder.opening)
    needed = request.samples * width
    stream: list[int] = []
    sizes: list[int] = []  # the tokens of each row in the stream
    total = blank = 0
    column, chat = None, False
    for path in files:
        column, rows = read_rows(path, request.column)
        total, blank = total + len(rows), blank + rows.count("")
        if request.seed is not None:
            random.shuffle(rows)
        for row in filter(None, rows):
            chat = not isinstance(row, str)
            # A chat template ends its own turns, and the pieces of a stream run on.
            ids = encoder.encode(row) + (encoder.separator if column and not chat else [])
            stream += ids
            sizes.append(len(ids))
            if len(stream) >= needed:
                break
        if len(stream) >= needed:
            break

    available = len(stream) // width
    if available < request.samples:
        remedy = f"set {role}.samples={available}" if available else f"lower {role}.length"
        raise QuantplanError(
            f"{request.source} has {len(stream):,} tokens, and {request.samples} windows of "
            f"{request.length} need {needed:,}. Give more text{f', or {remedy}' if stream else ''}."
        )
    chosen = list(range(request.samples))
    if request.seed is not None:
        chosen = sorted(random.sample(range(available), request.samples))
    positions = torch.tensor(chosen)[:, None] * width + torch.arange(width)
    windows = encoder.open_windows(torch.tensor(stream)[positions])
    counts = _count(torch.tensor(sizes), positions, total, blank)
    return windows, {"column": column, "chat_template": chat} | counts


def _count(sizes: Tensor, positions: Tensor, total: int, blank: int) -> dict[str, Any]:
    """Each row is blank, used or dropped. A used row is cut if some of it is in no window."""
    row_at = torch.repeat_interleave(sizes)
    taken = row_at[positions].flatten().bincount(minlength=len(sizes))
    left = (sizes - taken)[taken > 0]
    rows = {"total": total, "blank": blank, "used": len(left), "cut": int((left > 0).sum())}
    return {"rows": rows | {"dropped": total - blank - len(left)}, "tokens_cut": int(left.sum())}
