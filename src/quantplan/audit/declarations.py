"""Holds the owners table against a definition: every loaded key needs a declaration."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache

from quantplan.audit.rows import Row
from quantplan.errors import QuantplanError, some
from quantplan.names import collapse, nearest, spans
from quantplan.plan.definition import Config, EffectivePlan
from quantplan.plan.grammar import EXPERT, decoder_prefix, variants
from quantplan.plan.module_plan import ModulePlan, ModuleSpec

SHOWN = 5


class Declarations:
    """What a plan says of each row."""

    def __init__(self, plan: EffectivePlan) -> None:
        self.plan = plan
        self.find = cache(plan.module_plan.find)

    def of(self, row: Row) -> ModuleSpec | None:
        """The declaration that decides a decoder row's fate: its tensor's, or else its owner's."""
        own = self.find(row.tensor_path)
        if own is not None and not own.quantize:
            return own
        spec = self.find(row.path)
        if spec is None and row.expert is not None:
            whole = self.find(row.tensor_path.rpartition(".")[0])
            return whole if whole and not (whole.quantize or whole.container) else None
        return spec if spec and (spec.candidate or not spec.quantize) else None

    def covers(self, row: Row) -> bool:
        if row.region == "decoder":
            return self.of(row) is not None
        find = self.plan.definition.find_outside
        return row.region == "unloaded" or bool(find(row.owner) or find(row.tensor))

    def undeclared(self, row: Row) -> str:
        """Why a row is not covered, and the line that would cover it."""
        if row.region == "outside":
            name = row.owner or row.tensor
            near = nearest(name, (token.name for token in self.plan.definition.outside_owners))
            top = name.split(".")[: 2 if name.startswith("model.") else 1]
            entry = name if collapse(name) == name else ".".join(top) + ":subtree"
            line = f"outside: [{entry}]"
        else:
            near = nearest(row.path, (spec.template for spec in self.plan.module_plan.specs))
            line = f"add: {self._declaration(row)}"
        return (
            f"{row.key}\n  runtime owner:    {row.owner or '(the model itself)'}\n"
            f"  nearest declared: {near or '(none)'}\n  line to add:      {line}"
        )

    def _declaration(self, row: Row) -> str:
        # A parent's own parameter is named alone, so that its other tensors stay unexplained.
        direct = not row.path or self.find(row.path) is not None
        *keys, leaf = (row.tensor_path if direct else row.path).split(".")
        if row.expert is not None and not direct and str(row.expert) in keys:
            keys[len(keys) - 1 - keys[::-1].index(str(row.expert))] = '"#"'
        if not keys or keys[-1] == leaf:
            keys.append(leaf)
        text = f"[{leaf}:0]" if row.is_matrix and not direct else f"[{leaf}:!]"
        for key in reversed(keys):
            text = f"{{{key}: {text}}}"
        return text


def _uncovered(rows: Sequence[Row], declarations: Declarations) -> Iterator[str]:
    definition, prefixes = declarations.plan.definition, declarations.plan.decoder_prefixes
    if not any(row.region == "decoder" for row in rows):
        stacks = [c.split(".#")[0] for row in rows if ".#" in (c := collapse(row.owner))]
        yield (
            f"No tensor lies under {' or '.join(prefixes)}, the decoder that {definition.place} "
            f"declares. This model has layers under: {some(dict.fromkeys(stacks)) or 'nothing'}. "
            "Correct the start of module_tree, or set decoder_prefix."
        )
    failures: dict[str, Row] = {}
    keys = set()
    for row in rows:
        if not declarations.covers(row):
            keys.add(row.key)
            pattern = collapse(row.owner)
            if pattern not in failures or row.is_matrix > failures[pattern].is_matrix:
                failures[pattern] = row
    if failures:
        shown = [declarations.undeclared(row) for row in list(failures.values())[:SHOWN]]
        if len(failures) > SHOWN:
            shown.append(f"There are {len(failures) - SHOWN} more kinds of owner.")
        yield (
            f"{len(keys)} checkpoint keys have an owner that {definition.place} does not declare. "
            "A number after a name quantizes it in that subset; :! keeps it as it is.\n"
            + "\n".join(shown)
        )


def _without_matrix(rows: Sequence[Row], declarations: Declarations) -> Iterator[str]:
    owners, with_matrix = {}, set()
    for row in rows:
        spec = declarations.find(row.path) if row.region == "decoder" else None
        if spec and spec.candidate:
            owners[row.owner] = spec
            if row.is_matrix and declarations.of(row) is spec:
                with_matrix.add(row.owner)
    for owner, spec in owners.items():
        if owner not in with_matrix:
            yield (
                f"{spec.place}: {spec.template} is declared for quantization, but {owner} holds "
                "no linear or expert matrix. Tag it :! to keep it as it is."
            )


def _absent(rows: Sequence[Row], declarations: Declarations) -> Iterator[str]:
    """Under strictness, each layer must hold all the candidates of one variant of its prefix."""
    plan = declarations.plan
    if not plan.definition.layer_modules_strict:
        return
    wanted = defaultdict(list)
    for variant in variants(plan.tree):
        specs = ModulePlan.from_tree(variant).specs
        wanted[decoder_prefix(variant)].append([s.template for s in specs if s.candidate])
    present = defaultdict(set)
    for row in rows:
        if row.region == "decoder" and (spec := declarations.of(row)):
            present[row.prefix, row.layer].add(spec.template)
    missing = defaultdict(list)
    for (prefix, layer), held in present.items():
        for template in min(([t for t in v if t not in held] for v in wanted[prefix]), key=len):
            missing[template].append(layer)
    if missing:
        lacks = (f"{t.replace(EXPERT, '#')} (layers {spans(n)})" for t, n in missing.items())
        yield (
            f"{plan.definition.place} declares modules that the model lacks: {some(lacks)}. "
            "Correct the names, or set layer_modules_strict: false if its layers differ."
        )


def _uncounted(rows: Sequence[Row], plan: EffectivePlan, config: Config) -> Iterator[str]:
    live = 1 + max((row.expert for row in rows if row.expert is not None), default=-1)
    if live and (counted := plan.expert_count(config)) is not None and live > counted:
        yield (
            f"The model has {live} routed experts, but {plan.definition.dynamic_expert_index}, "
            f"the dynamic_expert_index of {plan.definition.place}, is {counted}. Name the "
            "config field that counts them."
        )


def check_declarations(rows: Sequence[Row], declarations: Declarations, config: Config) -> None:
    """Raise the first disagreement between the definition and the model."""
    for faults in (
        _uncovered(rows, declarations),
        _without_matrix(rows, declarations),
        _absent(rows, declarations),
        _uncounted(rows, declarations.plan, config),
    ):
        if fault := next(faults, None):
            raise QuantplanError(fault)
