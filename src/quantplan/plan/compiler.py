"""From a frozen tree to one record per declared path, and the order to process them in."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from quantplan.plan.grammar import (
    EXPERT,
    ROLES,
    Entry,
    FrozenDict,
    Token,
    join,
    parse_token,
    place_of,
    refuse,
    variants,
)

# For declarations with no role tag. It never makes an undeclared path match.
_ROLES_BY_NAME = {f"{role}_proj": (role,) for role in ROLES} | {
    "w1": ("gate",),
    "w3": ("up",),
    "w2": ("down",),
    "gate_up_proj": ("gate", "up"),
}

Blocks = dict[int, list[str]]


@dataclass(frozen=True)
class ModuleSpec:
    """Everything that a tree says about one path of a decoder layer."""

    template: str  # layer-relative, with {expert_index} for an expert's number
    flags: tuple[str, ...]
    roles: tuple[str, ...]
    quantize: bool  # no ! or ? forbids it; true of a plain parent as well
    capture_only: bool
    container: bool  # declared as a parent
    group: int | None  # None unless it is declared as a leaf
    aliases: tuple[str, ...]  # its names in checkpoints, relative to `parent`
    parent: str  # the key it is declared under, which scopes its in= tag
    place: str = field(default="", compare=False, repr=False)

    @property
    def candidate(self) -> bool:
        """Whether it is a matrix to quantize, and not merely the parent of some."""
        return self.quantize and self.group is not None

    @property
    def input_tag(self) -> str | None:
        return next((flag[3:] for flag in self.flags if flag.startswith("in=")), None)


@dataclass(frozen=True)
class _Mention:
    """One token. A path may have several: a key, a repeated leaf, another variant."""

    text: str
    token: Token
    parent: str
    leaf: bool
    variant: int


class _Walk:
    def __init__(self) -> None:
        self.mentions: dict[str, list[_Mention]] = defaultdict(list)
        self.variant = 0

    def mention(self, text: str, token: Token, parent: str, leaf: bool) -> str:
        if token.name == "#" and (not parent or EXPERT in parent):
            refuse(text, 'an expert index "#" needs a parent, and cannot lie inside another')
        path = join(parent, EXPERT if token.name == "#" else token.name)
        self.mentions[path].append(_Mention(text, token, parent, leaf, self.variant))
        return path

    def leaves(self, leaves: tuple[str, ...], path: str) -> Blocks:
        blocks: Blocks = defaultdict(list)
        for text in leaves:
            token = parse_token(text)
            if not token.name:
                refuse(text, f"the leaf {text!r} has no name")
            key = self.mentions[path][-1] if path else None
            if key and token.name in (key.token.name, key.token.name.rpartition(".")[2]):
                self.mentions[path].append(_Mention(text, token, key.parent, True, self.variant))
                blocks[token.group or 0].append(path)
            else:
                blocks[token.group or 0].append(self.mention(text, token, path, leaf=True))
        return blocks

    def keys(self, keys: FrozenDict, parent: str) -> Blocks:
        """Keys follow one another, except that those with the same number share their blocks."""
        slots: dict[int | str, Blocks] = {}
        for text, entry in keys.items():
            token = parse_token(text)
            if not token.name and not all(flag.isdigit() for flag in token.flags):
                refuse(text, f"{text!r}: the empty key takes no tag but a number")
            path = self.mention(text, token, parent, leaf=False) if token.name else parent
            slot = slots.setdefault(text if token.group is None else token.group, defaultdict(list))
            if not token.quantize:
                slot[0].append(path)
            for number, paths in self.entry(entry, path).items():
                slot[number] += paths
        ascending = iter(sorted(name for name in slots if isinstance(name, int)))
        blocks: Blocks = {}
        for name in slots:
            slot = slots[next(ascending) if isinstance(name, int) else name]
            start = max(blocks, default=-1) + 1
            blocks |= {start + number: paths for number, paths in slot.items()}
        return blocks

    def entry(self, entry: Entry, path: str) -> Blocks:
        return self.leaves(entry, path) if isinstance(entry, tuple) else self.keys(entry, path)


def _conflict(a: _Mention, b: _Mention) -> str | None:
    """What two tokens for one path disagree about."""
    if (a.leaf and a.token.quantize and not b.token.quantize) or (
        b.leaf and b.token.quantize and not a.token.quantize
    ):
        return "whether to quantize it"
    roles = [{flag for flag in m.token.flags if flag in ROLES} for m in (a, b)]
    if all(roles) and roles[0] != roles[1]:
        return "its role"
    if len({flag for m in (a, b) for flag in m.token.flags if flag.startswith("in=")}) > 1:
        return "its input"
    same_tree = a.leaf and b.leaf and a.variant == b.variant
    return "its group" if same_tree and (a.token.group or 0) != (b.token.group or 0) else None


def _spec(path: str, mentions: list[_Mention], parents: set[str]) -> ModuleSpec:
    for index, later in enumerate(mentions):
        for earlier in mentions[:index]:
            if subject := _conflict(earlier, later):
                refuse(
                    later.text,
                    f"{later.text!r} and {earlier.text!r} ({place_of(earlier.text)}) both declare "
                    f"{path}, and disagree about {subject}. Keep one.",
                )
    flags = tuple(dict.fromkeys(flag for m in mentions for flag in m.token.flags))
    leaf = next((m for m in mentions if m.leaf), None)
    quantize = all(m.token.quantize for m in mentions)
    container = path in parents or (leaf is None and quantize)
    by_name = _ROLES_BY_NAME.get(path.rpartition(".")[2], ()) if leaf else ()
    return ModuleSpec(
        template=path,
        flags=flags,
        roles=tuple(flag for flag in flags if flag in ROLES) or by_name,
        quantize=quantize,
        capture_only="?" in flags,
        container=container,
        group=(leaf.token.group or 0) if leaf else None,
        aliases=tuple(dict.fromkeys(alias for m in mentions for alias in m.token.aliases)),
        parent=mentions[0].parent,
        place=place_of((leaf or mentions[0]).text),
    )


def compile_tree(
    tree: tuple[Any, ...],
) -> tuple[tuple[ModuleSpec, ...], tuple[tuple[str, ...], ...]]:
    """The specs in declared order, and the templates of all owners, block by block."""
    walk, blocks = _Walk(), []
    seen: set[str] = set()
    for index, variant in enumerate(variants(tree)):
        walk.variant = index
        for _, paths in sorted(walk.keys(variant[-1], "").items()):
            if fresh := tuple(dict.fromkeys(path for path in paths if path not in seen)):
                blocks.append(fresh)
                seen.update(fresh)
    parents = {m.parent for mentions in walk.mentions.values() for m in mentions}
    specs = tuple(_spec(path, mentions, parents) for path, mentions in walk.mentions.items())
    return specs, tuple(blocks)
