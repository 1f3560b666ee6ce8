import copy

import contract
import pytest
import yaml
from catalogue import DRAFTED, PROVEN, REGISTRY, SHIPPED, reasons
from tiny import full_config, tiny_config, tiny_model

from quantplan.draft.document import definition_fields
from quantplan.draft.extend import meaning
from quantplan.draft.observe import observe
from quantplan.draft.write import draft_definition, to_yaml
from quantplan.errors import QuantplanError
from quantplan.plan.registry import Registry, load_definitions


def drafted_alone(model, folder):
    """The draft, read back from a folder that holds no other definition."""
    fields, notes = definition_fields(observe(model))
    (folder / "draft.yaml").write_text(to_yaml(fields))
    return Registry([folder]).for_type(model.config.model_type), notes


def test_a_draft_of_llama_is_the_textbook_tree(tmp_path):
    definition, notes = drafted_alone(tiny_model(), tmp_path)
    assert definition.module_tree[-1] == {
        "input_layernorm": ("input_layernorm:!:norm",),
        "self_attn": ("q_proj:0:q:in=x", "k_proj:0:k:in=x", "v_proj:0:v:in=x", "o_proj:1:o"),
        "post_attention_layernorm": ("post_attention_layernorm:!:norm",),
        "mlp": ("gate_proj:0:gate:in=x", "up_proj:0:up:in=x", "down_proj:1:down"),
    }
    assert not notes


def test_roles_follow_the_data_and_not_the_names(tmp_path):
    model = tiny_model()
    for mlp in (layer.mlp for layer in model.model.layers):
        mlp.forward = lambda x, m=mlp: m.down_proj(m.gate_proj(x) * m.act_fn(m.up_proj(x + 1)))
    plan = drafted_alone(model, tmp_path)[0].effective().module_plan
    assert plan.find("mlp.gate_proj").flags == ("0", "up")
    assert plan.find("mlp.up_proj").flags == ("0", "gate")


def test_a_wide_router_is_kept(tmp_path):
    model = tiny_model("phimoe", num_local_experts=32)
    plan = drafted_alone(model, tmp_path)[0].effective().module_plan
    assert not plan.find("mlp.router").quantize


@pytest.mark.parametrize(
    ("model_type", "path", "reason"),
    [
        ("jamba", "mamba.dt_proj", "read without calling it"),
        ("bart", "encoder_attn.q_proj", "never ran"),
        ("dbrx", "ffn.experts.mlp", "no linear module"),
        ("inkling2_loop_text", "q_message_gate.down_proj", "first call"),
        ("zamba", "shared_transf.self_attn.q_proj", "share its weight"),
    ],
)
def test_what_cannot_be_decided_is_kept_and_pointed_out(tmp_path, model_type, path, reason):
    definition, notes = drafted_alone(tiny_model(model_type), tmp_path)
    assert not definition.effective().module_plan.find(path).quantize
    assert any(note.startswith(path) and reason in note for note in notes)


def test_a_draft_extends_what_fits(tmp_path):
    path = draft_definition(tiny_config("qwen3_vl"), tmp_path).path
    assert "module_tree" not in yaml.safe_load(path.read_text())
    drafted, shipped = (load_definitions(*d).for_type("qwen3_vl") for d in ([tmp_path], []))
    assert drafted.place.startswith(str(path)) and meaning(drafted) == meaning(shipped)


@pytest.mark.parametrize(("name", "model_type"), [("llama", "other"), ("other", "llama")])
def test_a_draft_overwrites_nothing(tmp_path, name, model_type):
    text = f"model_types: [{model_type}]\nextends: qwen3\n"
    (tmp_path / f"{name}.yaml").write_text(text)
    with pytest.raises(QuantplanError, match=f"{name}.yaml.* already exists"):
        draft_definition(tiny_config("llama"), tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == [text]


def test_a_model_type_cannot_lead_out_of_the_folder(tmp_path):
    config = tiny_config("llama")
    config.model_type = "../outside"
    with pytest.raises(QuantplanError, match="cannot name a file"):
        draft_definition(config, tmp_path / "definitions")
    assert not list(tmp_path.iterdir())


def test_a_model_that_needs_an_image_is_refused(tmp_path):
    with pytest.raises(QuantplanError, match="does not run on text alone"):
        draft_definition(full_config("kosmos-2"), tmp_path)
    assert not list(tmp_path.iterdir())


def test_drafts_alone_serve_nine_types_in_ten():
    assert len(DRAFTED) >= 0.9 * len(SHIPPED)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", PROVEN)
def test_a_draft_alone_meets_the_contract(request, tmp_path, model_type):
    if reason := reasons("not drafted").get(model_type):
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    model = tiny_model(model_type)
    config = model.config.to_dict()
    drafted, _ = drafted_alone(copy.deepcopy(model), tmp_path)  # a first call may change weights
    shipped = REGISTRY.for_config(config)
    # Where the draft says what the shipped definition says, that one's contract is its proof.
    if meaning(drafted) == meaning(shipped):
        assert drafted.effective().expert_count(config) == shipped.effective().expert_count(config)
    else:
        contract.check_all([contract.Subject(model, tmp_path, drafted)], "drift")
