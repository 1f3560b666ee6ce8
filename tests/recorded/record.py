"""Hashes of tiny models' exported tensors, under arithmetic that every x86 CPU shares.

`test_bytes.py` holds the code to `hashes.json`. After a change that is meant to alter the bytes, or
an upgrade of torch, record again and say why in the commit:

    python tests/recorded/record.py tests/recorded/hashes.json
"""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

PINNED = {
    "ATEN_CPU_CAPABILITY": "default",
    "MKL_CBWR": "COMPATIBLE",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
    "NUMBA_CPU_NAME": "generic",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "NUMBA_NUM_THREADS": "1",
}
METHODS = ("rtn", "gptq", "awq", "drift", "tuned")
FLOATS = {"group_size": "auto"}
ASYMMETRIC = {"symmetric": False}
CASES = {
    **{
        f"{m} {model}": {"method": m, "model": model} for m in METHODS for model in ("llama", "moe")
    },
    **{
        f"{m} {grid}": {"method": m, "grid": grid, **FLOATS}
        for m in METHODS
        for grid in ("fp8", "nvfp4", "mxfp4")
    },
    **{f"{m} asymmetric": {"method": m, "bits": 3, **ASYMMETRIC} for m in METHODS},
    **{f"{m} signed": {"method": m, "signed_scales": True} for m in ("rtn", "drift", "tuned")},
    "drift moe nvfp4": {"model": "moe", "grid": "nvfp4", **FLOATS},
    "drift rotated": {"rotate": True, "model": "tied"},
    "gptq rotated moe": {"method": "gptq", "rotate": True, "model": "moe"},
    "drift per row": {"bits": 8, "group_size": -1},
    "drift head": {"rules": [{"match": "lm_head", "bits": 6}]},
    "drift bfloat16": {"model": "bfloat16", "bits": 2},
    "drift gpt2": {"model": "gpt2"},
    **{f"format {name}": {"format_name": name} for name in ("gptq", "awq")},
    **{
        f"format {name} asymmetric": {"format_name": name, "loader": "transformers", **ASYMMETRIC}
        for name in ("gptq", "awq")
    },
}


def digest(tensors):
    import torch

    total = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        total.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        total.update(tensor.contiguous().flatten().view(torch.uint8).numpy())
    return total.hexdigest()[:20]


def fingerprint():
    """The kinds of arithmetic that the methods use, with no code of ours."""
    import torch

    generator = torch.Generator().manual_seed(0)
    x = torch.randn(512, 128, generator=generator)
    h = x.T @ x
    factor = torch.linalg.cholesky(h)
    heads = x.view(4, 4, 32, 128)
    results = [
        torch.cholesky_solve(x.T, factor),
        torch.linalg.solve_triangular(factor, x.T, upper=False),
        torch.linalg.qr(h).Q,
        torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True),
        torch.nn.functional.silu(x),
        *(f(x) for f in (torch.exp, torch.exp2, torch.sin, torch.cos, torch.tanh)),
        *(f(x.abs()) for f in (torch.log, torch.log2, torch.sqrt, torch.rsqrt)),
        x.abs() ** 0.3,
        x.softmax(1).cumsum(1),
        x.norm(dim=1),
        x.mean(0),
    ]
    return digest(dict(enumerate(results)))


def exported(
    folder, work, method="drift", rotate=False, format_name="compressed_tensors", **scheme
):
    from quantizing import Job
    from safetensors.torch import load_file

    from quantplan.methods.registry import METHODS

    settings = {"rotate": rotate} | ({"steps": 4} if method == "tuned" else {})
    job = Job(folder, METHODS[method](**settings), format_name=format_name, **scheme)
    job.run(work)
    return load_file(job.export(work) / "model.safetensors")


def hashes(work):
    import torch
    from tiny import tiny_checkpoint

    # Otherwise a processor with bfloat16 units would use them.
    capabilities = dict(torch.cpu.get_capabilities(), avx512_bf16=False)
    torch.cpu.get_capabilities = lambda: capabilities
    models = {
        "llama": tiny_checkpoint(work / "llama"),
        "tied": tiny_checkpoint(work / "tied", tie_word_embeddings=True),
        "bfloat16": tiny_checkpoint(work / "bfloat16", dtype=torch.bfloat16),
        "moe": tiny_checkpoint(work / "moe", "qwen3_moe", num_experts=4),
        "gpt2": tiny_checkpoint(work / "gpt2", "gpt2"),
    }
    found = {}
    for name, case in CASES.items():
        options = {key: value for key, value in case.items() if key != "model"}
        found[name] = digest(exported(models[case.get("model", "llama")], work / name, **options))
    return found


def record(out):
    """Libraries read the variables as they load, so this takes a new process."""
    path = os.pathsep.join(
        filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[1])])
    )
    environment = os.environ | PINNED | {"PYTHONPATH": path}
    subprocess.run([sys.executable, __file__, out], env=environment, check=True)


if __name__ == "__main__":
    if not PINNED.items() <= os.environ.items():
        record(sys.argv[1])
    else:
        with TemporaryDirectory() as folder:
            result = {"arithmetic": fingerprint(), "exports": hashes(Path(folder))}
        Path(sys.argv[1]).write_text(json.dumps(result, indent=2) + "\n")
