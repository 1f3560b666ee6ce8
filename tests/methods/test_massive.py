import pytest
import torch
from quantizing import Job, dequantized, install
from tiny import save, tiny_model, tiny_tokens

from quantplan.solvers import massive


@torch.no_grad()
def with_a_sink(model_type):
    """One neuron of layer 0 makes the stream of token 0, and of no other, massive."""
    model = tiny_model(model_type, num_hidden_layers=3)
    embedding, layer = model.model.embed_tokens.weight, model.model.layers[0]
    embedding[:, 0], embedding[0, 0] = 0, 10
    layer.self_attn.o_proj.weight[0] = 0
    if model_type == "llama":
        entries = [layer.mlp.gate_proj.weight[0], layer.mlp.up_proj.weight[0]]
    else:
        entries = layer.mlp.experts.gate_up_proj.flatten(0, 1)[:: model.config.intermediate_size]
    for row in entries:
        row.zero_()[0] = 10
    return model


def tokens(windows, seed):
    return tiny_tokens(windows, seed=seed).index_fill(1, torch.tensor(0), 0)


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_drift_beats_gptq_in_spite_of_a_massive_first_token(tmp_path, monkeypatch, model_type):
    folder, held_out = save(with_a_sink(model_type), tmp_path / "model"), tokens(32, seed=1)

    @torch.no_grad()
    def kl(method, name):
        Job(folder, method).run(tmp_path / name, tokens(64, seed=0), batch_tokens=1024)
        quantized = install(with_a_sink(model_type), dequantized(tmp_path / name / "codes"))
        p, q = (m(held_out).logits.log_softmax(-1) for m in (with_a_sink(model_type), quantized))
        return (p.exp() * (p - q)).sum(-1).mean().item()

    gptq, drift = kl("gptq", "gptq"), kl("drift", "drift")
    monkeypatch.setattr(massive, "MASSIVE", torch.inf)
    assert drift < gptq < kl("drift", "undiscounted")


def test_only_massive_tokens_are_discounted():
    x, stream = torch.eye(4), torch.tensor([1.0, 10.0, 1600.0, 1.0])
    weight = torch.diag(torch.tensor([1.0, 1.0, 1.0, 160.0]))
    factors = massive.discount(x, weight, stream, torch.tensor(1.0))
    assert factors.tolist() == pytest.approx([1, 1, 0.01, 0.1], rel=1e-3)


def test_a_massive_token_does_not_overflow_float16():
    x, weight = torch.tensor([[30000.0]]).half(), torch.full((4, 1), 1.5).half()
    factor = massive.discount(x, weight, torch.zeros(1), torch.tensor(100.0))
    assert factor.item() == pytest.approx(1600 / 90000)
