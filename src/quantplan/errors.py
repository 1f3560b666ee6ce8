"""The error that users are meant to read, and which faults may pass by themselves."""

import re
from collections.abc import Iterable


class QuantplanError(ValueError):
    """A fault in the user's input. The message names the cause and the remedy."""


class TransientError(QuantplanError):
    """A fault of the moment, such as a network that is down. The input may be sound."""


# torch raises a RuntimeError, which only its text tells apart, when an allocation fails.
_NO_MEMORY = re.compile(
    r"out of memory|(can't|cannot) allocate memory|not enough memory|bad_alloc|ALLOC_FAILED", re.I
)


def is_transient(error: BaseException) -> bool:
    """Whether `error`, or one that led to it, came from the machine and not from the model.

    The next run may not meet it, so it must stop a stage and never be recorded as a result.
    """
    kinds = (MemoryError, OSError, KeyboardInterrupt, TransientError)
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or link.__context__
    return any(
        isinstance(e, kinds) or (isinstance(e, RuntimeError) and _NO_MEMORY.search(str(e)))
        for e in chain
    )


def some(names: Iterable[str], limit: int = 3) -> str:
    """The first few of `names`, for a message that must stay short."""
    names = list(names)
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
