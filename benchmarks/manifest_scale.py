"""Time and memory of `owners` and `validate` on a made-up manifest the size of DeepSeek-V3's.

    python benchmarks/manifest_scale.py             # about 90,000 keys
    python benchmarks/manifest_scale.py --scale 10  # ten times the experts

The model class, the definition and both steps are the real ones. Only the headers are made up.
"""

import argparse
import math
import resource
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import torch
from safetensors.torch import save_file
from transformers import DeepseekV3Config

from quantplan.artifacts import read_table, write_json, write_table
from quantplan.audit.estimate import describe_dry_run
from quantplan.audit.owners import map_owners
from quantplan.audit.rules import SchemeRequest
from quantplan.audit.validate import validate
from quantplan.checkpoint.files import Checkpoint
from quantplan.checkpoint.manifest import SCHEMA
from quantplan.checkpoint.weights import Weights
from quantplan.plan.registry import load_definitions
from quantplan.runtimes.registry import limits
from quantplan.targets import targets_table

ITEM_BYTES = {"F8_E4M3": 1, "BF16": 2, "F32": 4}
Header = tuple[str, str, list[int]]


def fp8(name: str, rows: int, columns: int) -> Iterator[Header]:
    yield f"{name}.weight", "F8_E4M3", [rows, columns]
    yield f"{name}.weight_scale_inv", "F32", [-(-rows // 128), -(-columns // 128)]


def mlp(name: str, hidden: int, width: int) -> Iterator[Header]:
    yield from fp8(f"{name}.gate_proj", width, hidden)
    yield from fp8(f"{name}.up_proj", width, hidden)
    yield from fp8(f"{name}.down_proj", hidden, width)


def headers(c: DeepseekV3Config) -> Iterator[Header]:
    hidden, heads = c.hidden_size, c.num_attention_heads
    yield "model.embed_tokens.weight", "BF16", [c.vocab_size, hidden]
    yield "model.norm.weight", "BF16", [hidden]
    yield "lm_head.weight", "BF16", [c.vocab_size, hidden]
    for index in range(c.num_hidden_layers + 1):  # the last predicts further tokens
        layer = f"model.layers.{index}"
        attention = f"{layer}.self_attn"
        yield f"{layer}.input_layernorm.weight", "BF16", [hidden]
        yield f"{layer}.post_attention_layernorm.weight", "BF16", [hidden]
        yield f"{attention}.q_a_layernorm.weight", "BF16", [c.q_lora_rank]
        yield f"{attention}.kv_a_layernorm.weight", "BF16", [c.kv_lora_rank]
        plain, rotary = c.qk_nope_head_dim, c.qk_rope_head_dim
        yield from fp8(f"{attention}.q_a_proj", c.q_lora_rank, hidden)
        yield from fp8(f"{attention}.q_b_proj", heads * (plain + rotary), c.q_lora_rank)
        yield from fp8(f"{attention}.kv_a_proj_with_mqa", c.kv_lora_rank + rotary, hidden)
        yield from fp8(f"{attention}.kv_b_proj", heads * (plain + c.v_head_dim), c.kv_lora_rank)
        yield from fp8(f"{attention}.o_proj", hidden, heads * c.v_head_dim)
        if index < c.first_k_dense_replace:
            yield from mlp(f"{layer}.mlp", hidden, c.intermediate_size)
            continue
        yield f"{layer}.mlp.gate.weight", "BF16", [c.n_routed_experts, hidden]
        yield f"{layer}.mlp.gate.e_score_correction_bias", "F32", [c.n_routed_experts]
        for family in ("shared_experts", *(f"experts.{e}" for e in range(c.n_routed_experts))):
            yield from mlp(f"{layer}.mlp.{family}", hidden, c.moe_intermediate_size)


def synthetic(folder: Path, scale: int) -> tuple[Checkpoint, pa.Table]:
    quantization = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config = DeepseekV3Config(n_routed_experts=256 * scale, quantization_config=quantization)
    config.save_pretrained(folder)
    save_file({"unread": torch.zeros(1)}, folder / "model.safetensors")
    rows = (
        (key, "model.safetensors", dtype, shape, 0, math.prod(shape) * ITEM_BYTES[dtype])
        for key, dtype, shape in sorted(headers(config))
    )
    return Checkpoint.open(folder), pa.table(list(zip(*rows, strict=True)), schema=SCHEMA)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--scale", type=int, default=1)
    with TemporaryDirectory() as name:
        folder = Path(name)
        checkpoint, manifest = synthetic(folder, parser.parse_args().scale)
        start, wall = time.process_time(), time.perf_counter()
        definition = load_definitions().for_config(checkpoint.config)
        owners = map_owners(Weights(checkpoint, manifest), definition.decoder_prefixes)
        write_table(folder / "owners.parquet", owners)
        middle = time.process_time()
        targets, coverage = validate(
            *(manifest, read_table(folder / "owners.parquet"), definition, "gptq"),
            *(SchemeRequest(), limits("compressed_tensors", "vllm"), checkpoint.config),
        )
        write_table(folder / "targets.parquet", targets_table(targets))
        write_json(folder / "coverage.json", coverage)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(describe_dry_run(coverage))
    print(
        f"\n{len(manifest):,} keys: owners {middle - start:.1f} s and validate "
        f"{time.process_time() - middle:.1f} s of CPU, {time.perf_counter() - wall:.1f} s on the "
        f"clock, peak memory {peak:.2f} GiB"
    )


if __name__ == "__main__":
    main()
