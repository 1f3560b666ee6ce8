import pytest
import torch
from tiny import save, tiny_model, tiny_tokens

from quantplan.checkpoint.weights import open_weights
from quantplan.evaluation.metrics import evaluate
from quantplan.evaluation.reference import write_reference


def scored(tmp_path, source, other, tokens):
    first, second = (open_weights(save(m, tmp_path / n)) for m, n in ((source, "a"), (other, "b")))
    write_reference(first, tokens, tmp_path / "reference")
    return evaluate(first, second, tmp_path / "reference", tokens)


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("llama", {}),
        ("granitemoe", {"logits_scaling": 0.3}),
        ("gemma2", {"final_logit_softcapping": 1.0}),
    ],
)
def test_metrics_are_those_of_the_real_models_logits(tmp_path, model_type, overrides):
    source, other = (tiny_model(model_type, seed=seed, **overrides) for seed in (0, 1))
    tokens = tiny_tokens(40)
    metrics, per_token = scored(tmp_path, source, other, tokens)
    with torch.no_grad():
        p, q = (model(tokens, labels=tokens) for model in (source, other))
    first, second = (torch.distributions.Categorical(logits=out.logits.double()) for out in (p, q))
    kl = torch.distributions.kl_divergence(first, second)
    torch.testing.assert_close(per_token.double(), kl, atol=1e-4, rtol=1e-3)
    expected = {
        "kl": kl.mean(),
        "kl_p99": kl.quantile(0.99),
        "source_perplexity": p.loss.exp(),
        "perplexity": q.loss.exp(),
        "top1_agreement": (p.logits.argmax(-1) == q.logits.argmax(-1)).double().mean(),
    }
    for name, value in expected.items():
        assert metrics[name] == pytest.approx(value.item(), rel=1e-3), name
    half_width = 1.96 * kl.mean(1).std().item() / 40**0.5
    assert metrics["kl"] - metrics["kl_low"] == pytest.approx(half_width, rel=0.2)
    assert metrics["kl_high"] - metrics["kl"] == pytest.approx(half_width, rel=0.2)


def test_a_source_against_itself_has_no_divergence(tmp_path):
    model = tiny_model(dtype=torch.bfloat16)
    metrics, _ = scored(tmp_path, model, model, tiny_tokens())
    assert (metrics["kl"], metrics["top1_agreement"], metrics["bits_per_weight"]) == (0, 1, 16)
    assert metrics["size_bytes"] == 2 * sum(p.numel() for p in model.parameters())
