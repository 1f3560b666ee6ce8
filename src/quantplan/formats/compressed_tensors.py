"""The compressed-tensors format: packed integers, FP8, NVFP4 and MXFP4."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from quantplan.checkpoint.weights import Entry, Weights
from quantplan.errors import QuantplanError
from quantplan.formats.contents import Contents, Module
from quantplan.formats.packing import (
    Packed,
    dequantize,
    pack_bits,
    packed_modules,
    unpack_bits,
    words,
    zero_points,
)
from quantplan.grids.codes import Codes
from quantplan.targets import Scheme

QUANT_METHOD = "compressed-tensors"
CONFIG_COPIES: tuple[str, ...] = ()
PACKAGES: tuple[str, ...] = ("compressed_tensors",)
NEEDS_PREFIX = False
KERNEL_DTYPE: torch.dtype | None = None

LAYOUTS = {
    "int": "pack-quantized",
    "fp8": "float-quantized",
    "nvfp4": "nvfp4-pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
}
READ_ONLY_LAYOUTS = ("int-quantized", "naive-quantized", "mxfp8-quantized", "dense")
SCALE_DTYPES = {"nvfp4": "torch.float8_e4m3fn", "mxfp4": "torch.uint8"}
SIDE_PARTS = (
    *("weight_scale", "weight_zero_point", "weight_shape", "weight_g_idx", "weight_global_scale"),
    *("input_scale", "input_zero_point", "input_global_scale"),
)


def pack(codes: Codes) -> dict[str, Tensor]:
    """The tensors that replace one module's weight [N, K]."""
    scheme, tensors = codes.scheme, {"weight_scale": codes.scales}
    if scheme.grid == "fp8":
        tensors["weight"] = codes.codes.view(torch.float8_e4m3fn)
    elif scheme.grid == "int":
        tensors["weight_packed"] = pack_bits(codes.codes, scheme.bits)
        tensors["weight_shape"] = torch.tensor(codes.codes.shape)
        if not scheme.symmetric:
            tensors["weight_zero_point"] = pack_bits(zero_points(codes).T, scheme.bits).T
    else:
        tensors["weight_packed"] = codes.codes[:, ::2] | codes.codes[:, 1::2] << 4
    if codes.global_scale is not None:
        tensors["weight_global_scale"] = codes.global_scale.reshape(1)
    return tensors


def config(contents: Contents) -> dict[str, Any]:
    """The `quantization_config`. No two groups overlap, since loaders settle that differently."""
    groups: dict[tuple[Scheme, bool], list[str]] = defaultdict(list)
    if len(set(contents.quantized.values())) == 1:
        # vLLM's head is no `Linear`, so it goes by name.
        heads = [name for m in contents.quantized if not m.in_decoder for name in m.names]
        groups[contents.main_scheme(), False] = ["Linear", *heads]
    else:
        for module, scheme in contents.quantized.items():
            groups[scheme, module.experts] += _matchers(module)
    layout = LAYOUTS[contents.main_scheme().grid]
    return {
        "quant_method": QUANT_METHOD,
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": {
            f"group_{i}": {"targets": targets, "format": layout, "weights": _arguments(scheme)}
            for i, ((scheme, _), targets) in enumerate(groups.items())
        },
        "ignore": [matcher for module in contents.unquantized for matcher in _matchers(module)],
    }


def _matchers(module: Module) -> list[str]:
    # transformers knows the experts' group by a regular expression that mentions them.
    return [f"re:{p}" for p in module.patterns()] if module.experts else list(module.names)


def _arguments(scheme: Scheme) -> dict[str, Any]:
    grouped = "tensor_group" if scheme.grid == "nvfp4" else "group"
    return {
        "type": "int" if scheme.grid == "int" else "float",
        "num_bits": scheme.bits,
        "symmetric": scheme.symmetric,
        "strategy": "channel" if scheme.group_size == -1 else grouped,
        "group_size": None if scheme.group_size == -1 else scheme.group_size,
        "scale_dtype": SCALE_DTYPES.get(scheme.grid),
    }


