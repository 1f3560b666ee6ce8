"""What each format and loader accepts, as data.

What transformers does with compressed-tensors depends on the architecture, so it is not stated
here: `rehearse` finds it out.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from quantplan.errors import QuantplanError, some
from quantplan.targets import Scheme, Target

FORMATS = ("compressed_tensors", "gptq", "awq")
LOADERS = ("transformers", "vllm")
KINDS = {"linear": "linear modules", "conv1d": "Conv1D modules", "expert": "fused experts"}
KERNEL_GROUPS = (-1, 32, 64, 128)


@dataclass(frozen=True)
class Grid:
    """The schemes that are accepted on one grid, and for which kinds of module."""

    bits: tuple[int, ...]
    groups: tuple[int, ...] | None  # None for any size that divides the columns
    asymmetric: bool = False
    kinds: tuple[str, ...] = tuple(KINDS)
    ungrouped_experts: tuple[tuple[int, bool], ...] | None = None  # (bits, symmetric); None for all


@dataclass(frozen=True)
class Limits:
    format: str
    loader: str
    grids: dict[str, Grid]
    mixed: bool = True  # whether modules may differ in width or group size
    head: bool = True  # whether a module outside the decoder may be quantized
    whole_words: bool = False  # whether each row and column must fill its 32-bit words
    min_zero: int = 0

    def fit(self, scheme: Scheme) -> Scheme:
        """The scheme to solve for. It differs by format only where the codes have to."""
        return replace(scheme, min_zero=0 if scheme.symmetric else self.min_zero)

    def check(self, targets: list[Target], skipped: list[Target]) -> None:
        """Refuse what this format and loader cannot hold, naming the nearest valid setting."""
        _check_sets(targets, skipped)
        if fault := next(self._faults(targets), None):
            what, remedy = fault
            remedies = [remedy, *self.alternatives(targets)[:1]]
            raise QuantplanError(
                f"format={self.format} with format.loader={self.loader} cannot take {what}. "
                f"Set {', or '.join(filter(None, remedies))}."
            )

    def accepts(self, targets: list[Target]) -> bool:
        return not any(self._faults(targets))

    def alternatives(self, targets: list[Target]) -> list[str]:
        """The other loader, then the other formats, as far as they accept these targets."""
        others = {f"format.loader={loader}": limits(self.format, loader) for loader in LOADERS}
        others |= {f"format={name}": limits(name, self.loader) for name in FORMATS}
        return [text for text, other in others.items() if other != self and other.accepts(targets)]

    def _faults(self, targets: list[Target]) -> Iterator[tuple[str, str]]:
        """Each thing that is not accepted, with the setting that would mend it."""
        for target in targets:
            if grid := self.grids.get(target.scheme.grid):
                yield from self._faults_on_grid(target, grid, targets)
            else:
                yield f"{target.scheme.grid} weights", "scheme.grid=int"
            if target.layer is None and not self.head:
                yield f"a quantized {target.name}", "scheme.rules so that no rule names it"
        if not self.mixed and len({target.scheme for target in targets}) > 1:
            yield "mixed widths or group sizes", "scheme.rules so that they only skip"

    def _faults_on_grid(
        self, target: Target, grid: Grid, targets: list[Target]
    ) -> Iterator[tuple[str, str]]:
        scheme, name = target.scheme, target.name
        if target.kind not in grid.kinds:
            rest = any(other.kind in grid.kinds for other in targets)
            remedy = skip_rule(family(target)) if rest else ""
            yield f"{scheme.grid} weights in {KINDS[target.kind]} ({name})", remedy
        if scheme.bits not in grid.bits:
            nearest = min(grid.bits, key=lambda bits: (abs(bits - scheme.bits), -bits))
            yield f"{scheme.bits} bits ({name})", f"scheme.bits={nearest}"
        if not (scheme.symmetric or grid.asymmetric):
            yield f"asymmetric {scheme.grid} weights", "scheme.symmetric=true"
        if grid.groups and scheme.group_size not in grid.groups:
            fitting = [g for g in grid.groups if g > 0 and all(t.columns % g == 0 for t in targets)]
            width = scheme.group_width(target.columns)
            nearest = min(fitting, key=lambda size: abs(size - width), default=grid.groups[0])
            yield f"group size {scheme.group_size} ({name})", f"scheme.group_size={nearest}"
        ungrouped = target.expert is not None and scheme.group_size == -1 and grid.ungrouped_experts
        if ungrouped and (scheme.bits, scheme.symmetric) not in ungrouped:
            yield f"these {scheme.bits}-bit experts per channel ({name})", "scheme.group_size=auto"
        if self.whole_words and any(n * scheme.bits % 32 for n in (target.rows, target.columns)):
            shape = f"{target.rows} x {target.columns} at {scheme.bits} bits"
            yield f"{name}, whose {shape} does not fill 32-bit words", skip_rule(family(target))


_NVFP4, _MXFP4 = Grid((4,), (16,)), Grid((4,), (32,))
_MARLIN = ((4, True), (4, False), (8, True))  # vLLM's other kernels for experts need groups
_LIMITS = (
    Limits(
        "compressed_tensors",
        "transformers",
        {
            "int": Grid(tuple(range(2, 9)), None, asymmetric=True),
            "fp8": Grid((8,), (-1,)),
            "nvfp4": _NVFP4,
            "mxfp4": _MXFP4,
        },
    ),
    Limits(
        "compressed_tensors",
        "vllm",
        {
            "int": Grid(tuple(range(2, 9)), KERNEL_GROUPS, True, ungrouped_experts=_MARLIN),
            # FP8 experts need FP8 activations there, and a Conv1D `weight` is always transposed.
            "fp8": Grid((8,), (-1,), kinds=("linear",)),
            "nvfp4": _NVFP4,
            "mxfp4": _MXFP4,
        },
    ),
    Limits(
        "gptq",
        "transformers",
        {"int": Grid((2, 3, 4, 8), (*KERNEL_GROUPS, 16, 256, 512), True, ("linear",))},
        mixed=False,
        head=False,
        whole_words=True,
        min_zero=1,
    ),
    Limits("gptq", "vllm", {"int": Grid((4, 8), KERNEL_GROUPS)}, whole_words=True, min_zero=1),
    Limits(
        "awq",
        "transformers",
        {"int": Grid((4,), (*KERNEL_GROUPS, 16), True, ("linear",))},
        mixed=False,
        head=False,
        whole_words=True,
    ),
    Limits("awq", "vllm", {"int": Grid((4,), KERNEL_GROUPS, True)}, mixed=False, whole_words=True),
)


def limits(format_name: str, loader: str) -> Limits:
    for known in _LIMITS:
        if (known.format, known.loader) == (format_name, loader):
            return known
    raise QuantplanError(
        f"There is no format {format_name!r} for loader {loader!r}. Choose a format from "
        f"{', '.join(FORMATS)}, and format.loader from {', '.join(LOADERS)}."
    )


def family(target: Target) -> str:
    """A glob for the target and its siblings, in every layer and expert."""
    if target.layer is None:
        return target.name
    layers = target.name.removesuffix(f"{target.layer}.{target.path}")
    parent = target.path.split(".")[: -1 if target.expert is None else -2]
    return f"{layers}*.{'.'.join(parent)}.*" if parent else f"{layers}*.{target.path}"


def skip_rule(glob: str) -> str:
    """The override, quoted for a shell."""
    return f"""'scheme.rules=[{{match:"{glob}",skip:true}}]'"""


def _check_sets(targets: list[Target], skipped: list[Target]) -> None:
    """What a server holds as one tensor needs one scheme, in every format."""
    sets: dict[str, dict[Scheme | None, list[str]]] = defaultdict(lambda: defaultdict(list))
    for target, scheme in [(t, t.scheme) for t in targets] + [(t, None) for t in skipped]:
        whole = target.fused if target.expert is None else target.name.rsplit(".", 2)[0]
        sets[whole][scheme].append(target.name)
    for members in sets.values():
        if len(members) > 1:
            parts = (f"{some(names, 2)}: {_describe(s)}" for s, names in list(members.items())[:2])
            raise QuantplanError(
                f"scheme.rules split matrices that vLLM fuses into one ({'; '.join(parts)}). "
                "Make the rule match all of them, or none."
            )


def _describe(scheme: Scheme | None) -> str:
    return f"{scheme.bits} bits, group size {scheme.group_size}" if scheme else "skipped"
