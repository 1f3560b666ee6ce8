import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import tiny_checkpoint
from transformers import AutoModelForCausalLM

from quantplan.audit.owners import map_owners
from quantplan.checkpoint.weights import open_weights
from quantplan.errors import QuantplanError
from quantplan.model.loader import load_whole


def owners(folder, prefix="model.layers"):
    return map_owners(open_weights(folder), [prefix]).to_pylist()


def edit(folder, change):
    tensors = load_file(folder / "model.safetensors")
    tensors = change(tensors) or tensors
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("model_type", ["mixtral", "granitemoe", "gpt_oss", "qwen3_next", "gpt2"])
def test_every_tensor_loads_as_in_stock_transformers(tmp_path, model_type):
    tiny_checkpoint(tmp_path, model_type, dtype=torch.bfloat16)
    stock, ours = AutoModelForCausalLM.from_pretrained(tmp_path), load_whole(open_weights(tmp_path))
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(
        dict(ours.named_buffers()), dict(stock.named_buffers()), atol=0, rtol=0
    )


def test_stacked_keys_name_the_slice_that_stock_transformers_gives_them(tmp_path):
    # With 12 experts a plain string sort would put expert 10 before expert 2.
    tiny_checkpoint(tmp_path, "mixtral", num_local_experts=12)
    stock, stored = (
        AutoModelForCausalLM.from_pretrained(tmp_path),
        load_file(tmp_path / "model.safetensors"),
    )
    rows = [row for row in owners(tmp_path) if row["kind"] == "expert"]
    assert len(rows) == 2 * 12 * 3
    for row in rows:
        fused = stock.get_parameter(row["tensor"])[row["expert"]]
        part = {"gate_proj": fused[:128], "up_proj": fused[128:], "down_proj": fused}
        assert torch.equal(part[row["path"].rpartition(".")[2]], stored[row["key"]])
        assert row["key"] == row["stored"] + ".weight"


def test_a_fused_key_has_a_row_for_each_expert_and_projection(tmp_path):
    rows = owners(tiny_checkpoint(tmp_path, "granitemoe"))
    fused = [r for r in rows if r["key"] == "model.layers.1.block_sparse_moe.input_linear.weight"]
    assert [r["path"] for r in fused] == [
        f"block_sparse_moe.experts.{e}.{p}_proj" for e in range(8) for p in ("gate", "up")
    ]
    assert {(r["conversion"], r["rows"], r["columns"]) for r in fused} == {
        ("renamed+sliced", 128, 64)
    }


def test_keys_without_the_base_prefix_keep_their_stored_names(tmp_path):
    folder = tiny_checkpoint(tmp_path, "gpt2")
    edit(folder, lambda tensors: {k.removeprefix("transformer."): t for k, t in tensors.items()})
    rows = {row["owner"]: row for row in owners(folder, "transformer.h") if row["kind"] != "other"}
    attention = rows["transformer.h.1.attn.c_attn"]
    assert (attention["stored"], attention["rows"], attention["columns"]) == (
        "h.1.attn.c_attn",
        192,
        64,
    )
    assert (rows["lm_head"]["key"], rows["lm_head"]["conversion"]) == ("wte.weight", "renamed+tied")


def test_keys_that_are_never_loaded_are_listed_with_the_module_they_sit_on(tmp_path):
    scale = "model.layers.0.block_sparse_moe.experts.3.w2.mystery"
    extra = {"mtp.fc.weight": torch.ones(2, 2), scale: torch.ones(1)}
    rows = owners(edit(tiny_checkpoint(tmp_path, "mixtral"), lambda tensors: tensors | extra))
    assert {row["key"]: row["owner"] for row in rows if row["region"] == "unloaded"} == {
        "mtp.fc.weight": None,
        scale: "model.layers.0.mlp.experts.3.down_proj",
    }


EXPERT = "model.layers.1.block_sparse_moe.experts.5"
NORM = "model.layers.1.input_layernorm.weight"


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        (NORM, None, f"needs {NORM}"),
        (NORM, torch.ones(63), rf"{NORM} gives shape \[63\]"),
        (f"{EXPERT}.w1.weight", None, "model.layers.1.mlp.experts.gate_up_proj"),
        (f"{EXPERT}.w2.weight", None, "has 8 experts, but the checkpoint holds down_proj for 7"),
        (f"{EXPERT}.w2.weight", torch.ones(128, 64), f"{EXPERT}.w2.weight should have shape"),
        (NORM.removeprefix("model."), torch.ones(64), f"both load into {NORM}"),
    ],
)
def test_a_gap_or_a_wrong_shape_is_named(tmp_path, key, value, message):
    def change(tensors):
        return {k: t for k, t in (tensors | {key: value}).items() if t is not None}

    with pytest.raises(QuantplanError, match=message):
        owners(edit(tiny_checkpoint(tmp_path, "mixtral"), change))
