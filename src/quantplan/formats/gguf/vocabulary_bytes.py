"""Byte-level BPE: the name under which llama.cpp knows a pre-tokenizer.

A GGUF file holds only the name, and a wrong one splits text differently without complaint. So it
is found from what tokenizer.json says that the tokenizer does, and anything else is refused.
"""

import json
from typing import Any

from quantplan.errors import QuantplanError

Step = dict[str, Any]

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_SIGNS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_PATHS = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"


def _any(*patterns: str) -> str:
    return "|".join(patterns)


DIGIT = r"\p{N}"
THREE_DIGITS = r"\p{N}{1,3}"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
CL100K = _any(_SUFFIX, _LEAD + r"\p{L}+", THREE_DIGITS, _SIGNS, _SPACES)
O200K = _any(*(f"{word}{_SUFFIX}?" for word in _CASED), THREE_DIGITS, _PATHS, _SPACES)
TEKKEN = _any(*_CASED, DIGIT, _PATHS, _SPACES)
QWEN2 = _any(_SUFFIX, _LEAD + r"\p{L}+", DIGIT, _SIGNS, _SPACES)
QWEN35 = _any(_SUFFIX, _LEAD + r"[\p{L}\p{M}]+", DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES)
DEEPSEEK3 = (
    THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    _any(
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+""",
        r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
        r" ?[\p{P}\p{S}]+[\r\n]*",
        _SPACES,
    ),
)

# By the patterns that split text in turn, and by whether a word that is a token skips the merges.
NAMES: dict[tuple[tuple[str, ...], bool], str] = {
    ((GPT2,), False): "gpt-2",
    ((DIGIT, GPT2), False): "smollm",
    ((CL100K,), False): "dbrx",
    ((CL100K,), True): "llama-bpe",
    ((QWEN2,), False): "qwen2",
    ((QWEN35,), False): "qwen35",
    ((TEKKEN,), True): "tekken",
    ((O200K,), False): "gpt-4o",
    # llama.cpp always merges here, which differs only for a token that its merges do not reach.
    ((O200K,), True): "gpt-4o",
    (DEEPSEEK3, False): "deepseek-v3",
}


def steps(part: Step | None) -> list[Step]:
    """A normalizer, pre-tokenizer or post-processor as a flat list."""
    if not part or part["type"] != "Sequence":
        return [part] if part else []
    inner = part.get("normalizers") or part.get("pretokenizers") or part.get("processors") or []
    return [step for member in inner for step in steps(member)]


def unknown(what: str, part: Any) -> QuantplanError:
    return QuantplanError(
        f"No tokenizer that is proven in llama.cpp has this model's {what}: "
        f"{json.dumps(part)[:400]}. A GGUF file could split text into other tokens than the "
        "model was trained on. Choose another format."
    )


def pre_tokenizer_name(tokenizer: dict[str, Any]) -> str:
    # llama.cpp does not normalize, but nearly all text is in NFC already.
    if any(step["type"] != "NFC" for step in steps(tokenizer.get("normalizer"))):
        raise unknown("normalizer", tokenizer["normalizer"])
    parts = steps(tokenizer.get("pre_tokenizer"))
    patterns = tuple(pattern for step in parts for pattern in _patterns(step))
    name = NAMES.get((patterns, bool(tokenizer["model"].get("ignore_merges"))))
    if name is None or parts[-1]["type"] != "ByteLevel":
        raise unknown("pre-tokenizer", tokenizer.get("pre_tokenizer"))
    return name


def _patterns(step: Step) -> list[str]:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [GPT2] if step.get("use_regex", True) else []
        case {"type": "Digits", "individual_digits": True}:
            return [DIGIT]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"} | {
            # Keeping only the matches is the same, since every listed pattern matches all text.
            "type": "Split",
            "pattern": {"Regex": pattern},
            "behavior": "Removed",
            "invert": True,
        }:
            return [pattern.replace("\r", r"\r").replace("\n", r"\n")]
    raise unknown("pre-tokenizer", step)
