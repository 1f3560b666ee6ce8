"""Markdown in which users' names stay text."""

import json
import re
from collections.abc import Iterable, Sequence


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def code(value: object) -> str:
    """A code span on one line. What is not a string is shown as JSON."""
    text = value if isinstance(value, str) and value.strip() else json.dumps(value)
    text = " ".join(text.splitlines())
    fence, pad = _fence(text, 1), " " if "`" in text else ""
    return f"{fence}{pad}{text}{pad}{fence}"


def block(text: str, language: str) -> str:
    fence = _fence(text, 3)
    return f"{fence}{language}\n{text}\n{fence}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        "| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines
    )
