import pytest
import torch
from methods.layers import kl, layers_of, logits, snapshot
from methods.problems import randn
from quantizing import Job, dequantized, install
from tiny import save, tiny_model, tiny_tokens

from quantplan.errors import QuantplanError
from quantplan.grids.store import CodeStore
from quantplan.methods.registry import METHODS
from quantplan.transforms import folds

NORMS = ["input_layernorm.weight", "post_attention_layernorm.weight"]
V, UP = "self_attn.v_proj.weight", "mlp.up_proj.weight"

# Which parameters of the last layer are rescaled along their outputs, and which are left whole.
FAMILIES = {
    "llama": ([*NORMS, V, UP], []),
    "qwen2": ([*NORMS, "self_attn.v_proj.bias", UP], ["self_attn.q_proj.bias"]),
    "gemma2": ([NORMS[0], "pre_feedforward_layernorm.weight", V, UP], [NORMS[1]]),
    "phi3": ([*NORMS, "self_attn.qkv_proj.weight", "mlp.gate_up_proj.weight"], []),
    "gpt2": (["ln_1.bias", "ln_2.weight", "attn.c_attn.bias"], ["mlp.c_proj.weight"]),
    "mixtral": ([*NORMS, "mlp.experts.gate_up_proj"], []),
    "qwen2_moe": ([*NORMS, "mlp.shared_expert.up_proj.weight", "mlp.experts.gate_up_proj"], []),
    "gpt_oss": (NORMS, ["mlp.experts.down_proj"]),
    "llama4_text": ([*NORMS, "feed_forward.experts.gate_up_proj"], []),
    "qwen3_next": ([*NORMS, "mlp.shared_expert.up_proj.weight"], []),
    "gemma4_text": ([NORMS[0], UP], ["self_attn.o_proj.weight"]),
    "deepseek_v3": ([*NORMS, "mlp.experts.gate_up_proj"], []),
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("family", FAMILIES)
def test_scaling_alone_leaves_the_logits_unchanged(tmp_path, family):
    model, unseen = tiny_model(family), tiny_tokens(2, seed=1)
    expected, before = logits(model, unseen), snapshot(model)
    generator = torch.Generator().manual_seed(0)
    for layer in layers_of(model, tmp_path, [tiny_tokens(2)]):
        found = folds.find_folds(layer, 64)
        assert all(
            torch.equal(t, before[f"{layer.name}.{n}"]) for n, t in layer.module.named_parameters()
        )
        for fold in found:
            fold.apply(4 ** (2 * torch.rand(len(fold.producer[0]), generator=generator) - 1))
    torch.testing.assert_close(logits(model, unseen), expected, atol=2e-4, rtol=0)

    produced, untouched = FAMILIES[family]
    storages = {t.untyped_storage().data_ptr() for fold in found for t in fold.producer}
    for name in produced:
        assert layer.module.get_parameter(name).untyped_storage().data_ptr() in storages, name
    for name in untouched:
        assert torch.equal(layer.module.get_parameter(name), before[f"{layer.name}.{name}"]), name


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_sixteen_bit_models_lose_no_fold_to_rounding(tmp_path, family, dtype):
    layer = layers_of(tiny_model(family, dtype), tmp_path, [tiny_tokens(2)])[0]
    assert len(folds.find_folds(layer, 64)) == 4


def test_a_norm_with_a_reader_that_cannot_be_rescaled_is_skipped_and_reported(tmp_path, caplog):
    model = tiny_model()
    layer = layers_of(model, tmp_path, [tiny_tokens()])[0]
    layer.module.mlp.register_forward_hook(lambda _, args, out: out + 0.01 * args[0])
    folds._report.cache_clear()
    norms = [fold.producer[0] for fold in folds.find_folds(layer, 64) if fold.offset is not None]
    assert len(norms) == 1 and norms[0] is layer.module.input_layernorm.weight
    assert "post_attention_layernorm" in caplog.text


@pytest.mark.parametrize(
    ("family", "method", "unscaled"),
    [
        ("llama", "awq", set()),
        ("mixtral", "awq", set()),
        ("gpt2", "awq", {"mlp.c_proj"}),  # its GELU has no gate to carry a factor
        ("gpt2", "tuned", {"mlp.c_proj"}),
        ("gpt2", "gptq", set()),
    ],
)
def test_a_module_that_no_fold_reaches_is_recorded(tmp_path, family, method, unscaled):
    folder = save(tiny_model(family, num_hidden_layers=3), tmp_path / "model")
    records = Job(folder, method).run(tmp_path, tiny_tokens(16)).values()
    assert {r["path"] for r in records if r["fallback"] == "unscaled"} == unscaled


def test_a_gain_of_zero_stays_zero(tmp_path):
    model, tokens = tiny_model(), tiny_tokens()
    model.model.layers[0].input_layernorm.weight[5] = 0
    expected = logits(model, tokens)
    for name in ("awq", "tuned"):
        METHODS[name]().build().prepare(layers_of(model, tmp_path / name, [tokens])[0])
        torch.testing.assert_close(logits(model, tokens), expected, atol=1e-4, rtol=0)


def quantized_kl(folder, family, method):
    """On a model whose channels are uneven: the busier one is, the smaller its weights."""
    model, unseen = tiny_model(family, num_hidden_layers=1), tiny_tokens(16, seed=1)
    for fold in folds.find_folds(layers_of(model, folder / "even", [unseen])[0], 64):
        fold.apply((0.7 * randn(len(fold.producer[0]))).exp())
    expected = logits(model, unseen)
    Job(save(model, folder / "model"), method).run(folder, tiny_tokens(32), batch_tokens=512)
    store = CodeStore(folder / "codes")
    for key in store.float_keys:
        model.get_parameter(key.replace("block_sparse_moe", "mlp")).copy_(store.changed(key))
    return kl(expected, logits(install(model, dequantized(folder / "codes")), unseen))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize(
    ("scaled", "plain"),
    [(("awq", {}), ("awq", {"exponents": 1})), (("tuned", {"steps": 0}), ("drift", {}))],
    ids=["awq", "tuned"],
)
def test_scaling_brings_the_stored_model_closer(tmp_path, family, scaled, plain):
    better, worse = (
        quantized_kl(tmp_path / str(i), family, METHODS[name](**settings))
        for i, (name, settings) in enumerate((scaled, plain))
    )
    assert better < 0.8 * worse


@pytest.mark.parametrize("name", ["awq", "tuned"])
def test_overflowing_activations_stop_the_run_and_name_the_module(tmp_path, name):
    model = tiny_model()
    model.model.layers[1].post_attention_layernorm.weight[3] = 1e30
    with pytest.raises(QuantplanError, match=r"layers\.1\.mlp\.gate_proj.*infinity or NaN"):
        Job(save(model, tmp_path / "model"), name).run(tmp_path)
