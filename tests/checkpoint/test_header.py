"""Our header parser against safetensors' own, on damaged files."""

import json
import random

import pytest
import safetensors
import torch
from safetensors.torch import save

from quantplan.checkpoint.header import MAX_HEADER_BYTES, read_header
from quantplan.errors import QuantplanError

GOOD = save({"a": torch.ones(2, 3), "b": torch.arange(4), "c": torch.ones(0), "é": torch.ones(())})
START = 8 + int.from_bytes(GOOD[:8], "little")
JUNK = [None, True, -1, 0, 4, 1.0, 2**64, "", "F32", "I32", [], {}, [0, 0], [6], [2**61] * 3, [[]]]


def parse(data):
    return read_header("f.safetensors", len(data), lambda size: data[:size])


def with_header(text):
    return len(text.encode()).to_bytes(8, "little") + text.encode() + GOOD[START:]


def changed_bytes(rng):
    data = bytearray(GOOD)
    at = rng.randrange(START)
    data[at : at + rng.choice([0, 1, 1, 1, 2])] = [rng.choice(b'0123489[]{}",:\\ -e\0\xff')]
    return bytes(data)


def changed_fields(rng):
    header = json.loads(GOOD[8:START])
    holder, name = header, rng.choice(list(header))
    while rng.random() < 0.7 and isinstance(holder[name], dict | list) and holder[name]:
        holder = holder[name]
        name = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
    holder[name] = rng.choice(JUNK)
    return with_header(json.dumps(header))


@pytest.mark.parametrize("mutate", [changed_bytes, changed_fields])
def test_what_we_accept_safetensors_reads_the_same_way(mutate):
    rng, accepted = random.Random(0), 0
    for _ in range(5000):
        data = mutate(rng)
        try:
            tensors = parse(data)
        except QuantplanError as error:
            assert "f.safetensors" in str(error)
            continue
        accepted += 1
        assert {
            t.key: {"dtype": t.dtype, "shape": list(t.shape), "data": data[t.offset :][: t.nbytes]}
            for t in tensors
        } == dict(safetensors.deserialize(data))
    assert 20 < accepted < 2500


def test_every_truncation_is_refused():
    assert len(parse(GOOD)) == 4
    for size in range(len(GOOD)):
        with pytest.raises(QuantplanError):
            parse(GOOD[:size])


def test_an_oversized_header_is_refused_from_its_first_bytes():
    def head(size):
        assert size == 8
        return (MAX_HEADER_BYTES + 1).to_bytes(8, "little")

    with pytest.raises(QuantplanError, match="the limit is 25,000,000"):
        read_header("f.safetensors", 10**12, head)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"b"', '"a"', "lists a twice"),
        ("[2,3]", "[3,3]", "a has 24 bytes for F32 of shape"),
        ("[2,3]", "[" * 100_000, "recursion"),
        ('"a"', '"\\ud800"', "not printable"),
    ],
    ids=["duplicate", "shape", "nesting", "surrogate"],
)
def test_faults_are_named(old, new, message):
    with pytest.raises(QuantplanError, match=message):
        parse(with_header(GOOD[8:START].decode().replace(old, new)))
