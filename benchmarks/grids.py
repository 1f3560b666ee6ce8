"""GGUF's types: the search for scales beside llama.cpp's, and the time of a solve beside int4's.

The weights are Gaussian and the channels' importance is log-normal. llama.cpp's search is called in
its own library, as llama-quantize calls it with an importance matrix.
"""

import argparse
import ctypes
import time
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor

from quantplan.grids.base import as_columns
from quantplan.grids.codes import Codes
from quantplan.grids.registry import make_grid
from quantplan.grids.scheme import Scheme
from quantplan.grids.spec import GGUF_TYPES
from quantplan.methods.registry import METHODS
from quantplan.solvers.gptq import search_scales

LIBRARY = Path(__file__).resolve().parents[1] / ".engines/llama.cpp/lib/libggml-base.so"


def ours(weight: Tensor, importance: Tensor, name: str) -> Tensor:
    v = as_columns(weight[None])
    grid = make_grid(Scheme.of(name), v)
    scales = search_scales(v, importance[None], grid)
    return Codes.encode(grid, grid.round(v, scales)[0], scales)[0].dequantize()


def theirs(weight: Tensor, importance: Tensor, name: str, library: Path) -> Tensor:
    quantize = ctypes.CDLL(str(library)).ggml_quantize_chunk
    pointer = ctypes.c_void_p
    quantize.argtypes = [ctypes.c_int, pointer, pointer, *[ctypes.c_int64] * 3, pointer]
    kind = gguf.GGMLQuantizationType[name.upper()]
    data = np.zeros(gguf.quant_shape_to_byte_shape(weight.shape, kind), np.uint8)
    quantize(kind, weight.data_ptr(), data.ctypes.data, 0, *weight.shape, importance.data_ptr())
    return torch.from_numpy(gguf.dequantize(data, kind))


def seconds(weight: Tensor, schemes: list[Scheme], method: str, repeats: int) -> list[float]:
    """The least CPU time of each solve. They take turns, so that a busy spell hits all alike."""
    solver, x = METHODS[method]().build().solver, torch.randn(2048, weight.shape[1])
    statistics = solver.statistics(weight[None])
    statistics.add(0, x, 1.01 * x)

    def once(scheme: Scheme) -> float:
        start = time.process_time()
        solver.solve(weight[None], statistics, scheme)
        return time.process_time() - start

    return np.min([[once(scheme) for scheme in schemes] for _ in range(repeats)], 0).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", nargs=2, type=int, default=[2304, 768], help="rows, columns")
    parser.add_argument("--method", default="drift", choices=METHODS)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--library", type=Path, default=LIBRARY)
    options = parser.parse_args()
    if not options.library.exists():
        raise SystemExit(f"There is no {options.library}. Run `make engines`.")
    torch.manual_seed(0)
    weight, importance = torch.randn(options.shape) * 0.03, torch.randn(options.shape[1]).exp()
    schemes = [Scheme(), *map(Scheme.of, GGUF_TYPES)]
    base, *times = seconds(weight, schemes, options.method, options.repeats)
    print(f"{schemes[0].label} takes {base:.2f} CPU seconds.\n")
    print("| Type | Weighted error, ours / llama.cpp's | Time / int4's |\n|---|---|---|")
    for name, taken in zip(GGUF_TYPES, times, strict=True):
        made = ours(weight, importance, name), theirs(weight, importance, name, options.library)
        error, peer = (((each - weight).square() * importance).sum() for each in made)
        print(f"| `{name}` | {error / peer:.3f} | {taken / base:.2f} |")


if __name__ == "__main__":
    main()
