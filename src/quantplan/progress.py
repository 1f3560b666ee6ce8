"""Progress that shows on a terminal, in a notebook and in a log."""

import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def track(items: Iterable[T], description: str, total: int) -> Iterable[T]:
    """Yield `items` under a bar; where no bar can be redrawn, print a line at each tenth."""
    # A bar of plain text needs none of the widgets that a notebook may lack.
    if total and (sys.stderr.isatty() or "ipykernel" in sys.modules):
        yield from tqdm(items, description, total, dynamic_ncols=sys.stderr.isatty())
        return
    for done, item in enumerate(items, 1):
        yield item
        if done * 10 // total > (done - 1) * 10 // total:
            print(f"{description}: {done}/{total}", file=sys.stderr, flush=True)
