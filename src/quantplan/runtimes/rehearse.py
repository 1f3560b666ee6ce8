"""Before the heavy work: does stock transformers load this model, quantized this way?

It fills some layouts with random weights and raises nothing. So the model's tiny twin is
exported with random codes, by the real exporter, and loaded.
"""

import math
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
import torch

from quantplan.audit.owners import map_owners
from quantplan.checkpoint.weights import Weights, open_weights
from quantplan.errors import QuantplanError
from quantplan.formats.export import DEQUANTIZE, RUNTIME_NAMES, export
from quantplan.formats.read import open_quantized
from quantplan.formats.registry import FORMATS
from quantplan.grids.codes import Codes, write_codes
from quantplan.model.cut import repeated_layers
from quantplan.model.loader import StreamedModel
from quantplan.model.shell import load_config
from quantplan.model.twin import build_twin
from quantplan.runtimes import stock
from quantplan.runtimes.limits import family, limits, skip_rule
from quantplan.targets import Target

Layout = tuple[str, ...]
LAYERS_AT_ONCE = 64  # besides the first of each layout; a deeper twin is loaded in several turns


def rehearse(
    weights: Weights,
    owners: pa.Table,
    targets: list[Target],
    format_name: str,
    loader: str,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """The layout to export in, and what was tried. No weight of the model is read."""
    writer = FORMATS[format_name]
    if reason := stock.not_installed(writer):
        return stock.report(writer, loader, reason) | {"layout": []}
    with TemporaryDirectory() as scratch:
        twin = _Twin.save(Path(scratch), weights, owners, format_name, trust_remote_code)
        # The other layouts are transformers' own, so vLLM always gets the plain one.
        if loader != "transformers":
            return stock.report(writer, loader, twin.load(targets, ())) | {"layout": []}
        layout, outcome = twin.first_that_loads(targets)
        if outcome.fault:
            raise QuantplanError(
                f"Stock transformers cannot load this model quantized this way: on a tiny twin, "
                f"it {outcome.fault}. Choose one of:\n  " + "\n  ".join(_choices(twin, targets))
            )
    return stock.report(writer, loader, outcome) | {"layout": list(layout)}


def _choices(twin: "_Twin", targets: list[Target]) -> list[str]:
    """Settings that were seen to work, and the other loader if its rules allow."""
    choices = []
    if limits(twin.format_name, "vllm").accepts(targets):
        choices.append("format.loader=vllm, for vLLM and quantplan.load")
    symmetric = [replace(t, scheme=replace(t.scheme, symmetric=True)) for t in targets]
    trials = {"scheme.symmetric=true": symmetric} if symmetric != targets else {}
    # Experts come first, as the usual cause, and all together, as their kinds may share keys.
    experts = {family(target) for target in targets if target.expert is not None}
    dense = dict.fromkeys(family(target) for target in targets if target.expert is None)
    for glob in [*(experts if len(experts) < 2 else ["*.experts.*"]), *dense]:
        rest = [target for target in targets if not fnmatchcase(target.name, glob)]
        left = 1 - _size(rest) / _size(targets)
        cost = f"leaves {left:.0%} of the targeted weights as floats"
        trials[f"{skip_rule(glob)} after any rules of your own, which {cost}"] = rest
    working = (text for text, t in trials.items() if t and not twin.first_that_loads(t)[1].fault)
    if found := next(working, None):
        choices.append(found)
    return choices or ["format.loader=vllm with scheme.grid=int and a group size of 32, 64 or 128"]


def _size(targets: list[Target]) -> int:
    return sum(target.rows * target.columns for target in targets)


@dataclass(frozen=True)
class _Twin:
    weights: Weights
    owners: pa.Table
    prefixes: list[str]
    format_name: str
    trust_remote_code: bool

    @classmethod
    def save(
        cls,
        folder: Path,
        real: Weights,
        owners: pa.Table,
        format_name: str,
        trust_remote_code: bool,
    ) -> "_Twin":
        config = load_config(real.checkpoint.folder(), trust_remote_code)
        model: Any = build_twin(config, trust_remote_code)
        with stock.silence():
            # Its keys follow the real checkpoint's: in the publisher's form, or in the model's.
            translated = _has_step(owners.to_pylist(), "renamed", "stacked", "converted")
            model.save_pretrained(folder, save_original_format=translated)
        weights = open_weights(folder)
        prefixes = owners["prefix"].drop_null().unique().to_pylist()
        owners = map_owners(weights, prefixes, trust_remote_code)
        return cls(weights, owners, prefixes, format_name, trust_remote_code)

    def first_that_loads(self, targets: list[Target]) -> tuple[Layout, stock.Outcome]:
        """Where none does, the plain layout and its fault."""
        plain = self.load(targets, ())
        if plain.fault:
            names = {target.name for target in targets}
            floats = [row for row in self.owners.to_pylist() if row["owner"] not in names]
            layouts: list[Layout] = [(DEQUANTIZE,)]
            if _has_step(floats, "stacked", "converted"):
                layouts = [(RUNTIME_NAMES,), (DEQUANTIZE,), (RUNTIME_NAMES, DEQUANTIZE)]
            for layout in layouts:
                if not (outcome := self.load(targets, layout)).fault:
                    return layout, outcome
        return (), plain

    def load(self, targets: list[Target], layout: Layout) -> stock.Outcome:
        small, trust = self._shrunk(targets), self.trust_remote_code
        generator = torch.Generator().manual_seed(0)
        with TemporaryDirectory() as scratch:
            codes, out = Path(scratch), Path(scratch) / "twin"
            for number, target in enumerate(small):
                made = {target.name: random_codes(target, generator)}
                write_codes(codes / f"{number}.safetensors", made, {})
            export(
                *(self.weights, self.owners, small, codes, out, self.format_name),
                method="rehearsal",
                layout=layout,
                trust_remote_code=trust,
                quiet=True,
            )
            return self._compare(out)

    def _compare(self, out: Path) -> stock.Outcome:
        """The first fault, or else the outcome of the last turn. Every layer has its turn."""
        dtype, trust = FORMATS[self.format_name].KERNEL_DTYPE, self.trust_remote_code
        shell = partial(StreamedModel, open_quantized(out), "cpu", dtype, trust)
        repeated = repeated_layers(ours := shell(), self.prefixes)
        for start in range(0, len(repeated) or 1, LAYERS_AT_ONCE):
            ours = shell() if start else ours  # a comparison uses it up
            others = repeated[:start] + repeated[start + LAYERS_AT_ONCE :]
            if (outcome := stock.compare(out, ours, trust, others)).fault:
                break
        return outcome

    def _shrunk(self, targets: list[Target]) -> list[Target]:
        """The twin's targets. Its groups are smaller, and differ where the real ones do."""
        real = {target.name: target for target in targets}
        rows = [r for r in self.owners.to_pylist() if r["owner"] in real and r["kind"] != "other"]
        largest = math.gcd(32, *(row["columns"] for row in rows))
        sizes = sorted({t.scheme.group_size for t in targets if t.scheme.grid == "int"} - {-1})
        groups = {size: math.gcd(largest, largest >> rank) for rank, size in enumerate(sizes)}
        small = []
        for row in rows:
            scheme = real[row["owner"]].scheme
            scheme = replace(scheme, group_size=groups.get(scheme.group_size, scheme.group_size))
            fields = {name: row[name] for name in ("stored", "rows", "columns")}
            small.append(replace(real[row["owner"]], **fields, keys=(row["key"],), scheme=scheme))
        return small


def _has_step(rows: list[dict[str, Any]], *steps: str) -> bool:
    return any(step in (row["conversion"] or "") for row in rows for step in steps)


def random_codes(target: Target, generator: torch.Generator) -> Codes:
    """Valid codes for weights of about 0.05, with a scale of its own for each group."""
    scheme = target.scheme
    shape = (target.rows, target.columns)
    grid = (target.rows, target.columns // scheme.group_width(target.columns))

    def integers(low: int, high: int, size: tuple[int, ...]) -> torch.Tensor:
        return torch.randint(low, high, size, generator=generator, dtype=torch.uint8)

    codes, spread = integers(0, 2**scheme.bits, shape), integers(64, 128, grid) / 96
    if scheme.grid == "mxfp4":
        return Codes(scheme, codes, integers(120, 123, grid))
    if scheme.grid == "nvfp4":
        scales = (spread * 64).to(torch.float8_e4m3fn)
        return Codes(scheme, codes, scales, global_scale=torch.full((1, 1), 4000.0))
    dtype = getattr(torch, scheme.scale_dtype)
    if scheme.grid == "fp8":
        # Without the highest bit of the exponent there is no NaN, and no value reaches 2.
        return Codes(scheme, codes & 0b10111111, (spread * 0.1).to(dtype))
    if scheme.signed_scales:
        spread *= integers(0, 2, grid) * 2.0 - 1
    zeros = None if scheme.symmetric else integers(scheme.min_zero, 2**scheme.bits, grid)
    return Codes(scheme, codes, (spread * 0.15 / 2**scheme.bits).to(dtype), zeros)
