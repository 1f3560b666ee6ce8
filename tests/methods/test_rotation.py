import pytest
import torch
from methods.layers import kl, logits
from quantizing import Job, file_bytes
from tiny import save, tiny_checkpoint, tiny_model, tiny_tokens
from transformers import AutoModelForCausalLM

from quantplan.checkpoint.weights import open_weights
from quantplan.errors import QuantplanError
from quantplan.formats.export import export
from quantplan.methods.registry import METHODS
from quantplan.plan.registry import load_definitions
from quantplan.transforms.rotated import RotatedModel


def rotated(folder):
    weights = open_weights(folder)
    plan = load_definitions().for_config(weights.checkpoint.config).effective("rtn")
    return RotatedModel(weights, plan)


@pytest.mark.parametrize(
    "family",
    ["llama", "qwen2", "gemma", "phi3", "granitemoe", "gpt_oss", "llama4_text", "qwen3_next"],
)
def test_rotation_alone_leaves_the_logits_unchanged(tmp_path, family):
    model, tokens = tiny_model(family), tiny_tokens()
    streamed = rotated(save(model, tmp_path))
    streamed.fill(streamed.read(streamed.names()))
    torch.testing.assert_close(
        logits(streamed.model, tokens), logits(model, tokens), atol=2e-4, rtol=0
    )
    old, new = (m.get_input_embeddings().weight for m in (model, streamed.model))
    assert torch.cosine_similarity(old, new).abs().max() < 0.6


def test_values_turn_within_their_heads(tmp_path):
    model, tokens, values = tiny_model(), tiny_tokens(), []
    streamed = rotated(save(model, tmp_path))
    streamed.fill(streamed.read(streamed.names()))
    for each in (model, streamed.model):
        projection = each.model.layers[1].self_attn.v_proj
        projection.register_forward_hook(lambda *call: values.append(call[2].view(-1, 16)))
        logits(each, tokens)
    torch.testing.assert_close(values[0].norm(dim=1), values[1].norm(dim=1))
    assert torch.cosine_similarity(*values).abs().mean() < 0.5


@pytest.mark.parametrize(
    ("family", "method"),
    [("llama", "rtn"), ("qwen2", "tuned"), ("mixtral", "drift"), ("qwen3_moe", "awq")],
)
def test_the_rotated_export_needs_only_the_stock_loader(tmp_path, family, method):
    model, unseen = tiny_model(family, tie_word_embeddings=True), tiny_tokens(seed=1)
    rules = [{"match": "*.0.self_attn.o_proj", "skip": True}]
    method = METHODS[method](rotate=True)
    job = Job(save(model, tmp_path / "model"), method, bits=8, rules=rules)
    job.run(tmp_path, tiny_tokens(32), batch_tokens=256)
    paths = tmp_path / "codes", tmp_path / "out"
    export(job.weights, job.owners, job.targets, *paths, "compressed_tensors", method=method.name)
    loaded, info = AutoModelForCausalLM.from_pretrained(paths[1], output_loading_info=True)
    assert not info["missing_keys"] and not loaded.config.tie_word_embeddings
    assert kl(logits(model, unseen), logits(loaded, unseen)) < 2e-4
    assert (loaded.model.norm.weight == 1).all()


def test_rotation_is_the_same_every_time(tmp_path):
    job = Job(tiny_checkpoint(tmp_path / "model"), METHODS["gptq"](rotate=True))
    for run in "ab":
        job.run(tmp_path / run)
    assert file_bytes(tmp_path / "a/codes") == file_bytes(tmp_path / "b/codes")


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("gpt2", "not an RMS norm"),
        ("gemma2", "no projection reads post_attention_layernorm"),
        ("deepseek_v3", "several projections have the role"),
        ("llava", "vision_tower would still use the unrotated"),
    ],
)
def test_what_rotation_would_change_is_refused_with_the_reason(tmp_path, family, reason):
    with pytest.raises(QuantplanError, match=f"{reason}.*method.rotate=false"):
        rotated(tiny_checkpoint(tmp_path, family))


def test_a_definition_that_misses_a_norm_is_caught_by_the_twin(tmp_path):
    weights = open_weights(tiny_checkpoint(tmp_path))
    layer = {
        "input_layernorm": "input_layernorm:!:norm",
        "self_attn": ["q_proj:0:q", "k_proj:0:k", "v_proj:0:v", "o_proj:1:o"],
        "post_attention_layernorm": "post_attention_layernorm:!",
        "mlp": ["gate_proj:0:gate", "up_proj:0:up", "down_proj:1:down"],
    }
    plan = load_definitions().for_type("llama").effective("rtn", ["model", "layers", "#", layer])
    with pytest.raises(QuantplanError, match="touches the residual stream"):
        RotatedModel(weights, plan)
