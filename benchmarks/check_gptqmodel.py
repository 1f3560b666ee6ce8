"""Load our GPTQ and AWQ files with GPTQModel, and GPTQModel's files with quantplan.

    python benchmarks/check_gptqmodel.py PEER_PYTHON [CASE_PREFIX ...]

PEER_PYTHON is the interpreter of an environment that has gptqmodel and optimum; docs/formats.md
says how to make one. Each line gives the error of the peer's float16 logits against our float32
ones, beside the error of the unquantized model, which is what the check must tell apart.
"""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer

from quantplan.audit.owners import map_owners
from quantplan.audit.rules import SchemeRequest
from quantplan.audit.validate import validate
from quantplan.checkpoint.weights import open_weights
from quantplan.engine.quantize import quantize
from quantplan.formats.export import export
from quantplan.formats.read import open_quantized
from quantplan.methods.rtn import Rtn
from quantplan.model.loader import load_whole
from quantplan.model.twin import build_twin, twin_tokens
from quantplan.plan.registry import load_definitions
from quantplan.runtimes.registry import limits

SMOLLM2, GPT2 = "HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"
TEXT = "The river rises in the hills to the north, and reaches the sea after about ninety miles."
TOLERANCE = 0.02
# No compiling, and the two workers without which GPTQModel does not start on a small machine.
PEER_SETTINGS = {
    "TORCHDYNAMO_DISABLE": "1",
    "GPTQMODEL_DISABLE_PACK_EXT": "1",
    "GPTQMODEL_CPU_WORKERS": "2",
}
SKIP = {"match": "*.0.mlp.*", "skip": True}
MIXED = [{"match": "*.self_attn.*", "bits": 8}, {"match": "lm_head", "bits": 8}, SKIP]
BOTH, NATIVE = ["gptqmodel", "transformers"], ["gptqmodel"]

# Name: source (a Hub id, or the model type of a tiny twin), format, scheme, loaders.
OURS: dict[str, tuple[str, str, dict[str, Any], list[str]]] = {
    "smollm2-gptq": (SMOLLM2, "gptq", {}, BOTH),
    "smollm2-awq": (SMOLLM2, "awq", {"symmetric": False}, BOTH),
    "gpt2-gptq": (GPT2, "gptq", {}, NATIVE),
    "tiny-moe-gptq": ("qwen3_moe", "gptq", {}, NATIVE),
    "tiny-moe-awq": ("qwen3_moe", "awq", {}, NATIVE),
    "tiny-gptq-2": ("llama", "gptq", {"bits": 2}, BOTH),
    "tiny-gptq-3": ("llama", "gptq", {"bits": 3}, BOTH),
    "tiny-gptq-channel": ("llama", "gptq", {"bits": 8, "group_size": -1}, BOTH),
    "tiny-gptq-signed": ("llama", "gptq", {"signed_scales": True, "rules": [SKIP]}, BOTH),
    "tiny-gptq-asymmetric": ("llama", "gptq", {"symmetric": False}, ["transformers"]),
    "tiny-gptq-mixed": ("llama", "gptq", {"rules": MIXED}, NATIVE),
    "tiny-awq-signed": ("llama", "awq", {"signed_scales": True, "rules": [SKIP]}, BOTH),
}
# Name: the settings with which GPTQModel quantizes a tiny Llama.
THEIRS: dict[str, dict[str, Any]] = {
    "theirs-gptq-act-order": {"bits": 4, "sym": False, "desc_act": True},
    "theirs-gptq-3": {"bits": 3, "sym": False},
    "theirs-gptq-v2": {"bits": 2, "sym": False, "format": "gptq_v2"},
    "theirs-awq": {"bits": 4, "sym": False, "quant_method": "awq", "format": "gemm"},
}


@cache
def source_of(name: str, work: Path) -> str:
    if "/" in name:
        return name
    config = AutoConfig.for_model(name, num_hidden_layers=2, intermediate_size=128)
    model: Any = build_twin(config)
    model.half().save_pretrained(work / name)
    AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(work / name)  # the peer wants one
    return str(work / name)


def round_and_export(
    source: str, out: Path, format_name: str, scheme: dict[str, Any], loader: str
) -> None:
    weights = open_weights(source)
    config = weights.checkpoint.config
    definition = load_definitions().for_config(config)
    owners = map_owners(weights, definition.decoder_prefixes)
    request, accepted = SchemeRequest(**scheme), limits(format_name, loader)
    targets, _ = validate(weights.manifest, owners, definition, "rtn", request, accepted, config)
    codes, scratch = out.with_suffix(".codes"), out.with_suffix(".scratch")
    plan, method = definition.effective("rtn"), Rtn()
    quantize(weights, targets, plan, [], method, twin_tokens(), codes, scratch=scratch)
    export(weights, owners, targets, codes, out, format_name, method="rtn", quiet=True)


def prepare(name: str, work: Path) -> dict[str, Any]:
    """What the peer is to do for one case."""
    model, format_name, scheme, loaders = OURS.get(name, ("llama", "", {}, NATIVE))
    source = source_of(model, work)
    if name in OURS:
        loader = "transformers" if "transformers" in loaders else "vllm"
        round_and_export(source, work / name, format_name, scheme, loader)
    is_real = source == model
    tokens = (
        AutoTokenizer.from_pretrained(source)([TEXT]).input_ids
        if is_real
        else twin_tokens().tolist()
    )
    job = {"name": name, "source": source, "tokens": tokens, "loaders": loaders}
    return job | {"quantize": THEIRS.get(name)}


@torch.no_grad()
def logits_of(source: str | Path, tokens: list[list[int]]) -> torch.Tensor:
    model = load_whole(open_quantized(source), dtype=torch.float32)
    return model(torch.tensor(tokens)).logits


def error(logits: torch.Tensor, ours: torch.Tensor) -> float:
    """Relative, and blind to the constant that softmax ignores."""
    logits, ours = (t - t.mean(-1, keepdim=True) for t in (logits, ours))
    return float((logits - ours).norm() / ours.norm())


def main(peer: str, *prefixes: str) -> int:
    names = [name for name in (*OURS, *THEIRS) if name.startswith(prefixes or "")]
    failed = False
    with TemporaryDirectory() as scratch:
        work = Path(scratch)
        jobs = [prepare(name, work) for name in names]
        (work / "jobs.json").write_text(json.dumps(jobs))
        script = Path(__file__).resolve().with_name("gptqmodel_peer.py")
        command = [Path(peer).absolute(), script]
        env = os.environ | PEER_SETTINGS
        subprocess.run(command, cwd=work, env=env, stdout=subprocess.DEVNULL, check=True)
        theirs = load_file(work / "logits.safetensors")
        print(f"{'case':24}{'loader':14}{'error':>8}{'unquantized':>13}")
        for job in jobs:
            keys = {loader: f"{job['name']} {loader}" for loader in job["loaders"]}
            ours = logits_of(work / job["name"], job["tokens"])
            control = error(logits_of(job["source"], job["tokens"]), ours)
            for loader, key in keys.items():
                found = error(theirs[key], ours) if key in theirs else float("nan")
                passed = found < min(TOLERANCE, control / 2)
                failed |= not passed
                verdict = "ok" if passed else "FAILED"
                print(f"{job['name']:24}{loader:14}{found:8.4f}{control:13.4f}  {verdict}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
