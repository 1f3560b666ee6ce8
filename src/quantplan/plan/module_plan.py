"""The compiled inventory of a decoder layer, and the questions that it answers."""

import json
import os
import re
import sys
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TextIO

from quantplan.plan.compiler import ModuleSpec, compile_tree
from quantplan.plan.grammar import EXPERT, freeze_tree
from quantplan.plan.render import render_tree

__all__ = ["ModulePlan", "ModuleSpec"]


@dataclass(frozen=True, repr=False)
class ModulePlan:
    """Paths are relative to a decoder layer and name modules: `self_attn.q_proj`."""

    specs: tuple[ModuleSpec, ...]
    blocks: tuple[tuple[str, ...], ...]  # every owner's template, in the order of processing

    @classmethod
    def from_tree(cls, tree: Any) -> "ModulePlan":
        return cls(*compile_tree(freeze_tree(tree)))

    @cached_property
    def _by_template(self) -> dict[str, ModuleSpec]:
        return {spec.template: spec for spec in self.specs}

    def find(self, path: str) -> ModuleSpec | None:
        """The declaration of exactly this path. Any number fits where an expert's index goes."""
        numbers = re.finditer(r"(?<=\.)(0|[1-9][0-9]*)(?=\.|\Z)", path)
        templates = [path, *(path[: n.start()] + EXPERT + path[n.end() :] for n in numbers)]
        return next((self._by_template[t] for t in templates if t in self._by_template), None)

    def roles(self, path: str) -> tuple[str, ...]:
        spec = self.find(path)
        return spec.roles if spec else ()

    def role_paths_in_parent(self, parent: str, role: str) -> tuple[str, ...]:
        """The direct children of `parent` (a template, for experts) that have `role`."""
        return tuple(
            spec.template
            for spec in self.specs
            if role in spec.roles and spec.template.rpartition(".")[0] == parent
        )

    def child_roles(self, parent: str, role: str) -> tuple[str, ...]:
        return tuple(path.rpartition(".")[2] for path in self.role_paths_in_parent(parent, role))

    def moe_roots(self) -> tuple[ModuleSpec, ...]:
        return tuple(spec for spec in self.specs if "moe" in spec.flags)

    def is_moe(self, path: str) -> bool:
        spec = self.find(path)
        roots = tuple(f"{root.template}." for root in self.moe_roots())
        return spec is not None and f"{spec.template}.".startswith(roots)

    def expert_containers(self) -> tuple[str, ...]:
        return tuple(spec.parent for spec in self.specs if spec.template.endswith(EXPERT))

    def shared_expert_containers(self) -> tuple[str, ...]:
        """Whole MLPs beneath a MoE root that are not routed, whatever they are called."""
        roots = tuple(f"{root.template}." for root in self.moe_roots())
        parents = [spec.template.rpartition(".")[0] for spec in self.specs if "down" in spec.roles]
        return tuple(
            parent
            for parent in dict.fromkeys(parents)
            if parent.startswith(roots)
            and EXPERT not in parent
            and (self.child_roles(parent, "up") or self.child_roles(parent, "gate"))
        )

    def expert_root(self, path: str) -> str | None:
        """The routed expert that a declared path belongs to, such as `mlp.experts.3`."""
        spec = self.find(path)
        if spec is None or EXPERT not in spec.template:
            return None
        return ".".join(path.split(".")[: spec.template.split(".").index(EXPERT) + 1])

    def is_expert(self, path: str) -> bool:
        return self.expert_root(path) is not None

    def same_moe_family(self, a: str, b: str) -> bool:
        root = self.expert_root(a)
        return root is not None and EXPERT not in root and root == self.expert_root(b)

    def summary(self) -> dict[str, Any]:
        """Counts of declarations. The counts of real tensors are in reports/coverage.json."""
        return {
            "spec_count": len(self.specs),
            "quantized_count": sum(spec.quantize for spec in self.specs),
            "candidate_count": sum(spec.candidate for spec in self.specs),
            "excluded_count": sum(not (s.quantize or s.capture_only) for s in self.specs),
            "capture_only_count": sum(spec.capture_only for spec in self.specs),
            "moe_roots": [spec.template for spec in self.moe_roots()],
            "expert_containers": list(self.expert_containers()),
            "shared_expert_containers": list(self.shared_expert_containers()),
        }

    def to_dict(self) -> dict[str, Any]:
        specs = [
            {k: list(v) if isinstance(v, tuple) else v for k, v in vars(s).items() if k != "place"}
            for s in self.specs
        ]
        return {"summary": self.summary(), "specs": specs}

    def to_json(self, indent: int | None = None) -> str:
        return json.dumps(self.to_dict(), indent=indent)

    def render(
        self, color: bool | None = None, max_depth: int | None = None, show_summary: bool = True
    ) -> str:
        """The plan as a tree; by default in colour only if standard output is a terminal."""
        if color is None:
            color = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        lines = render_tree(self.specs, color, max_depth)
        return "\n".join([repr(self), *lines] if show_summary else lines)

    def print(
        self,
        file: TextIO | None = None,
        color: bool | None = None,
        max_depth: int | None = None,
        show_summary: bool = True,
    ) -> None:
        print(self.render(color, max_depth, show_summary), file=file)

    def __str__(self) -> str:
        return self.render(color=False)

    def __repr__(self) -> str:
        return (
            "ModulePlan({spec_count} declarations: {candidate_count} to quantize, "
            "{excluded_count} excluded, {capture_only_count} capture-only)"
        ).format(**self.summary())