def entries(
    weights: Weights, config: dict[str, Any], dtype: torch.dtype
) -> Iterator[tuple[str, Entry]]:
    """An entry for each quantized module."""
    source = weights.checkpoint.source
    sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
    groups = (config.get("config_groups") or {}).values()
    layouts = {group.get("format") or config.get("format") or "dense" for group in groups}
    declared = [group["weights"] for group in groups if group.get("weights")]
    integers = [weight for weight in declared if weight.get("type", "int") == "int"]
    unknown = layouts - {*LAYOUTS.values(), *READ_ONLY_LAYOUTS}
    unknown |= {"integers in blocks" for weight in integers if weight.get("strategy") == "block"}
    if unknown or sparsity != "dense" or config.get("transform_config"):
        raise QuantplanError(
            f"{source} uses {min(unknown, default='sparse storage or run-time transforms')}, which "
            "quantplan cannot read. It reads integer, FP8, NVFP4 and MXFP4 weights."
        )
    if config.get("kv_cache_scheme") or any(group.get("input_activations") for group in groups):
        logging.getLogger(__name__).warning(
            "%s also quantizes activations or the KV cache; only its weights are applied.", source
        )
    for packed in packed_modules(weights, "weight_scale"):
        key = f"{packed.module}.weight"
        if "weight_packed" in packed and packed.dtype("weight_packed") == "I32":
            yield key, _packed_integers(packed, dtype, {w.get("num_bits", 8) for w in integers})
        elif "weight_global_scale" in packed:
            yield key, _nvfp4(packed, dtype)
        elif "weight" in packed and packed.dtype("weight") == "I8":
            yield key, _whole_bytes(packed, dtype)
        elif (entry := weights.entries.get(key)) and entry.encoding:
            # FP8 and MXFP4, which are also decoded as sources.
            yield key, replace(entry, matrix=len(entry.shape) == 2)
        elif entry and ("dense" in layouts or config.get("quantization_status") != "compressed"):
            raise QuantplanError(
                f"{source} holds {key} as floats that are rounded only when the model runs. "
                "Save it again with save_compressed=True."
            )


def _packed_integers(packed: Packed, dtype: torch.dtype, declared: set[int]) -> Entry:
    packed.require(packed.shape("weight_shape") == (2,), "is not one matrix")
    rows, columns = packed.read("weight_shape").tolist()
    # Under 32 columns, several widths fill the same number of words.
    shape = packed.shape("weight_packed")
    widths = [bits for bits in declared or range(1, 9) if shape == (rows, words(columns, bits))]
    packed.require(len(widths) == 1, f"does not hold {rows} x {columns} codes of one known width")
    (bits,) = widths

    def decode() -> Tensor:
        codes = unpack_bits(packed.read("weight_packed"), bits, columns)
        return _integers(packed, codes, bits)

    return packed.entry((rows, columns), dtype, ("weight_packed", *SIDE_PARTS), "int", decode)


def _whole_bytes(packed: Packed, dtype: torch.dtype) -> Entry:
    rows, columns = packed.shape("weight")

    def decode() -> Tensor:
        return _integers(packed, packed.read("weight").int() + 128, 8)

    return packed.entry((rows, columns), dtype, ("weight", *SIDE_PARTS), "int", decode)


def _integers(packed: Packed, codes: Tensor, bits: int) -> Tensor:
    """float32 [N, K] from unsigned codes [N, K]."""
    scales = torch.atleast_2d(packed.read("weight_scale")).expand(len(codes), -1)
    zeros = torch.full(scales.shape, 2 ** (bits - 1))
    if "weight_zero_point" in packed:
        stored = packed.read("weight_zero_point")
        is_packed = stored.dtype == torch.int32
        zeros = unpack_bits(stored.T, bits, len(codes)).T if is_packed else zeros + stored
    # Releases that still had activation ordering stored each column's group, or -1 throughout.
    groups = packed.read("weight_g_idx") if "weight_g_idx" in packed else None
    return dequantize(codes, scales, zeros, None if groups is None or groups.min() < 0 else groups)


def _nvfp4(packed: Packed, dtype: torch.dtype) -> Entry:
    rows, pairs = packed.shape("weight_packed")

    def decode() -> Tensor:
        both = packed.read("weight_packed")
        codes = torch.stack([both & 15, both >> 4], -1).flatten(1)
        scales, overall = packed.read("weight_scale"), packed.read("weight_global_scale")
        return Codes(Scheme("nvfp4"), codes, scales, global_scale=overall.float()).dequantize()

    return packed.entry((rows, 2 * pairs), dtype, ("weight_packed", *SIDE_PARTS), "nvfp4", decode)
