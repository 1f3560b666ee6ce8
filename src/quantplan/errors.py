"""The one error that users are meant to read."""

from collections.abc import Iterable


class QuantplanError(ValueError):
    """A fault in the user's input. The message names the cause and the remedy."""


def some(names: Iterable[str], limit: int = 3) -> str:
    """The first few of `names`, for a message that must stay short."""
    names = list(names)
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
