"""How each kind of stored file is brought from an older version to today's.

A kind is a file's name without its suffix, such as `metrics` or `ledger`, or else `codes`,
`reference` or `definition`. Every kind starts at version 1, and each step listed here adds one.
"""

from collections.abc import Callable
from typing import Any

MIGRATIONS: dict[str, list[Callable[[Any], Any]]] = {}
