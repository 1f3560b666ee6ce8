"""The GPU benchmark at a toy size, so that a real GPU's time is not spent on its faults."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from quantplan.methods.registry import METHODS

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu.py"


def test_both_shapes_run_with_every_method():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    table = subprocess.check_output(
        [sys.executable, SCRIPT, "--toy", "--device", device, "--methods", *METHODS], text=True
    )
    rows = [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]
    shapes, methods = ("Llama-3-8B", "Qwen3-30B-A3B"), ("plain", *METHODS)
    assert [row[:2] for row in rows] == [[shape, method] for shape in shapes for method in methods]
    for _, method, *cells in rows:
        layers, total, each, read, sums, solve, rest, peak, error = map(float, cells)
        assert each * layers == pytest.approx(total, abs=0.01)
        assert read + sums + solve + rest == pytest.approx(total, abs=0.01)
        assert min(read, solve, rest) > 0 and (sums > 0) == (method != "rtn")
        assert (peak > 0) == (device == "cuda")
        # Four bits leave about a tenth of a random weight. GPTQ trades some of that for outputs.
        assert 0.08 < error < 0.25, method
