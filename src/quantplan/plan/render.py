"""A plan as a tree of text."""

from collections.abc import Iterator, Sequence
from typing import Any

from quantplan.plan.compiler import ModuleSpec
from quantplan.plan.grammar import ROLES, join

_ANSI = {"quantize": 32, "excluded": 33, "capture": 35, "container": 34}
_DIM = 2


def labels(spec: ModuleSpec) -> list[str]:
    """What is declared of a path, in words."""
    words = ["container"] if spec.container else []
    if spec.candidate:
        words += ["quantize", f"group={spec.group}"]
    elif not spec.quantize:
        words.append("capture" if spec.capture_only else "excluded")
    if spec.roles:
        words.append(f"roles={','.join(spec.roles)}")
    words += [f for f in spec.flags if not f.isdigit() and f not in ("!", "?", *ROLES)]
    if spec.aliases:
        words.append(f"aliases={','.join(spec.aliases)}")
    return words


def render_tree(specs: Sequence[ModuleSpec], color: bool, max_depth: int | None) -> list[str]:
    declared = {spec.template: spec for spec in specs}
    root: dict[str, Any] = {}
    for template in declared:
        node = root
        for part in template.split("."):
            node = node.setdefault(part, {})

    def tag(word: str) -> str:
        return f" \033[{_ANSI.get(word, _DIM)}m[{word}]\033[0m" if color else f" [{word}]"

    def lines(node: dict[str, Any], parent: str, indent: str, depth: int) -> Iterator[str]:
        for index, (name, children) in enumerate(node.items(), 1):
            path, last = join(parent, name), index == len(node)
            tags = "".join(map(tag, labels(declared[path]))) if path in declared else ""
            cut = bool(children) and max_depth is not None and depth >= max_depth
            yield f"{indent}{'└─' if last else '├─'} {name}{tags}{' …' if cut else ''}"
            if not cut:
                yield from lines(children, path, indent + ("   " if last else "│  "), depth + 1)

    return list(lines(root, "", "", 1))
