import re
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
from audit_cases import Case, make_case
from exports import Job
from safetensors.torch import load_file
from tiny import tiny_checkpoint, tiny_model

from quantplan.audit.estimate import describe_dry_run
from quantplan.audit.owners import find_owners
from quantplan.audit.rules import SchemeRequest
from quantplan.checkpoint.weights import open_weights
from quantplan.errors import QuantplanError
from quantplan.plan.registry import load_definitions

ORDER = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return make_case(tmp_path_factory.mktemp("llama"), num_hidden_layers=12, attention_bias=True)


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return make_case(tmp_path_factory.mktemp("moe"), "qwen3_moe", mlp_only_layers=[0])


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    return make_case(tmp_path_factory.mktemp("granite"), "granitemoe")


def test_targets_are_the_real_linears_by_layer_and_plan_order(llama):
    targets, coverage = llama.validate()
    model = tiny_model(num_hidden_layers=12, attention_bias=True)
    linears = {
        name: tuple(module.weight.shape)
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and name != "lm_head"
    }
    assert {t.name: (t.rows, t.columns) for t in targets} == linears
    assert [(t.layer, t.name.rpartition(".")[2]) for t in targets] == [
        (layer, name) for layer in range(12) for name in ORDER
    ]
    assert all(t.keys == (f"{t.name}.weight",) for t in targets)
    assert {(t.scheme.group_size, t.scheme.scale_dtype) for t in targets} == {(64, "float32")}
    assert coverage["bytes"] == sum(p.nbytes for p in model.parameters())
    assert coverage["regions"]["decoder"]["quantized"]["tensors"] == 12 * 7
    assert coverage["regions"]["decoder"]["kept"]["tensors"] == 12 * (2 + 4)
    assert coverage["keys"]["model.layers.#.self_attn.q_proj.bias"][0]["fate"] == "kept"


@pytest.mark.parametrize("name", ["moe", "granite"])
def test_every_expert_matrix_is_a_target_and_a_fused_key_counts_once(name, request):
    case = request.getfixturevalue(name)
    targets, coverage = case.validate()
    last = [t for t in targets if t.layer == 1 and t.kind == "expert"]
    assert len(last) == 8 * 3 and len({t.fused for t in last}) == 8 * 2
    assert coverage["tensors"] == len(case.weights.manifest)
    assert coverage["bytes"] == sum(case.weights.manifest["nbytes"].to_pylist())


@pytest.mark.parametrize(
    ("name", "path", "key"),
    [
        ("llama", "input_layernorm", "model.layers.0.input_layernorm.weight"),
        ("llama", "self_attn.o_proj", "model.layers.0.self_attn.o_proj.weight"),
        ("llama", "model.embed_tokens", "model.embed_tokens.weight"),
        ("moe", "mlp.gate", "model.layers.1.mlp.gate.weight"),
        ("moe", "'mlp.experts.#.down_proj'", "model.layers.1.mlp.experts.0.down_proj.weight"),
        ("granite", "block_sparse_moe.router", "block_sparse_moe.router"),
    ],
)
def test_a_failure_names_the_key_and_a_line_that_mends_it(name, path, key, request):
    case = request.getfixturevalue(name)
    with pytest.raises(QuantplanError) as error:
        case.edited(f"remove: [{path}]").validate()
    assert key in str(error.value)
    assert re.search(r"runtime owner: +model\.\S+\n +nearest declared: \w", str(error.value))
    line = re.search(r"line to add: +(.*)", str(error.value))[1]
    mended, _ = case.edited(f"remove: [{path}]", line).validate()
    assert {t.name for t in mended} == {t.name for t in case.validate()[0]}


