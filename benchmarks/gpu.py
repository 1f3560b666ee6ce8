"""Time per phase and peak memory on models of random weights, beside a plain float32 GPTQ.

It uses the library alone: no network, DVC or Hydra.
"""

import argparse
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from plain_gptq import PlainGptq, PlainStatistics
from synthetic import write_synthetic

from quantplan.audit.owners import map_owners
from quantplan.audit.rules import SchemeRequest
from quantplan.audit.validate import validate
from quantplan.checkpoint.weights import open_weights
from quantplan.engine.quantize import quantize
from quantplan.engine.solver import Solver
from quantplan.formats.limits import limits
from quantplan.methods.registry import make_method
from quantplan.methods.statistics import Statistics
from quantplan.model.loader import StreamedModel
from quantplan.plan.registry import load_definitions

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
PHASES = {
    "read": [(StreamedModel, "read"), (StreamedModel, "read_experts")],
    "statistics": [(Statistics, "add"), (PlainStatistics, "add")],
    "solve": [(Solver, "solve")],
}


def run(folder, method, tokens, device):
    """Seconds by phase for quantizing a checkpoint."""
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
        for phase, places in PHASES.items():
            for owner, name in places:
                stack.enter_context(patch.object(owner, name, timed(phase, getattr(owner, name))))
        job = (weights, targets, plan, plan.shared_input_plan(config).groups, method, tokens)
        timed("total", quantize)(*job, work / "codes", scratch=work / "scratch", device=device)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--windows", type=int, default=128, help="of 2,048 tokens")
    parser.add_argument(
        "--shrink", type=int, default=1, help="divide every size, to try it on a CPU"
    )
    options = parser.parse_args()
    tokens = torch.randint(256, (options.windows, 2048), generator=torch.Generator().manual_seed(0))
    print("| Shape | Method | Layers | Seconds | A layer | Read | Sums | Solve | Rest | GiB |")
    print("|---" * 10 + "|")
    for shape, (config, layers) in SHAPES.items():
        config = COMMON | config
        config |= {
            k: max(128, v // options.shrink // 128 * 128)
            for k, v in config.items()
            if k.endswith("_size")
        }
        layers = max(1, layers // options.shrink)
        # The baseline takes too long for more than one layer; compare it by the layer.
        for count, methods in ((1, [PlainGptq()]), (layers, map(make_method, ("gptq", "drift")))):
            with TemporaryDirectory() as folder:
                write_synthetic(Path(folder), config | {"num_hidden_layers": count}, options.device)
                for method in methods:
                    seconds = run(folder, method, tokens, options.device)
                    total = seconds.pop("total")
                    times = [
                        total,
                        total / count,
                        *map(seconds.get, PHASES),
                        total - seconds.total(),
                    ]
                    peak = torch.cuda.max_memory_allocated() / 2**30
                    cells = [shape, method.name, count, *(f"{v:.1f}" for v in (*times, peak))]
                    print("|", " | ".join(map(str, cells)), "|", flush=True)
                    if options.device == "cuda":
                        torch.cuda.empty_cache()
                        torch.cuda.reset_peak_memory_stats()


if __name__ == "__main__":
    main()
