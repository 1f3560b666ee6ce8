"""GPTQ and AWQ files in their real loader, which needs an environment of its own."""

import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from exports import INT4, PREFIXES, Job
from tiny import tiny_checkpoint

from quantplan.errors import QuantplanError
from quantplan.formats import awq, gptq
from quantplan.runtimes.rehearse import rehearse
from quantplan.runtimes.reload import reload

PYTHON = os.environ.get("GPTQMODEL_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="GPTQMODEL_PYTHON names no interpreter")


def job_of(folder, **scheme):
    source = tiny_checkpoint(folder, dtype=torch.bfloat16, attention_bias=True)
    scheme = replace(INT4, scale_dtype="bfloat16", **scheme)
    return Job.of(source, scheme, {"1.self_attn.k_proj": None})


@pytest.mark.parametrize(
    ("format_name", "scheme"),
    [
        ("gptq", {}),
        ("gptq", {"bits": 3, "symmetric": False, "min_zero": 1}),
        ("gptq", {"bits": 8, "group_size": -1, "signed_scales": True}),
        ("awq", {}),
        ("awq", {"symmetric": False}),
    ],
)
def test_the_loader_really_runs_and_agrees(tmp_path, format_name, scheme):
    job = job_of(tmp_path / "source", **scheme)
    rehearsal = rehearse(job.weights, job.owners, job.targets, format_name, None, python=PYTHON)
    job.export(tmp_path / "out", format_name, layout=rehearsal["layout"])
    whole, cut = (
        reload(tmp_path / "out", None, PREFIXES, python=PYTHON, large=n) for n in (1e9, 0)
    )
    for report in (rehearsal, whole, cut):
        assert (report["status"], report["tensors_not_compared"]) == ("passed", 0)
        assert report["logit_error"] < 0.02 and report["versions"]["gptqmodel"]
        assert str(Path(PYTHON).parents[1]) not in json.dumps(report)


@pytest.mark.parametrize("format_name", ["gptq", "awq"])
def test_a_layout_that_only_we_read_is_caught(tmp_path, monkeypatch, format_name):
    """Our writer and our reader agree on a wrong convention, so only the loader can tell."""
    if format_name == "awq":
        monkeypatch.setattr(awq, "ORDER", list(range(8)))
        monkeypatch.setattr(awq, "NIBBLES", list(range(8)))
    else:
        pack = gptq.pack

        def without_minus_one(codes):
            return pack(codes) | {"qzeros": gptq.pack_bits(gptq.zero_points(codes).T, 4)}

        monkeypatch.setattr(gptq, "pack", without_minus_one)
        monkeypatch.setattr(
            gptq, "_zeros", lambda z, bits, rows, _: gptq.unpack_bits(z, bits, rows)
        )
    job_of(tmp_path / "source").export(tmp_path / "out", format_name)
    with pytest.raises(QuantplanError, match="loads wrong values into"):
        reload(tmp_path / "out", None, PREFIXES, python=PYTHON)