@pytest.mark.parametrize("mend", [None, "add: {'self_attn:!': []}"])
def test_a_parameter_of_a_parent_needs_its_own_exclusion(llama, mend):
    rows = llama.owners.to_pylist()
    row = next(row for row in rows if row["key"] == "model.layers.3.self_attn.q_proj.bias")
    row |= {"tensor": "model.layers.3.self_attn.sinks", "owner": "model.layers.3.self_attn"}
    row["path"] = "self_attn"
    case = replace(llama, owners=pa.Table.from_pylist(rows, llama.owners.schema))
    line = "add: {self_attn: [sinks:!]}"
    with pytest.raises(QuantplanError, match=re.escape(line)):
        case.validate()
    assert len(case.edited(mend or line).validate()[0]) == 12 * 7


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("llama", "add: {input_layernorm: [input_layernorm]}", "holds no linear"),
        ("llama", "add: {mlp: [extra_proj]}", r"lacks: mlp.extra_proj \(layers 0-11\)"),
        ("moe", "layer_modules_strict: true", r"experts.#.gate_proj \(layers 0\)"),
        ("moe", "dynamic_expert_index: num_experts_per_tok", "has 8 routed experts"),
        ("llama", "add: {self_attn: [k_proj:!]}", "that it fuses"),
    ],
)
def test_a_definition_that_does_not_fit_the_model_is_refused(name, edit, message, request):
    with pytest.raises(QuantplanError, match=message):
        request.getfixturevalue(name).edited(edit).validate()


def test_a_wrong_prefix_is_answered_with_the_real_one(llama):
    outside = pa.array(["outside"] * len(llama.owners))
    owners = llama.owners.set_column(llama.owners.column_names.index("region"), "region", outside)
    with pytest.raises(QuantplanError, match=r"has layers under: model\.layers"):
        replace(llama, owners=owners).edited("decoder_prefix: transformer.h").validate()


def test_a_key_without_a_row_is_never_passed_over(llama):
    owners = llama.owners.filter(pc.field("key") != "model.norm.weight")
    with pytest.raises(QuantplanError, match=r"model\.norm\.weight"):
        replace(llama, owners=owners).validate()


def test_an_unloaded_key_is_kept_unless_it_sits_on_a_target(tmp_path):
    scale = "model.layers.1.mlp.down_proj.mystery_scale"
    case = make_case(tmp_path, extra={"mtp.fc.weight": torch.ones(4, 4), scale: torch.ones(1)})
    with pytest.raises(QuantplanError, match=f"{scale} sits on"):
        case.validate()
    _, coverage = case.validate(rules=[{"match": "*.1.mlp.down_proj", "skip": True}])
    assert coverage["regions"]["unloaded"] == {"kept": {"tensors": 2, "bytes": 68}}
    assert coverage["keys"]["mtp.fc.weight"][0]["region"] == "unloaded"


def test_a_rule_for_layer_1_leaves_layers_10_and_11_alone(llama):
    targets, coverage = llama.validate(rules=[{"match": "model.layers.1.*", "skip": True}])
    assert {t.layer for t in targets} == set(range(12)) - {1}
    assert coverage["rules"][0]["matched"] == 7
    assert "model.layers.#.mlp.up_proj (1)" in describe_dry_run(coverage)


def test_the_last_matching_rule_wins_whole(llama):
    rules = [
        {"match": "*.down_proj", "bits": 8, "group_size": 32},
        {"match": "*.2.mlp.down_proj", "bits": 3, "group_size": None, "skip": None},
    ]
    targets, coverage = llama.validate(rules=rules)
    down = {t.layer: (t.scheme.bits, t.scheme.group_size) for t in targets if "down" in t.name}
    assert down.pop(2) == (3, 64) and set(down.values()) == {(8, 32)}
    assert [(rule["matched"], rule["won"]) for rule in coverage["rules"]] == [(12, 11), (1, 1)]


@pytest.mark.parametrize(
    ("glob", "hint"),
    [
        ("layers.1.*", "*.layers.1.*"),
        ("model.layers.1", "model.layers.1.*"),
        ("down_proj", "*.down_proj"),
        ("model.layers.*.mlp.donw_proj", "model.layers.*.mlp.down_proj"),
    ],
)
def test_a_rule_that_matches_nothing_is_refused_with_one_that_would(llama, glob, hint):
    with pytest.raises(QuantplanError, match=re.escape(f"try {hint!r}")):
        llama.validate(rules=[{"match": glob, "skip": True}])


