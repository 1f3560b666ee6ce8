"""A real model's keys are respelled as a vendor might, and must lead back to the real owners."""

import json
import re
from dataclasses import replace

import pytest
import torch
from audit_cases import make_case
from safetensors.torch import load_file, save_file

from quantplan.audit.alias_owners import alias_owners
from quantplan.audit.estimate import describe_dry_run
from quantplan.checkpoint.weights import open_weights
from quantplan.errors import QuantplanError

RESPELLED = {
    r"^model\.embed_tokens": "embed",
    r"^model\.": "",
    r"^lm_head": "head",
    r"\.self_attn\.": ".attn.",
    r"\.q_proj": ".wq",
    r"\.mlp\.": ".ffn.",
    r"(\d)\.gate_proj": r"\1.w1",
}
ALIASES = """\
decoder_prefix: model.layers|layers
outside: [model.embed_tokens|embed:embedding, lm_head|head:head, model.norm|norm:norm]
add:
  self_attn|attn: [q_proj|wq:0:q]
  mlp|ffn:moe: {experts: {"#": [gate_proj|w1]}}
"""


def respell(key):
    for pattern, new in RESPELLED.items():
        key = re.sub(pattern, new, key)
    return key


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    return make_case(tmp_path_factory.mktemp("real"), "qwen3_moe")


def vendor(real, folder, extra=None):
    source = load_file(real.folder / "model" / "model.safetensors")
    tensors = {respell(key): tensor for key, tensor in source.items()} | (extra or {})
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "vendor", "num_experts": 8}))
    weights, definition = open_weights(folder), real.edited(ALIASES).definition
    owners = alias_owners(weights, definition)
    return replace(real, weights=weights, owners=owners, definition=definition)


def test_aliases_lead_to_the_owners_of_the_real_model(real, tmp_path):
    case = vendor(real, tmp_path)
    columns = ["owner", "region", "prefix", "layer", "path", "expert", "kind", "rows", "columns"]
    ours, true = (c.owners.sort_by("owner").select(columns).to_pylist() for c in (case, real))
    for row in ours:
        if row["path"] == "mlp.gate":  # from headers, a router's matrix looks like any other
            row |= {"kind": "other", "rows": None, "columns": None}
    assert ours == true
    targets, coverage = case.validate()
    assert [t.stored for t in targets] == [respell(t.stored) for t in real.validate()[0]]
    assert not coverage["checked_against_model"] and real.validate()[1]["checked_against_model"]
    assert "Not checked against a real model" in describe_dry_run(coverage)


def test_a_scale_goes_with_its_weight(real, tmp_path):
    keys = ("layers.0.attn.wq.weight", "layers.0.attn.wq.scale")
    fp8 = (torch.ones(64, 64).to(torch.float8_e4m3fn), torch.ones(2, 2))
    targets, _ = vendor(real, tmp_path, dict(zip(keys, fp8, strict=True))).validate()
    assert targets[0].keys == keys


@pytest.mark.parametrize("key", ["layers.0.attn.wq_b.weight", "layers.1.bias", "mtp.0.weight"])
def test_a_key_that_no_alias_fits_stops_the_run(real, tmp_path, key):
    with pytest.raises(QuantplanError, match=key):
        vendor(real, tmp_path, {key: torch.ones(32, 32)}).validate()
