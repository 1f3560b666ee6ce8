"""SentencePiece's BPE, which joins whichever neighbours make the piece of the highest score."""

import struct
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import TokenType

from quantplan.errors import QuantplanError
from quantplan.formats.gguf.vocabulary_bytes import steps, unknown

SPACE = "▁"
BYTES = frozenset(f"<0x{byte:02X}>" for byte in range(256))
_BPE = 2  # of SentencePiece's model types


@dataclass(frozen=True)
class Pieces:
    """What tokenizer.model holds. GGUF numbers the types of token as SentencePiece does."""

    texts: list[str]
    scores: list[float]
    types: list[TokenType]
    space_prefix: bool


def read_pieces(path: Path) -> Pieces:
    """The numbers are those of the fields in sentencepiece_model.proto."""
    try:
        fields = list(_fields(path.read_bytes()))
        pieces = [dict(_fields(value)) for number, value in fields if number == 1]
        trainer, normalizer = (dict(_fields(dict(fields)[number])) for number in (2, 3))
        read = Pieces(
            [piece[1].decode() for piece in pieces],
            [struct.unpack("<f", piece.get(2, bytes(4)))[0] for piece in pieces],
            [TokenType(piece.get(3, TokenType.NORMAL)) for piece in pieces],
            space_prefix=bool(normalizer.get(3, True)),
        )
    except (LookupError, ValueError, TypeError, AttributeError, struct.error):
        raise QuantplanError(
            f"{path} is not a SentencePiece model. Restore it, or save the tokenizer again with "
            "transformers, which writes tokenizer.json."
        ) from None
    features = {
        "a model type other than BPE": trainer.get(3) != _BPE,
        "spaces after words": trainer.get(24),
        "no byte fallback": not trainer.get(35),
        "normalization rules": normalizer.get(2),
        "removal of repeated spaces": normalizer.get(4, True),
    }
    if found := [feature for feature, present in features.items() if present]:
        raise unknown("SentencePiece settings", found)
    return read


def space_prefix(tokenizer: dict[str, Any]) -> bool:
    """Whether a tokenizer.json puts a space before the text. Beyond that it may only mark them."""
    prefix = marked = False
    for step in steps(tokenizer.get("normalizer")):
        match step:
            case {"type": "Prepend", "prepend": "▁"}:
                prefix = True
            case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                marked = True
            case _:
                raise unknown("normalizer", step)
    for step in steps(tokenizer.get("pre_tokenizer")):
        match step:
            case {"type": "Metaspace", "replacement": "▁", "split": False}:
                prefix, marked = prefix or step.get("prepend_scheme") != "never", True
            case {"type": "Split", "pattern": {"String": " "}} if marked:
                pass  # no space is left to split at
            case _:
                raise unknown("pre-tokenizer", step)
    if not marked:
        raise unknown("normalizer", tokenizer.get("normalizer"))
    return prefix


def scores_of(merges: list[list[str]], normal: Collection[str]) -> dict[str, float] | None:
    """Scores that join pieces in the order of `merges`, if there are such.

    Scores allow every way of joining two pieces into a third, so the merges must list them all.
    """
    listed = {(left, right) for left, right in merges}
    for piece in normal:
        for cut in range(1, len(piece)):
            left, right = piece[:cut], piece[cut:]
            if left in normal and right in normal and (left, right) not in listed:
                return None
    return {left + right: -float(rank) for rank, (left, right) in reversed(list(enumerate(merges)))}


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """The number and value of each field of a protocol buffer: an integer, or bytes."""
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        if tag & 7 == 0:
            value, at = _varint(message, at)
            yield tag >> 3, value
        else:
            size, at = _varint(message, at) if tag & 7 == 2 else ({1: 8, 5: 4}[tag & 7], at)
            yield tag >> 3, message[at : at + size]
            at += size


def _varint(message: bytes, at: int) -> tuple[int, int]:
    value = 0
    for count in range(10):
        value |= (message[at + count] & 0x7F) << 7 * count
        if message[at + count] < 0x80:
            return value, at + count + 1
    raise ValueError("an integer of over 64 bits")
