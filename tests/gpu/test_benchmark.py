"""The GPU benchmark at a toy size, so that a real GPU's time is not spent on its faults."""

import subprocess
import sys
from pathlib import Path

import torch

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu.py"


def test_both_shapes_run_with_every_method():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    table = subprocess.check_output(
        [sys.executable, SCRIPT, "--toy", "--device", device], text=True
    )
    rows = [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]
    shapes, methods = ("Llama-3-8B", "Qwen3-30B-A3B"), ("plain", "gptq", "drift")
    assert [row[:2] for row in rows] == [[shape, method] for shape in shapes for method in methods]
