import pytest
import torch
from behaviour import run
from tiny import tiny_config
from transformers import AutoConfig

from quantplan.errors import QuantplanError
from quantplan.model import twin
from quantplan.model.shell import build_model
from quantplan.model.twin import build_twin, twin_config, twin_tokens

# The shapes that published checkpoints have and the defaults lack.
PUBLISHED = {
    "llama": {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3},
    "qwen3": {"hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 8},
    "phi3": {
        "num_attention_heads": 24,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rope_parameters": {
            "rope_type": "longrope",
            "partial_rotary_factor": 0.75,
            "long_factor": [2.0] * 48,
            "short_factor": [1.0] * 48,
        },
    },
    "granitemoe": {"hidden_size": 1024, "num_attention_heads": 16, "num_local_experts": 32},
    "deepseek_v3": {"num_hidden_layers": 5, "quantization_config": {"quant_method": "fp8"}},
    "qwen2_5_vl": {
        "text_config": {
            "hidden_size": 3584,
            "num_hidden_layers": 4,
            "num_attention_heads": 28,
            "num_key_value_heads": 4,
            "rope_parameters": {"rope_type": "default", "mrope_section": [16, 24, 24]},
        }
    },
    "gemma4_text": {"num_hidden_layers": 12, "num_kv_shared_layers": 6},
    "mamba2": {"num_hidden_layers": 2},
}


def decoder_tensors(model):
    return [name for name in model.state_dict() if "visual" not in name]


@pytest.mark.parametrize("model_type", PUBLISHED)
def test_the_twin_has_the_same_tensors_and_runs(model_type):
    config = AutoConfig.for_model(model_type, **PUBLISHED[model_type])
    before = config.to_dict()
    small = build_twin(config)
    assert config.to_dict() == before
    assert decoder_tensors(small) == decoder_tensors(build_model(config))
    assert "quantization_config" not in small.config.to_dict()
    assert sum(p.numel() for p in small.parameters()) < 12e6
    assert all(m.in_features % 32 == 0 for m in small.modules() if isinstance(m, torch.nn.Linear))
    assert run(small, twin_tokens(1)).isfinite().all()


def test_the_tokens_outrun_a_sliding_window():
    assert twin_config(AutoConfig.for_model("gemma2")).sliding_window < twin_tokens().shape[1]


def test_special_tokens_stay_apart_and_out_of_the_text():
    config = twin_config(AutoConfig.for_model("qwen3_vl"))
    special = {config.image_token_id, config.video_token_id, config.vision_start_token_id}
    assert len(special) == 3 and max(special) < config.text_config.vocab_size
    assert twin_tokens(64).max() < min(special)


def test_the_seed_alone_decides_the_weights():
    config, state = tiny_config("llama"), torch.get_rng_state()
    first, again, other = (build_twin(config, seed=seed).model.norm.weight for seed in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_twin_that_stays_large_is_refused_before_it_is_built(monkeypatch):
    monkeypatch.setattr(twin, "LIMITS", {})
    with pytest.raises(QuantplanError, match=r"embed_tokens.weight is still \[10000000000, "):
        build_twin(AutoConfig.for_model("llama", vocab_size=10**10, num_hidden_layers=1))
