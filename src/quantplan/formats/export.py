"""Codes and the pinned source, written as a checkpoint."""

import json
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pyarrow as pa
from torch import Tensor

from quantplan.checkpoint.layout import CONFIG
from quantplan.checkpoint.weights import Weights
from quantplan.errors import QuantplanError, some
from quantplan.formats import ledger
from quantplan.formats.contents import Contents
from quantplan.formats.registry import FORMATS, Format
from quantplan.formats.shards import SHARD_BYTES, write_shards
from quantplan.grids.codes import Codes, CodeStore
from quantplan.progress import track
from quantplan.targets import Target

# Departures from the plain layout, for models that stock transformers cannot load without them.
RUNTIME_NAMES = "runtime_names"  # unquantized tensors are stored as the model holds them
DEQUANTIZE = "dequantize"  # the config asks transformers to unpack while it loads

# They describe how the source was quantized and stored, which no longer holds.
STALE_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json", "recipe.yaml")
STALE_FIELDS = ("quantization_config", "compression_config", "transformers_weights")
LEDGER = pa.schema(
    {
        "key": pa.string(),
        "fate": pa.string(),
        "reason": pa.string(),
        "written": pa.list_(pa.string()),
    }
)


def export(
    weights: Weights,
    owners: pa.Table,
    targets: list[Target],
    codes: Path,
    out: Path,
    format_name: str,
    *,
    method: str,
    layout: Sequence[str] = (),
    trust_remote_code: bool = False,
    shard_bytes: int = SHARD_BYTES,
    quiet: bool = False,
) -> pa.Table:
    """Write the checkpoint to the new folder `out`, and return the ledger of the source's keys.

    `layout` is what `rehearse` chose.
    """
    store, rows, writer = CodeStore(codes), owners.to_pylist(), FORMATS[format_name]
    _check_store(store, targets)
    convert = None
    if RUNTIME_NAMES in layout:
        # Only this layout needs transformers, whose import takes longer than a small export.
        from quantplan.model.loader import StreamedModel

        changed = ledger.with_changes(weights, store)
        convert = StreamedModel(changed, trust_remote_code=trust_remote_code).read
    items = list(ledger.items(weights, rows, targets, store, convert))
    items.sort(key=lambda item: re.sub(r"\d+", lambda n: n[0].zfill(6), item.keys[0]))
    prefix = _missing_prefix(rows) if writer.NEEDS_PREFIX else ""
    whole = {row["tensor"] for row in rows}
    record: list[dict[str, Any]] = []

    def parts() -> Iterator[dict[str, Tensor]]:
        stored: set[str] = set()
        for item in items if quiet else track(items, "Exporting", len(items)):
            written = []
            for part in _parts(item, store, writer):
                named = {key if key in whole else prefix + key: t for key, t in part.items()}
                written += list(named)
                # A matrix made from two source keys is listed under both, and stored once.
                yield {key: tensor for key, tensor in named.items() if key not in stored}
                stored.update(named)
            fields = {"fate": item.fate, "reason": item.reason, "written": written}
            record.extend({"key": key} | fields for key in item.keys)

    with _fresh_folder(out) as folder:
        write_shards(folder, parts(), shard_bytes)
        contents = Contents.of(weights, rows, [t for item in items for t in item.targets])
        meta = {"quantizer": [f"quantplan:{version('quantplan')}"], "quantplan_method": method}
        quantization = writer.config(contents) | {"meta": meta}
        if DEQUANTIZE in layout:
            quantization["dequantize"] = True
        config = _model_config(weights, codes) | {"quantization_config": quantization}
        files = {CONFIG: _json(config)} | dict.fromkeys(writer.CONFIG_COPIES, _json(quantization))
        _write_side_files(weights, folder, files)
    return pa.Table.from_pylist(record, LEDGER).sort_by("key")


def _missing_prefix(owners: list[ledger.Row]) -> str:
    """What every key lacks, as GPT-2's lack `transformer.`, or nothing."""
    loaded = (row for row in owners if row["tensor"] and "tied" not in row["conversion"])
    prefixes = {row["tensor"].removesuffix(row["key"]) for row in loaded}
    return prefixes.pop() if len(prefixes) == 1 else ""


def _check_store(store: CodeStore, targets: list[Target]) -> None:
    wanted = {target.name: target.scheme for target in targets}
    names = sorted(wanted.keys() | store.schemes.keys())
    if stale := [name for name in names if wanted.get(name) != store.schemes.get(name)]:
        raise QuantplanError(
            f"The stored codes do not match the targets for {some(stale)}. Quantize again."
        )


def _parts(item: ledger.Item, store: CodeStore, writer: Format) -> Iterator[dict[str, Tensor]]:
    """The tensors to write, one module at a time."""
    for target in item.targets:
        codes = store.codes(target.name)
        _check_codes(codes, target)
        yield {f"{target.stored}.{part}": tensor for part, tensor in writer.pack(codes).items()}
    floats = item.floats()
    if item.fate != "kept" and (bad := [k for k, t in floats.items() if not t.isfinite().all()]):
        raise QuantplanError(f"{some(bad)} came out infinite or NaN. Try another method.")
    yield floats


def _check_codes(codes: Codes, target: Target) -> None:
    """A code that overflows its width would corrupt its neighbours in the word."""
    scheme, integers = codes.scheme, (codes.codes, codes.zeros)
    fits = all(t is None or int(t.max()) < 2**scheme.bits for t in integers)
    has_nan = scheme.grid == "fp8" and bool((codes.codes & 127 == 127).any())
    finite = codes.steps().isfinite().all() and not has_nan
    if not (fits and finite and codes.codes.shape == (target.rows, target.columns)):
        raise QuantplanError(
            f"The codes of {target.name} are not {target.rows} x {target.columns} finite values "
            f"of {scheme.bits} bits. Quantize again."
        )


@contextmanager
def _fresh_folder(out: Path) -> Iterator[Path]:
    """A folder that gets the name `out` only once it is complete."""
    if out.exists():
        raise QuantplanError(f"{out} exists already. Remove it, or name another folder.")
    folder = out.with_name(f".{out.name}.partial")
    shutil.rmtree(folder, ignore_errors=True)  # what a killed run left
    folder.mkdir(parents=True)
    try:
        yield folder
        folder.rename(out)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _model_config(weights: Weights, codes: Path) -> dict[str, Any]:
    """The source's config with the method's changes, and without its old quantization."""
    path = codes / CONFIG
    return _merged(
        weights.checkpoint.config, json.loads(path.read_bytes()) if path.exists() else {}
    )


def _merged(config: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = {name: value for name, value in (config | changes).items() if name not in STALE_FIELDS}
    for name, section in config.items():
        if isinstance(section, dict) and isinstance(merged.get(name), dict):
            merged[name] = _merged(section, changes.get(name, {}))
    return merged


def _json(data: dict[str, Any]) -> str:
    return json.dumps(data, indent=2) + "\n"


def _write_side_files(weights: Weights, folder: Path, texts: dict[str, str]) -> None:
    for name in weights.checkpoint.side_files():
        if name not in STALE_FILES:
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(weights.checkpoint.path(name), folder / name)
    for name, text in texts.items():
        (folder / name).write_bytes(text.encode())
