"""Time per phase and peak memory on models of random weights, beside a plain float32 GPTQ.

It uses the library alone: no network, DVC or Hydra.
"""

import argparse
import gc
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from plain_gptq import PlainGptq
from synthetic import write_synthetic

from quantplan.audit.owners import map_owners
from quantplan.audit.rules import SchemeRequest
from quantplan.audit.validate import validate
from quantplan.checkpoint.weights import open_weights
from quantplan.engine.dispatch import Dispatcher
from quantplan.engine.quantize import quantize
from quantplan.grids.store import CodeStore
from quantplan.methods.registry import METHODS
from quantplan.model.loader import StreamedModel
from quantplan.plan.registry import load_definitions
from quantplan.runtimes.registry import limits

COMMON = {"num_attention_heads": 32, "head_dim": 128, "max_position_embeddings": 8192}
LLAMA = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336}
LLAMA |= {"num_key_value_heads": 8, "vocab_size": 128256}
MOE = {"model_type": "qwen3_moe", "hidden_size": 2048, "moe_intermediate_size": 768}
MOE |= {
    "num_key_value_heads": 4,
    "vocab_size": 151936,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}
# shape: config, and how many of its layers are run. All 48 of the second would take 61 GB of disk.
SHAPES = {"Llama-3-8B": (LLAMA, 32), "Qwen3-30B-A3B": (MOE, 6)}
TOY = {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 128}
TOY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 256, "num_experts": 8}
PHASES = ("read", "sums", "solve")


def run(folder, method, tokens, device):
    """Seconds by phase for quantizing a checkpoint, and its first matrix's relative error."""
    weights = open_weights(folder)
    config = weights.checkpoint.config
    definition = load_definitions().for_config(config)
    plan = definition.effective(None)
    owners = map_owners(weights, definition.decoder_prefixes)
    request, accepted = SchemeRequest(), limits("compressed_tensors", "transformers")
    targets, _ = validate(weights.manifest, owners, definition, "gptq", request, accepted, config)
    seconds = Counter()

    def clock():
        torch.get_device_module(device).synchronize()
        return time.perf_counter()

    def timed(phase, function):
        def call(*args, **kwargs):
            start = clock()
            result = function(*args, **kwargs)
            seconds[phase] += clock() - start
            return result

        return call

    with ExitStack() as stack:
        work = Path(stack.enter_context(TemporaryDirectory()))
        for phase, owner, name in (
            ("read", StreamedModel, "read"),
            ("read", StreamedModel, "read_experts"),
            ("sums", type(method.build().solver.statistics(torch.empty(1, 1, 1))), "add"),
            ("solve", Dispatcher, "solve"),
        ):
            stack.enter_context(patch.object(owner, name, timed(phase, getattr(owner, name))))
        job = (weights, targets, plan, plan.shared_input_plan(config).groups, method, tokens)
        timed("total", quantize)(*job, work / "codes", scratch=work / "scratch", device=device)
        return seconds, _error(work / "codes", weights, targets[0], method)


def _error(codes, weights, target, method):
    """It shows that the time went into real codes. Rescaled weights are compared by column."""
    ours = CodeStore(codes).codes(target.name).dequantize()
    source = weights.read(target.keys[0]).float()
    if method.build().prepare:
        ours, source = (matrix / matrix.norm(dim=0) for matrix in (ours, source))
    return ((ours - source).norm() / source.norm()).item()


def row(folder, layers, method, tokens, device):
    """Seconds in all, for a layer, by phase and for the rest; the peak GiB on a GPU; the error."""
    if device == "cuda":
        gc.collect()  # the last run's model refers to itself through its hooks
        torch.cuda.empty_cache()  # or its memory would not count as free in this run's budget
        torch.cuda.reset_peak_memory_stats()
    seconds, error = run(folder, method, tokens, device)
    total = seconds.pop("total")
    times = [total, total / layers, *(seconds[phase] for phase in PHASES), total - seconds.total()]
    peak = torch.cuda.max_memory_allocated() / 2**30
    return " | ".join(f"{value:.4f}" for value in (*times, peak, error))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to try the script itself")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["gptq", "drift"])
    options = parser.parse_args()
    ours = [METHODS[name]() for name in options.methods]
    windows = (4, 128) if options.toy else (128, 2048)
    tokens = torch.randint(256, windows, generator=torch.Generator().manual_seed(0))
    print(
        "| Shape | Method | Layers | Seconds | A layer | Read | Sums | Solve | Rest | GiB | Error |"
    )
    print("|---" * 11 + "|")
    for shape, (config, depth) in SHAPES.items():
        config = COMMON | config
        if options.toy:
            config, depth = {name: TOY.get(name, value) for name, value in config.items()}, 1
        # The baseline takes too long for more than one layer; compare it by the layer.
        for layers, methods in ((1, [PlainGptq()]), (depth, ours)):
            with TemporaryDirectory() as name:
                folder = Path(name)
                write_synthetic(folder, config | {"num_hidden_layers": layers}, options.device)
                for method in methods:
                    cells = row(folder, layers, method, tokens, options.device)
                    print(f"| {shape} | {method.name} | {layers} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