def test_skipping_the_router_leaves_gate_proj_selected(moe):
    targets, _ = moe.validate(rules=[{"match": "*.mlp.gate", "skip": True}])
    assert targets == moe.validate()[0]
    assert "model.layers.0.mlp.gate_proj" in {t.name for t in targets}
    with pytest.raises(QuantplanError, match="the definition keeps"):
        moe.validate(rules=[{"match": "*.mlp.gate", "bits": 8}])


@pytest.mark.parametrize(
    "rule", [{"match": "*.k_proj", "skip": True}, {"match": "*.5.mlp.gate_proj", "bits": 8}]
)
def test_a_rule_may_not_split_what_vllm_fuses_unless_the_loader_keeps_it_apart(llama, rule):
    with pytest.raises(QuantplanError, match=r"that it fuses.*format\.loader=transformers"):
        llama.validate("vllm", rules=[rule])
    targets, _ = llama.validate("transformers", rules=[rule])
    assert {t.fused for t in targets} == {t.fused for t in llama.validate("vllm")[0]}


def test_fused_sets_hold_only_what_a_layer_really_has(llama):
    present = ~pc.starts_with(pc.field("key"), "model.layers.4.self_attn.v_proj")
    weights = llama.weights.with_entries({})
    weights.manifest = weights.manifest.filter(present)
    case = replace(llama, weights=weights, owners=llama.owners.filter(present))
    rules = [{"match": "*.4.self_attn.[qk]_proj", "bits": 8}]
    targets, _ = case.edited("layer_modules_strict: false").validate(rules=rules)
    assert {t.fused for t in targets if t.scheme.bits == 8} == {
        "model.layers.4.self_attn.q_proj+k_proj"
    }


def test_factors_in_different_subsets_are_not_fused(llama):
    edit = "replace: {self_attn: [q_proj:0:q, k_proj:0:k:v, v_proj:1:k:v, o_proj:2:o]}"
    targets, _ = llama.edited(edit).validate()
    assert [t.fused.rpartition(".")[2] for t in targets[:3]] == [*["q_proj+k_proj"] * 2, "v_proj"]


def test_projections_without_roles_that_vllm_fuses_stay_together(tmp_path):
    weights = open_weights(tiny_checkpoint(tmp_path, "qwen3_5_text"))
    definition = load_definitions().for_type("qwen3_5_text")
    case = Case(tmp_path, weights, find_owners(weights, definition, False), definition)
    targets, _ = case.validate(grid="nvfp4")
    fused = [t.fused for t in targets if t.layer == 0 and "in_proj" in t.name]
    assert fused == ["model.layers.0.linear_attn.in_proj_qkv+in_proj_z"] * 2
    with pytest.raises(QuantplanError, match="that it fuses"):
        case.validate(rules=[{"match": "*.in_proj_z", "skip": True}])


def test_a_never_loaded_fp8_weight_is_planned_as_it_is_written(tmp_path):
    extra = {
        "mtp.fc.weight": torch.ones(8, 32).to(torch.float8_e4m3fn),
        "mtp.fc.weight_scale": torch.ones(8, 1),
    }
    case = make_case(tmp_path, extra=extra)
    targets, coverage = case.validate()
    Job(case.weights, case.owners, targets).export(tmp_path / "out")
    written = load_file(tmp_path / "out/model.safetensors")
    assert coverage["dry_run"]["output_bytes"] == sum(t.nbytes for t in written.values())
    assert coverage["regions"]["unloaded"] == {"transformed": {"tensors": 2, "bytes": 288}}
    assert "Never loaded     2 tensors" in describe_dry_run(coverage)
    assert "decoded to floats: the model never loads it" in case.explain("mtp.fc.weight")


