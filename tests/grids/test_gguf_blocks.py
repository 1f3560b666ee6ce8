"""GGUF's types against the `gguf` package, which shares no code with ours."""

import gguf
import numpy as np
import pytest
import torch
from methods.problems import inputs, solve, solver, weights

from quantplan.formats.gguf.pack import pack, unpack
from quantplan.grids.scheme import Scheme
from quantplan.grids.spec import GGUF_TYPES

every_type = pytest.mark.parametrize("name", GGUF_TYPES)


def decoded(data, name):
    return gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[name.upper()])


@every_type
@pytest.mark.parametrize("method", ["rtn", "awq", "drift", "tuned"])
def test_gguf_decodes_what_a_method_made_bit_for_bit(name, method):
    scheme = Scheme.of(name)
    codes = solve(solver(method), weights(2, 6, 256), inputs(300, 256), scheme).codes
    data = pack(codes)
    assert data.shape == (2, 6, scheme.packed_bytes(1, 256))
    assert decoded(data, name).tobytes() == codes.dequantize().numpy().tobytes()


@every_type
@pytest.mark.filterwarnings("ignore:invalid value")  # some random halves are NaN
def test_any_bytes_are_unpacked_as_gguf_reads_them_and_packed_again(name):
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name.upper()]]
    generator = torch.Generator().manual_seed(0)
    data = torch.randint(256, (2, 9, 3 * size), generator=generator, dtype=torch.uint8)
    codes = unpack(data, name)
    assert codes.scheme.column_multiple == block
    np.testing.assert_array_equal(codes.dequantize().numpy(), decoded(data, name))
    assert torch.equal(pack(codes), data)


@pytest.mark.parametrize("method", ["rtn", "gptq"])
def test_q8_0_never_uses_the_code_that_cannot_be_negated(method):
    codes = solve(solver(method), weights(), inputs(), Scheme.of("q8_0")).codes
    levels = pack(codes).view(-1, 34)[:, 2:].view(torch.int8)
    assert (levels.min(), levels.max()) == (-127, 127)
