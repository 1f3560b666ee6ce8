"""Ways in which other quantizers have silently damaged these architectures."""

import json

import contract
import pytest
import torch
from behaviour import run
from safetensors.torch import load_file, save_file
from tiny import tiny_model, tiny_tokens

from quantplan.audit.owners import find_owners, map_owners
from quantplan.audit.rules import SchemeRequest
from quantplan.audit.validate import validate
from quantplan.checkpoint.weights import open_weights
from quantplan.plan.registry import load_definitions


def subject(folder, model_type, **overrides):
    model = tiny_model(model_type, **overrides)
    return contract.Subject(model, folder, load_definitions().for_type(model_type))


def stored(folder):
    return {k: t for path in folder.glob("*.safetensors") for k, t in load_file(path).items()}


@pytest.mark.parametrize("model_type", ["llava", "gemma3", "qwen3_vl"])
def test_towers_and_prediction_layers_keep_their_names_and_bytes(tmp_path, model_type):
    made = subject(tmp_path, model_type)
    source = stored(tmp_path / "source") | {"mtp.layers.0.mlp.up_proj.weight": torch.randn(32, 32)}
    save_file(source, tmp_path / "source" / "model.safetensors", {"format": "pt"})
    made.weights = open_weights(tmp_path / "source")
    made.owners = map_owners(made.weights, made.definition.decoder_prefixes)
    contract.check_round_trip(made, "rtn")

    written = stored(tmp_path / "rtn" / "out")
    replaced = {key for target in made.validate()[0] for key in target.keys}
    assert len(replaced) == 7 * made.model.config.text_config.num_hidden_layers
    assert all(torch.equal(written[key], source[key]) for key in source.keys() - replaced)
    assert {key.rpartition(".")[0] for key in written} == {k.rpartition(".")[0] for k in source}
    if model_type != "qwen3_vl":  # these are stored under older names than they run under
        assert not replaced & made.model.state_dict().keys()


@pytest.mark.parametrize("model_type", ["mixtral", "granitemoe", "gpt_oss", "llama4_text"])
def test_every_matrix_of_square_fused_experts_is_quantized(tmp_path, model_type):
    made = subject(tmp_path, model_type, hidden_size=64, intermediate_size=64, num_local_experts=8)
    experts = [t for t in made.validate()[0] if t.kind == "expert" and t.layer == 1]
    assert len(experts) == 8 * 3 and {(t.rows, t.columns) for t in experts} == {(64, 64)}
    contract.check_round_trip(made, "gptq")


def test_each_layer_runs_with_its_own_mask_and_rotary_base(tmp_path):
    made, tokens = subject(tmp_path, "gemma3_text"), tiny_tokens(1)
    config = made.model.config
    assert config.layer_types == ["sliding_attention", "full_attention"] * 2
    assert len({rope["rope_theta"] for rope in config.rope_parameters.values()}) == 2
    unlimited = tiny_model("gemma3_text", sliding_window=32)
    assert not torch.allclose(run(unlimited, tokens), run(made.model, tokens), atol=1e-2)
    contract.check_engine_is_exact(made)


def test_deepseek_v41_is_audited_from_its_stored_names(tmp_path):
    """The names are those that vLLM's loader takes. No real checkpoint or class was at hand."""
    scaled = ["attn.wq_a", "attn.wq_b", "attn.wkv", "attn.wo_a", "attn.wo_b", "engram.embed"]
    scaled += ["engram.wkv", "attn.indexer.wq_b", *(f"ffn.shared_experts.w{n}" for n in "123")]
    plain = ["attn.compressor.wkv", "attn.compressor.wgate", "attn.indexer.wk", "ffn.gate"]
    plain += ["attn.indexer.weights_proj"]
    norms = ["attn_norm", "ffn_norm", "attn.q_norm", "attn.kv_norm", "attn.compressor.norm"]
    vectors = [f"{name}.weight" for name in [*norms, "attn.indexer.k_norm"]]
    vectors += [f"hc_{side}_{part}" for side in ("attn", "ffn") for part in ("fn", "base", "scale")]
    vectors += ["attn.attn_sink", "ffn.gate.bias", "engram.q_weight", "engram.k_weight"]

    def exponents(*shape):
        return torch.full(shape, 127, dtype=torch.uint8).view(torch.float8_e8m0fnu)

    layer = {name: torch.ones(64) for name in vectors}
    layer |= {f"{name}.weight": torch.ones(64, 64) for name in plain}
    for name in scaled:
        layer[f"{name}.weight"] = torch.ones(64, 64).to(torch.float8_e4m3fn)
        layer[f"{name}.scale"] = exponents(2, 2)
    for name in (f"ffn.experts.{expert}.w{n}" for expert in range(2) for n in "123"):
        layer[f"{name}.weight"] = torch.zeros(64, 32, dtype=torch.int8)
        layer[f"{name}.scale"] = exponents(64, 2)
    outside = ["embed", "head", "norm", "vision.patch_embed", "aligner.w1", "mtp.0.attn.wq_a"]
    tensors = {f"{name}.weight": torch.ones(64, 64) for name in outside}
    tensors |= {f"image_{name}": torch.ones(64) for name in ("start", "end", "newline")}
    save_file(
        tensors | {f"layers.0.{k}": t for k, t in layer.items()}, tmp_path / "model.safetensors"
    )
    config = {
        "model_type": "deepseek_v41",
        "text_config": {"n_routed_experts": 2},
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))

    weights, definition = open_weights(tmp_path), load_definitions().for_config(config)
    owners, request = find_owners(weights, definition, False), SchemeRequest(group_size=32)
    targets, coverage = validate(weights.manifest, owners, definition, "rtn", request, None, config)
    assert not coverage["checked_against_model"] and not coverage["unused_declarations"]
    assert len(targets) == 7 + 3 + 2 * 3
    expert = next(t for t in targets if t.name == "model.layers.0.mlp.experts.1.up_proj")
    assert expert.keys == ("layers.0.ffn.experts.1.w3.weight", "layers.0.ffn.experts.1.w3.scale")
    assert (expert.rows, expert.columns) == (64, 64)