def test_one_stored_tensor_is_not_half_quantized(granite):
    with pytest.raises(QuantplanError, match="holds both"):
        granite.validate(rules=[{"match": "*.experts.3.*", "skip": True}])


def test_the_head_is_quantized_only_on_request_and_never_when_tied(llama, tmp_path):
    assert "lm_head" not in {t.name for t in llama.validate(rules=[{"match": "*", "bits": 8}])[0]}
    skipping = [{"match": "lm_head", "skip": True}, {"match": "*", "bits": 8}]
    assert "lm_head" not in {t.name for t in llama.validate(rules=skipping)[0]}
    head = llama.validate(rules=[{"match": "lm_head", "bits": 8}])[0][-1]
    assert (head.name, head.layer, head.scheme.bits) == ("lm_head", None, 8)
    tied = make_case(tmp_path, tie_word_embeddings=True)
    assert tied.validate()[1]["tied"] == {"lm_head.weight": "model.embed_tokens.weight"}
    with pytest.raises(QuantplanError, match=r"lm_head cannot be quantized.*tied"):
        tied.validate(rules=[{"match": "lm_head", "bits": 8}])


@pytest.mark.parametrize("group_size", [32, "auto", 256])
def test_a_group_that_does_not_divide_names_modules_and_valid_sizes(tmp_path, group_size):
    case = make_case(tmp_path, intermediate_size=80)
    with pytest.raises(QuantplanError, match=r"columns\).*group_size to 16 or 8 or -1") as error:
        case.validate("transformers", group_size=group_size)
    assert group_size == 256 or "mlp.down_proj (80 columns)" in str(error.value)
    for valid in (16, -1):
        assert case.validate("transformers", group_size=valid)[0][0].scheme.group_size == valid


def test_a_width_that_fits_one_gpu_is_flagged_for_two(llama, tmp_path):
    assert llama.validate(group_size=32)[1]["dry_run"]["tensor_parallel"] == [1, 2]
    assert llama.validate(group_size=-1)[1]["dry_run"]["tensor_parallel"] == [1, 2, 4]
    _, coverage = make_case(tmp_path, intermediate_size=96).validate()
    assert coverage["dry_run"]["tensor_parallel"] == [1]
    assert "not 2: model.layers.#.mlp.down_proj: 96 columns" in describe_dry_run(coverage)


@pytest.mark.parametrize(
    ("grid", "bits", "group_size", "bits_per_weight"),
    [("fp8", 8, -1, 8.4444), ("nvfp4", 4, 16, 4.5061), ("mxfp4", 4, 32, 4.25)],
)
def test_float_grids_fix_their_own_sizes(llama, grid, bits, group_size, bits_per_weight):
    targets, coverage = llama.validate(grid=grid, signed_scales=True)
    scheme = targets[0].scheme
    assert (scheme.bits, scheme.group_size, scheme.signed_scales) == (bits, group_size, False)
    assert coverage["dry_run"]["bits_per_weight"] == bits_per_weight


def test_a_run_that_barely_shrinks_the_model_says_so(llama):
    _, coverage = llama.validate(rules=[{"match": "*.mlp.*", "skip": True}])
    assert "Only 33% of the decoder" in describe_dry_run(coverage)
    with pytest.raises(QuantplanError, match="Nothing is left"):
        llama.validate(rules=[{"match": "*", "skip": True}])


@pytest.mark.parametrize(
    "settings",
    [
        {"grid": "nvfp4", "group_size": 32},
        {"grid": "fp8", "bits": 4},
        {"grid": "mxfp4", "symmetric": False},
        {"grid": "fp8", "rules": [{"match": "*", "group_size": 32}]},
        {"rules": [{"match": "*", "skip": True, "bits": 8}]},
    ],
)
def test_settings_that_contradict_each_other_are_refused(settings):
    with pytest.raises(ValueError, match=r"scheme\."):
        SchemeRequest(**settings)
