"""Rows to windows of one length, so that no padding exists.

With no seed, rows are packed end to end from the first. With one, short rows are packed in a
drawn order, and long rows are cut into blocks of which a spread gives one window each. Sizes are
judged in characters, so that text which is not drawn is never tokenized.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, islice, pairwise
from pathlib import Path
from random import Random
from typing import Any

import torch
from torch import Tensor

from quantplan.data.encoder import Encoder
from quantplan.data.readers import Table, join
from quantplan.data.request import HUB, Request, source_name
from quantplan.data.rows import Row
from quantplan.errors import QuantplanError

BLOCK = 8  # characters in a block for each token of a window; prose has about four to a token


@dataclass
class Cut:
    """Windows without their opening, and how many tokens each row gave to them."""

    windows: list[list[int]] = field(default_factory=list)
    taken: Counter[int] = field(default_factory=Counter)


def pack(
    tables: Iterable[Table], encoder: Encoder, request: Request, role: str
) -> tuple[Tensor, dict[str, Any]]:
    """Windows [samples, length], and what became of the rows. Reads tables until they suffice."""
    cutter = Cutter(encoder, request, role)
    for table in tables:
        cutter.column, cutter.rows = join([(cutter.column, cutter.rows), table])
        cut = cutter.from_start() if request.seed is None else cutter.from_all_over()
        if len(cut.windows) == request.samples:
            return encoder.open_windows(torch.tensor(cut.windows)), cutter.record(cut)

    tokens = sum(map(len, cutter.tokens.values()))
    available = tokens // cutter.width
    remedy = f"set {role}.samples={available}" if available else f"lower {role}.length"
    name = request.source if request.source.startswith(HUB) else source_name(Path(request.source))
    raise QuantplanError(
        f"{name} has {tokens:,} tokens, and {request.samples} windows of {request.length} need "
        f"{request.samples * cutter.width:,}. Give more text{f', or {remedy}' if tokens else ''}."
    )


def spread(count: int, first: int, seed: int | None, role: str) -> Iterator[int]:
    """Each of range(count) once. The `first` that come are one from each equal share of it.

    Of each two neighbours, the seed gives one to calibration and one to evaluation. A role takes
    the other's only when its own run out, so the two can share a file without sharing text.
    """
    coins = Random(f"halves {seed}").randbytes((count + 1) // 2)
    random, side = Random(f"{role} {seed}"), role == "evaluation"
    for half in (side, not side):
        pool = [n for pair, coin in enumerate(coins) if (n := 2 * pair + (coin + half) % 2) < count]
        shares = min(first, len(pool))
        edges = [len(pool) * share // max(shares, 1) for share in range(shares + 1)]
        drawn = [pool[random.randrange(start, stop)] for start, stop in pairwise(edges)]
        yield from drawn
        rest = sorted(set(pool) - set(drawn)) if drawn else pool
        random.shuffle(rest)
        yield from rest
        first -= shares


class Cutter:
    """Takes windows from `rows`, and gives fewer than were asked for only if they lack tokens."""

    def __init__(self, encoder: Encoder, request: Request, role: str) -> None:
        self.encoder, self.role = encoder, role
        self.samples, self.seed = request.samples, request.seed
        self.width = request.length - len(encoder.opening)
        self.column: str | None = None
        self.rows: list[Row] = []
        self.tokens: dict[int, list[int]] = {}  # of the rows that were tokenized whole

    def from_start(self) -> Cut:
        return self._packed(range(len(self.rows)), self.samples)

    def from_all_over(self) -> Cut:
        sizes = list(map(_characters, self.rows))
        block = BLOCK * self.width
        while True:
            long = {row: size // block for row, size in enumerate(sizes) if size >= block}
            share = round(self.samples * sum(sizes[row] for row in long) / max(sum(sizes), 1))
            if share > sum(long.values()):
                break
            cut = self._from_blocks(long, share)
            if len(cut.windows) < share:  # this text has many characters to a token
                block *= 4
                continue
            order = spread(len(sizes), 0, self.seed, self.role)
            short = self._packed((row for row in order if row not in long), self.samples - share)
            if share + len(short.windows) < self.samples:
                break
            return Cut(cut.windows + short.windows, cut.taken + short.taken)
        # Only a source with a few times the tokens that are needed, or fewer, gets here.
        return self._packed(range(len(sizes)), self.samples, whole=True)

    def record(self, cut: Cut) -> dict[str, Any]:
        """Each row is blank, used or dropped. A used row is cut if some of it is in no window."""
        left = [
            len(self.tokens[row]) - taken if row in self.tokens else None
            for row, taken in cut.taken.items()
        ]
        total, blank, used = len(self.rows), self.rows.count(""), len(left)
        counts = {"total": total, "blank": blank, "used": used, "cut": used - left.count(0)}
        return {
            "column": self.column,
            "chat_template": any(not isinstance(self.rows[row], str) for row in cut.taken),
            "rows": counts | {"dropped": total - blank - used},
            "tokens_cut": None if None in left else sum(filter(None, left)),
        }

    def _packed(self, order: Iterable[int], count: int, whole: bool = False) -> Cut:
        """Rows end to end: their first `count` windows, or a spread of those of the `whole`."""
        stream: list[int] = []
        owners: list[int] = []  # the row of each token
        for row in order:
            if len(stream) >= count * self.width and not whole:
                break
            if self.rows[row]:
                ids = self._whole(row)
                stream += ids
                owners += [row] * len(ids)
        available = len(stream) // self.width
        choices = spread(available, count, self.seed, self.role) if whole else range(available)
        cut = Cut()
        for window in sorted(islice(choices, count)):
            span = slice(window * self.width, (window + 1) * self.width)
            cut.windows.append(stream[span])
            cut.taken.update(owners[span])
        return cut

    def _from_blocks(self, blocks: dict[int, int], count: int) -> Cut:
        """A window of unbroken text from each of `count` blocks. `blocks` counts them by row."""
        rows, starts = list(blocks), [0, *accumulate(blocks.values())]
        random, cut = Random(f"{self.role} {self.seed} ends"), Cut()
        texts: dict[int, str] = {}
        for number in islice(spread(starts[-1], count, self.seed, self.role), 2 * count):
            place = bisect_right(starts, number) - 1
            row, index = rows[place], number - starts[place]
            if row not in texts:
                texts[row] = self.encoder.text(self.rows[row])
            text, parts = texts[row], blocks[row]
            if parts == 1:
                ids = self._whole(row)
            else:
                start, stop = (len(text) * edge // parts for edge in (index, index + 1))
                ids = self.encoder.encode(text[start:stop]) + self._ending(row) * (
                    stop == len(text)
                )
            # A block's edge may split a word, so the window keeps away from it. A row's own start
            # and end are whole, and the model should see those too.
            if (spare := len(ids) - self.width) < self.width // 4:
                continue
            ends = [0] * (index == 0) + [spare] * (index == parts - 1)
            offset = random.choice(ends or [spare // 2])
            cut.windows.append(ids[offset : offset + self.width])
            cut.taken[row] += self.width
            if len(cut.windows) == count:
                break
        return cut

    def _whole(self, row: int) -> list[int]:
        if row not in self.tokens:
            text = self.encoder.text(self.rows[row])
            self.tokens[row] = self.encoder.encode(text) + self._ending(row)
        return self.tokens[row]

    def _ending(self, row: int) -> list[int]:
        """A chat template ends its own turns, and the pieces of a stream run on."""
        return self.encoder.separator if self.column and isinstance(self.rows[row], str) else []


def _characters(row: Row) -> int:
    """For a chat, an estimate that spares rendering it."""
    return len(row) if isinstance(row, str) else len(str(row)) + len(str(row.tools or ""))
