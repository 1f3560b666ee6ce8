import pytest
import torch
from quantizing import Job, dequantized, install
from tiny import save, tiny_checkpoint, tiny_model, tiny_tokens

from quantplan import load
from quantplan.formats.export import export

BLOCKS = [
    ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    ["self_attn.o_proj"],
    ["mlp.gate_proj", "mlp.up_proj"],
    ["mlp.down_proj"],
]


def test_the_plan_is_the_same_before_and_after_quantization(tmp_path):
    job = Job(save(tiny_model(), tmp_path / "model"))
    job.run(tmp_path)
    out = tmp_path / "quantized"
    export(
        job.weights,
        job.owners,
        job.targets,
        tmp_path / "codes",
        out,
        "compressed_tensors",
        method="gptq",
    )
    before, after = load(tmp_path / "model"), load(out, method="rtn")
    assert (before.method, after.method) == (None, "gptq")
    assert after.module_plan() is after.module_plan()
    assert after.module_plan().to_dict() == before.module_plan().to_dict()
    assert after.simple_layer_modules() == BLOCKS
    assert "input_layernorm" in after.full_layer_modules()[0]
    assert after.shared_input_plan().verified
    expected = install(tiny_model(), dequantized(tmp_path / "codes"))
    assert torch.equal(after.model(tiny_tokens()).logits, expected(tiny_tokens()).logits)


def test_weights_are_read_on_first_use(tmp_path):
    loaded = load(tiny_checkpoint(tmp_path))
    (tmp_path / "model.safetensors").unlink()
    assert loaded.module_plan().roles("self_attn.q_proj") == ("q",)
    with pytest.raises(ValueError, match=r"model\.safetensors"):
        _ = loaded.model


def test_loading_leaves_the_callers_seed_alone(tmp_path):
    folder, state = tiny_checkpoint(tmp_path), torch.get_rng_state()
    assert load(folder).model.config.model_type == "llama"
    assert torch.equal(torch.get_rng_state(), state)


def test_an_injected_tree_wins_and_stays_with_its_instance(tmp_path):
    tree = ["model", "layers", "#", {"mlp": ("down_proj:0:down",)}]
    injected = load(tiny_checkpoint(tmp_path), module_tree=tree)
    tree[3]["mlp"] = ("up_proj:0:up",)
    assert injected.simple_layer_modules() == [["mlp.down_proj"]]
    with pytest.raises(TypeError):
        injected.effective_module_tree[3]["mlp"] = ()
    assert load(tmp_path).simple_layer_modules() == BLOCKS


def test_a_misspelt_method_is_refused(tmp_path):
    with pytest.raises(ValueError, match="Unknown method 'gtpq'"):
        load(tiny_checkpoint(tmp_path), method="gtpq")


def test_definitions_are_the_workspaces_from_any_folder_in_it(tmp_path, monkeypatch):
    (tmp_path / ".dvc").mkdir()
    (tmp_path / "dvc.yaml").touch()
    (tmp_path / "definitions").mkdir()
    mine = "model_types: [llama]\nextends: llama\nadd: {mlp: [down_proj:!:down]}\n"
    (tmp_path / "definitions/mine.yaml").write_text(mine)
    monkeypatch.chdir(tiny_checkpoint(tmp_path / "model"))
    assert load(".").simple_layer_modules() == BLOCKS[:3]


def test_the_model_generates_as_its_checkpoint_says(tmp_path):
    model = tiny_model(tie_word_embeddings=True)
    model.generation_config.eos_token_id = [7, 9]
    loaded = load(save(model, tmp_path)).model
    assert loaded.generation_config.eos_token_id == [7, 9]
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
