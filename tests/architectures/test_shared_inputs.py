import pytest
import torch
from behaviour import run
from quantizing import Job, dequantized
from tiny import full_config, tiny_checkpoint, tiny_config, tiny_model, tiny_tokens

from quantplan import probe_shared_inputs
from quantplan.audit.shared_inputs import prove_shared_inputs, verified_groups
from quantplan.errors import QuantplanError
from quantplan.plan.registry import load_definitions

QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
GATE_UP = ("mlp.gate_proj", "mlp.up_proj")


def edited(folder, model_type, edit):
    text = f"model_types: [{model_type}]\nextends: {model_type}\n{edit}"
    (folder / "mine.yaml").write_text(text)
    return load_definitions(folder).for_type(model_type)


def probe(model, definition=None, tokens=None, layer=-1):
    config = model.config.to_dict()
    plan = (definition or load_definitions().for_config(config)).effective()
    tokens = tiny_tokens() if tokens is None else tokens
    return probe_shared_inputs(
        model.model.layers[layer], plan.shared_input_plan(config), lambda: run(model, tokens)
    )


def test_true_tags_are_verified_each_within_its_parent():
    model = tiny_model()
    report = probe(model)
    assert report.ok and report.verified == (QKV, GATE_UP)
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_a_false_tag_on_inputs_of_one_shape_stops_the_run(tmp_path):
    edit = "add: {self_attn: [q_b_proj:1:q:in=y, kv_b_proj:1:k:v:in=y]}"
    definition, model = edited(tmp_path, "deepseek_v3", edit), tiny_model("deepseek_v3")
    attention = model.model.layers[0].self_attn
    assert attention.q_b_proj.in_features == attention.kv_b_proj.in_features
    assert probe(model, definition).refuted == (("self_attn.q_b_proj", "self_attn.kv_b_proj"),)
    with pytest.raises(QuantplanError, match=r"mine\.yaml:3: self_attn\.q_b_proj.*different"):
        prove_shared_inputs(model.config, definition, "gptq")


def test_a_false_tag_inside_an_expert_is_refuted(tmp_path):
    edit = 'add: {mlp: {experts: {"#": [down_proj:1:down:in=x]}}}'
    report = probe(tiny_model("mixtral", intermediate_size=64), edited(tmp_path, "mixtral", edit))
    assert report.verified == (QKV,) and len(report.refuted) == 8


def test_an_input_changed_in_place_between_two_reads_is_refuted():
    model = tiny_model()
    model.model.layers[-1].mlp.gate_proj.register_forward_hook(
        lambda _, x, y: x[0].mul_(2).sum() * y
    )
    assert probe(model).refuted == (GATE_UP,)


def test_an_expert_with_no_token_is_not_verified():
    report = probe(tiny_model("mixtral"), tokens=tiny_tokens(1, 1))
    assert (len(report.verified), len(report.unverified), report.ok) == (1 + 2, 8 - 2, False)


def test_a_group_that_a_layer_lacks_is_absent():
    report = probe(tiny_model("qwen3_next"), layer=0)
    assert QKV in report.absent and report.verified == (GATE_UP,) and report.ok


def test_sharing_needs_the_opt_in_which_is_not_inherited(tmp_path):
    config = tiny_config("llama")
    own = prove_shared_inputs(config, load_definitions().for_type("llama"), "gptq")
    child = prove_shared_inputs(config, edited(tmp_path, "llama", ""), "gptq")
    assert verified_groups(own) == [QKV, GATE_UP]
    assert verified_groups(child) == [] and child["claims"] == own["claims"]


def test_sharing_stays_inside_a_subset(tmp_path):
    edit = "shared_input_verified_model_types: [llama]\nadd: {self_attn: [v_proj:1:v:in=x]}"
    report = prove_shared_inputs(tiny_config("llama"), edited(tmp_path, "llama", edit), "gptq")
    assert verified_groups(report) == [QKV[:2], GATE_UP]


def test_a_twin_that_cannot_run_shares_nothing(caplog):
    config = full_config("llama")
    config.hidden_act = "unheard_of"
    report = prove_shared_inputs(config, load_definitions().for_type("llama"), "gptq")
    assert (report["status"], verified_groups(report)) == ("not tried", [])
    assert "unheard_of" in caplog.text


def test_sharing_changes_no_weight(tmp_path):
    job = Job(tiny_checkpoint(tmp_path / "model"))
    assert job.shared == [QKV, GATE_UP]
    job.run(tmp_path / "shared")
    job.shared = []
    job.run(tmp_path / "apart")
    shared, apart = (dequantized(tmp_path / name / "codes") for name in ("shared", "apart"))
    torch.testing.assert_close(shared, apart, atol=0, rtol=0)


def wrapped(error):
    outer = ValueError("could not build the layer")
    outer.__cause__ = error
    return outer


def failed_allocation():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(2**60, dtype=torch.uint8)
    return raised.value


@pytest.mark.parametrize(
    "make",
    [
        MemoryError,
        KeyboardInterrupt,
        failed_allocation,
        lambda: torch.OutOfMemoryError("CUDA out of memory."),
        lambda: OSError(28, "No space left on device"),
        lambda: wrapped(MemoryError()),
    ],
)
def test_a_passing_fault_is_never_a_result(monkeypatch, make):
    error = make()

    def fail(*_, **__):
        raise error

    monkeypatch.setattr(torch.nn.Embedding, "forward", fail)
    with pytest.raises(type(error)):
        prove_shared_inputs(tiny_config("llama"), load_definitions().for_type("llama"), "gptq")
