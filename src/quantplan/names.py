"""Names that repeat over layers and experts, written once."""

import difflib
import re
from collections.abc import Iterable
from itertools import groupby

_INDEX = re.compile(r"(?<![^.])[0-9]+(?![^.])")


def collapse(name: str) -> str:
    """`model.layers.3.mlp.experts.7.w1` as `model.layers.#.mlp.experts.#.w1`."""
    return _INDEX.sub("#", name)


def indices(name: str) -> list[int]:
    return list(map(int, _INDEX.findall(name)))


def spans(numbers: Iterable[int]) -> str:
    """`0-2,5` for 0, 1, 2 and 5."""
    ordered = enumerate(sorted(set(numbers)))
    runs = ([n for _, n in run] for _, run in groupby(ordered, lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def distinct(names: Iterable[str]) -> list[str]:
    """The first name of each pattern."""
    first: dict[str, str] = {}
    for name in names:
        first.setdefault(collapse(name), name)
    return list(first.values())


def nearest(name: str, names: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name, distinct(names), n=1, cutoff=0)), None)


def size(nbytes: float) -> str:
    """`1.5 GB`, in powers of ten as on the Hub."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes / 1e3:.1f} kB"
