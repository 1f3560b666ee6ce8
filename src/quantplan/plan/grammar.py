"""The syntax of module trees: tokens such as `gate_proj|w1:0:gate:in=x`, and how they nest."""

import ast
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from quantplan.errors import QuantplanError

EXPERT = "{expert_index}"
ROLES = ("q", "k", "v", "o", "gate", "up", "down")
MAX_DEPTH = 24

_PATH = re.compile(r"[\w-]+(\.[\w-]+)*", re.ASCII)
_FLAG = re.compile(r"[!?]|\d{1,6}|[A-Za-z_][\w.-]*(=[\w.,/+-]+)?", re.ASCII)


class Located(str):
    """Text that remembers its `file:line`, through every merge, for the sake of errors."""

    place = ""


class FrozenDict(dict[str, Any]):
    """A mapping that cannot change, yet still compares, pickles and dumps as a dict."""

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("an effective module tree cannot be changed")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        return FrozenDict, (dict(self),)


Entry = tuple[str, ...] | FrozenDict
"""What a key holds: its leaves, or more keys."""


def locate(text: str, place: str) -> Located:
    located = Located(text)
    located.place = place
    return located


def place_of(text: object) -> str:
    return getattr(text, "place", "module_tree")


def refuse(at: object, problem: str) -> NoReturn:
    raise QuantplanError(f"{place_of(at)}: {problem}")


@dataclass(frozen=True)
class Token:
    name: str  # the runtime path; "" keeps the parent, "#" stands for an expert's index
    aliases: tuple[str, ...]
    flags: tuple[str, ...]

    @property
    def group(self) -> int | None:
        return next((int(flag) for flag in self.flags if flag.isdigit()), None)

    @property
    def quantize(self) -> bool:
        return "!" not in self.flags and "?" not in self.flags


def parse_token(text: str) -> Token:
    names, *flags = text.split(":")
    name, *aliases = names.split("|")
    for path in [name, *aliases] if aliases or name not in ("", "#") else []:
        if "#" in path:
            refuse(text, f'in {text!r}, "#" must be a key of its own: experts: {{"#": [...]}}')
        if "*" in path:
            refuse(text, f"in {text!r}, * is not a wildcard. Declare each module by name.")
        if not _PATH.fullmatch(path):
            refuse(text, f"in {text!r}, {path!r} is not a module path such as self_attn.q_proj")
    for flag in flags:
        if not _FLAG.fullmatch(flag):
            refuse(text, f"in {text!r}, {flag!r} is not a number, !, ?, a word or word=value")
    if len({flag for flag in flags if flag.startswith("in=")}) > 1:
        refuse(text, f"{text!r} has two in= tags, but a module has one input")
    return Token(name, tuple(aliases), tuple(flags))


def python_literal(text: str) -> Any:
    """Read a tree, or overrides keyed by `METHOD.AWQ`, pasted from Python. Nothing is run."""
    try:
        return ast.literal_eval(re.sub(r"\bMETHOD\.(\w+)(?=\s*:)", r'"\1"', text.strip()))
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError) as error:
        refuse(text, f"this is neither a list nor a Python literal ({error})")


def _text(value: object, parent: str) -> Located:
    """A token, checked. One that came from Python is placed by the keys above it."""
    if isinstance(value, bool) or not isinstance(value, str | int):
        refuse(parent, f'expected a name, found {value!r:.60}. Is there a "#" without quotes?')
    below = f"{place_of(parent)} > {parent}" if parent else place_of(parent)
    text = value if isinstance(value, Located) else locate(str(value), below)
    parse_token(text)
    return text


def freeze_entry(value: object, key: str, depth: int = 0) -> Entry:
    """A checked, immutable copy of what `key` holds."""
    if depth > MAX_DEPTH:
        refuse(key, f"the tree is nested more than {MAX_DEPTH} deep")
    if isinstance(value, Mapping):
        keys = [_text(child, key) for child in value]
        return FrozenDict(
            (child, freeze_entry(held, child, depth + 1))
            for child, held in zip(keys, value.values(), strict=True)
        )
    leaves = value if isinstance(value, list | tuple) else [value]
    return tuple(_text(leaf, key) for leaf in leaves)


def variants(tree: Any) -> tuple[tuple[Any, ...], ...]:
    """The complete trees in `tree`, which is one of them or a list of them."""
    several = all(isinstance(item, list | tuple) for item in tree)
    return tuple(tree) if several else (tree,)


def freeze_tree(tree: Any, place: str = "module_tree") -> tuple[Any, ...]:
    """A checked, immutable copy of `[*prefix, "#", {layer}]`, or of a list of such variants."""
    if isinstance(tree, str):
        tree = python_literal(tree)
    top = locate("", place)
    if not isinstance(tree, list | tuple) or not tree:
        refuse(top, "an explicit module tree is required. `quantplan draft MODEL` writes one.")
    frozen = []
    for variant in variants(tree):
        if len(variant) < 3 or variant[-2] != "#" or not isinstance(variant[-1], Mapping):
            refuse(top, 'a tree reads [model, layers, "#", {one layer}], with "#" in quotes')
        prefix = [_text(part, top) for part in variant[:-2]]
        if any(parse_token(part).name in ("", "#") for part in prefix):
            refuse(top, 'the path before "#" must name the list of decoder layers')
        frozen.append((*prefix, "#", freeze_entry(variant[-1], top)))
    return tuple(frozen) if isinstance(tree[0], list | tuple) else frozen[0]


def decoder_prefix(variant: tuple[Any, ...]) -> str:
    return ".".join(parse_token(part).name for part in variant[:-2])


def join(*parts: str) -> str:
    return ".".join(part for part in parts if part)
