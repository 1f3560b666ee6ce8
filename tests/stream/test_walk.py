from functools import partial
from queue import Queue

import pytest
import torch
from tiny import save, tiny_model, tiny_tokens

from quantplan.checkpoint.weights import open_weights
from quantplan.errors import QuantplanError
from quantplan.model.loader import StreamedModel
from quantplan.stream import ahead, routed
from quantplan.stream.passes import tensors
from quantplan.stream.walk import Walk


def walk_logits(folder, tokens, windows, budget=None):
    walk = Walk(StreamedModel(open_weights(folder)), folder, budget)
    with walk.running():
        return torch.cat([walk.advance(p) for p in walk.to_head(tokens.split(windows), "Walk")])


@pytest.mark.parametrize("model_type", ["llama", "mistral", "gpt2", "gemma3_text", "gemma4_text"])
@pytest.mark.parametrize(("windows", "budget"), [(1, None), (2, 0)])
def test_streamed_logits_are_those_of_a_plain_forward(tmp_path, model_type, windows, budget):
    dense = {"enable_moe_block": False} if model_type == "gemma4_text" else {}
    model, tokens = tiny_model(model_type, **dense), tiny_tokens()
    with torch.no_grad():
        plain = torch.cat([model(batch, use_cache=False).logits for batch in tokens.split(windows)])
    assert torch.equal(walk_logits(save(model, tmp_path), tokens, windows, budget), plain)


@pytest.mark.parametrize("budget", [None, 0])
def test_so_are_those_of_experts_beside_a_dense_block(tmp_path, budget):
    """In one batch: the walk pools an expert's tokens, and BLAS sums a few rows differently."""
    model, tokens = tiny_model("gemma4_text", enable_moe_block=True), tiny_tokens()
    with torch.no_grad():
        plain = model(tokens, use_cache=False).logits
    assert torch.equal(walk_logits(save(model, tmp_path), tokens, len(tokens), budget), plain)


@pytest.mark.parametrize(
    "model_type", ["mixtral", "granitemoe", "gpt_oss", "llama4_text", "gemma4_text"]
)
def test_experts_in_chunks_give_the_plain_logits(tmp_path, monkeypatch, model_type):
    monkeypatch.setitem(routed.CHUNK_BYTES, "cpu", 1)
    model, tokens = tiny_model(model_type), tiny_tokens()
    with torch.no_grad():
        plain = model(tokens, use_cache=False).logits
    torch.testing.assert_close(
        walk_logits(save(model, tmp_path), tokens, 2, 0), plain, atol=1e-4, rtol=0
    )


def test_a_model_that_rescales_its_weights_as_it_runs_gives_the_plain_logits(tmp_path):
    model, tokens = tiny_model("rwkv", rescale_every=1), tiny_tokens(2)
    streamed = walk_logits(save(model, tmp_path), tokens, 2)
    with torch.no_grad():
        torch.testing.assert_close(streamed, model(tokens).logits, atol=1e-3, rtol=0)


def test_a_wrong_value_in_the_config_is_named(tmp_path):
    path = save(tiny_model(), tmp_path) / "config.json"
    path.write_text(path.read_text().replace('"hidden_size": 64', '"hidden_size": "64"'))
    with pytest.raises(QuantplanError, match=r"refuses config\.json: .*hidden_size"):
        StreamedModel(open_weights(tmp_path))


def test_only_the_layer_in_hand_is_in_memory(tmp_path):
    streamed = StreamedModel(
        open_weights(save(tiny_model("mixtral", num_hidden_layers=3), tmp_path))
    )
    walk, loaded = Walk(streamed, tmp_path), []

    def look(*_):
        held = streamed.model.model.layers.named_parameters()
        loaded.append({name for name, parameter in held if not parameter.is_meta})

    for layer in streamed.model.model.layers:
        layer.self_attn.register_forward_pre_hook(look)
    with walk.running():
        walk.to_head([tiny_tokens()], "Walk")
    assert [{name[0] for name in names} for names in loaded] == [{"0"}, {"1"}, {"2"}]
    assert not any("experts" in name for names in loaded for name in names)


def test_passes_beyond_the_budget_wait_in_files(tmp_path):
    streamed = StreamedModel(open_weights(save(tiny_model(), tmp_path / "model")))
    hidden_bytes = 32 * 64 * 4
    walk = Walk(streamed, tmp_path, budget=2 * hidden_bytes)
    with walk.running():
        passes = walk.start(tiny_tokens().split(1))
        in_file = [p.stop.input.untyped_storage().filename is not None for p in passes]
    assert in_file == [False, False, True, True]
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_the_next_layer_is_read_while_this_one_is_at_work(tmp_path, monkeypatch):
    weights = open_weights(save(tiny_model("mixtral", num_hidden_layers=3), tmp_path))
    walk, skimmed, skim = Walk(StreamedModel(weights), tmp_path), Queue(), ahead._skim
    monkeypatch.setattr(ahead, "_skim", lambda path, t: (skim(path, t), skimmed.put(t.key)))

    def look(following, *_):
        keys = {key for key in weights.stored if f".layers.{following}." in key}
        assert {skimmed.get(timeout=60) for _ in keys} == keys

    for following, layer in enumerate(walk.model.model.layers, 1):
        layer.self_attn.register_forward_pre_hook(partial(look, following))
    with walk.running():
        walk.to_head([tiny_tokens()], "Walk")
    assert skimmed.empty()


def test_tensors_are_found_in_order_and_once_even_in_a_cycle():
    a, b, c = torch.zeros(3, 1)
    nest = [a, {"pair": (b, "text"), "again": a}]
    nest += [nest, c]
    assert list(map(id, tensors(nest))) == list(map(id, (a, b, c)))
