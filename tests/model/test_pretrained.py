import json

import pytest
import torch
from safetensors.torch import save_file
from tiny import save, tiny_model, tiny_tokens
from transformers import AutoModelForCausalLM

from quantplan.checkpoint.weights import open_weights
from quantplan.model.pretrained import load_pretrained


def both(folder):
    return load_pretrained(open_weights(folder)), AutoModelForCausalLM.from_pretrained(folder)


def parameters(model):
    return {name: (p.dtype, p.requires_grad) for name, p in model.named_parameters()}


@pytest.mark.parametrize("stored", ["embedding", "head", "both", "both, different"])
def test_parameters_are_tied_as_transformers_ties_them(tmp_path, stored):
    model = tiny_model(tie_word_embeddings=True)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    state["lm_head.weight"] += stored == "both, different"
    state.pop({"embedding": "lm_head.weight", "head": "model.embed_tokens.weight"}.get(stored), 0)
    save_file(state, save(model, tmp_path) / "model.safetensors", {"format": "pt"})
    ours, stock = both(tmp_path)
    assert torch.equal(ours(tiny_tokens()).logits, stock(tiny_tokens()).logits)
    assert parameters(ours.to(torch.float16)) == parameters(stock.to(torch.float16))
    tied = ours.lm_head.weight is ours.model.embed_tokens.weight
    assert tied == (stored != "both, different")


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_settings_are_those_of_from_pretrained(tmp_path, file):
    save(tiny_model("gpt2"), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {"dtype": "bfloat16"}
    (tmp_path / "generation_config.json").unlink()
    settings = {"eos_token_id": [7, 9], "do_sample": True, "temperature": 0.3}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / file).write_text(json.dumps(settings | (config if file == "config.json" else {})))
    ours, stock = both(tmp_path)
    assert ours.generation_config.temperature == 0.3
    assert ours.generation_config.to_dict() == stock.generation_config.to_dict()
    assert parameters(ours) == parameters(stock)
    assert (ours.name_or_path, ours.config.name_or_path) == (str(stock.name_or_path),) * 2
    assert not any(module.training for module in ours.modules())
