import dataclasses
import io
import json

import pytest

from quantplan import ModulePlan, ModuleSpec
from quantplan.errors import QuantplanError
from quantplan.plan.subsets import full_layer_modules, shared_input_plan, simple_layer_modules

DENSE = {
    "input_layernorm": ("input_layernorm:!:norm",),
    "self_attn": ("q_proj:0:q", "k_proj:0:k", "v_proj:0:v", "o_proj:1:o"),
    "post_attention_layernorm": ("post_attention_layernorm:!:norm",),
    "mlp": ("gate_proj:0:gate", "up_proj:0:up", "down_proj:1:down"),
}
FAMILY = ("w1:0:gate", "w3:0:up", "w2:1:down")
MOE = {
    "attn": ("q_proj",),
    "mlp:moe": {"router": ("router:!",), "experts": {"#": FAMILY}, "always": FAMILY, "": FAMILY},
}
RENDERED = """\
├─ input_layernorm [excluded] [norm]
├─ self_attn [container]
│  ├─ q_proj [quantize] [group=0] [roles=q]
│  ├─ k_proj [quantize] [group=0] [roles=k]
│  ├─ v_proj [quantize] [group=0] [roles=v]
│  └─ o_proj [quantize] [group=1] [roles=o]
├─ post_attention_layernorm [excluded] [norm]
└─ mlp [container]
   ├─ gate_proj [quantize] [group=0] [roles=gate]
   ├─ up_proj [quantize] [group=0] [roles=up]
   └─ down_proj [quantize] [group=1] [roles=down]
"""


def plan_of(layer):
    return ModulePlan.from_tree(["model", "layers", "#", layer])


def test_a_dense_plan_prints_as_a_tree(capsys):
    plan_of(DENSE).print(color=False, show_summary=False)
    assert capsys.readouterr().out == RENDERED


def test_colour_depth_and_summary_change_only_the_display(monkeypatch):
    plan = plan_of(DENSE)
    assert "\033[" in plan.render(color=True)
    assert "\033[" not in plan.render()
    assert str(plan) == f"{plan!r}\n{RENDERED.rstrip()}"
    assert "\n" not in repr(plan) and "7 to quantize" in repr(plan)
    assert "q_proj" not in plan.render(max_depth=1) and plan.find("self_attn.q_proj")
    stream = io.StringIO()
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    plan.print(file=stream)
    assert "\033[" in stream.getvalue()


@pytest.mark.parametrize(
    "path",
    [
        "attn.q_proj.weight",
        "other.attn.q_proj",
        "attn.fake_q_proj",
        "q_proj",
        "mlp.experts.x.w1",
        "mlp.experts.-1.w1",
        "mlp.experts.03.w1",
        "mlp.experts.٣.w1",
        "mlp.experts.3.4.w1",
        "mlp.experts.3.w1\n",
        "mlp.experts.*.w1",
        "",
    ],
)
def test_lookalikes_and_descendants_are_not_found(path):
    plan = plan_of(MOE)
    assert plan.find(path) is None
    assert plan.roles(path) == ()
    assert not plan.is_moe(path) and not plan.is_expert(path)


def test_specs_are_frozen_records_and_export_as_json():
    plan = plan_of(DENSE)
    norm = plan.find("input_layernorm")
    assert isinstance(norm, ModuleSpec) and isinstance(plan.specs, tuple)
    assert "norm" in norm.flags and not norm.quantize and plan.roles("input_layernorm") == ()
    with pytest.raises(dataclasses.FrozenInstanceError):
        norm.quantize = True
    payload = json.loads(plan.to_json(indent=2))
    assert payload == plan.to_dict()
    assert payload["summary"]["quantized_count"] == 9  # seven leaves and their two parents
    parent = next(spec for spec in payload["specs"] if spec["template"] == "mlp")
    assert parent["container"] and parent["quantize"]


def test_moe_queries():
    plan = plan_of(MOE)
    assert [spec.template for spec in plan.moe_roots()] == ["mlp"]
    assert plan.expert_containers() == ("mlp.experts",)
    assert plan.shared_expert_containers() == ("mlp.always",)
    assert plan.find("mlp.experts.9999.w1").template == "mlp.experts.{expert_index}.w1"
    assert plan.is_moe("mlp") and plan.is_moe("mlp.w1") and not plan.is_moe("attn.q_proj")
    assert plan.expert_root("mlp.experts.3.w2") == "mlp.experts.3"
    assert not plan.is_expert("mlp.always.w2") and not plan.is_expert("mlp.experts")
    assert plan.same_moe_family("mlp.experts.3.w1", "mlp.experts.3.w2")
    assert not plan.same_moe_family("mlp.experts.3.w1", "mlp.experts.30.w2")
    assert not plan.same_moe_family("mlp.always.w1", "mlp.always.w2")
    assert plan.child_roles("mlp.experts.{expert_index}", "up") == ("w3",)
    assert plan.child_roles("mlp.experts.3", "up") == ()
    assert plan.role_paths_in_parent("mlp", "gate") == ("mlp.w1",)


def test_explicit_roles_win_over_the_names():
    plan = plan_of({"a": ("q_proj:k:v", "gate_up_proj", "w3", "gate", "my_q_proj")})
    assert [spec.roles for spec in plan.specs[1:]] == [("k", "v"), ("gate", "up"), ("up",), (), ()]


def test_an_alias_is_recorded_but_not_searched():
    plan = plan_of({"mlp|ffn": ("gate_proj|w1|wg:0:gate:routed:rank=4",)})
    spec = plan.find("mlp.gate_proj")
    assert spec.aliases == ("w1", "wg") and plan.find("mlp").aliases == ("ffn",)
    assert {"routed", "rank=4"} <= set(spec.flags)
    assert plan.find("mlp.w1") is None and plan.find("ffn.gate_proj") is None


@pytest.mark.parametrize(
    ("layer", "subsets"),
    [
        ({"a": ("x", "y:1", "z")}, [["a.x", "a.z"], ["a.y"]]),
        ({"a": ("y:10", "x:2:7")}, [["a.x"], ["a.y"]]),
        ({"a": ("x:0",), "b": ("x:0",)}, [["a.x"], ["b.x"]]),
        ({"a": ("x:!:0", "y:0:!", "z:?", "w")}, [["a.w"]]),
        ({"a": "x:1"}, [["a.x"]]),
        ({"a:!": ("x",), "b:?": ("x",), "c:!": ()}, [["a.x"], ["b.x"]]),
        ({"a": {"b": ("b",), "c": ("c:!", "x")}}, [["a.b"], ["a.c.x"]]),
        ({"a": ("a:1", "x:0")}, [["a.x"], ["a"]]),
        ({"a": {"a": ("a",)}}, [["a.a"]]),
        ({"a": ("b.c:0", "b.n:!")}, [["a.b.c"]]),
        ({"a": {"0": ("x",), 1: ("x",)}}, [["a.0.x"], ["a.1.x"]]),
        ({"e": {"#": ("#",)}}, [["e.0", "e.1"]]),
        ({"": ("x", "y")}, [["x", "y"]]),
        (
            {"m": {"s:0": ("u:0", "d:1"), "r": ("r",), "e:0": {"#": ("u:0", "d:1")}}},
            [["m.s.u", "m.e.0.u", "m.e.1.u"], ["m.s.d", "m.e.0.d", "m.e.1.d"], ["m.r"]],
        ),
        ({"m": {"b:1": ("x",), "a:0": ("x",)}}, [["m.a.x"], ["m.b.x"]]),
        ({"m": ("u",), "m:moe:?": {"e": {"#": ("u",)}}}, [["m.u"], ["m.e.0.u", "m.e.1.u"]]),
    ],
)
def test_tree_forms(layer, subsets):
    assert simple_layer_modules(plan_of(layer), experts=2) == subsets


def test_a_dotted_leaf_declares_only_itself():
    plan = plan_of({"attn": ("compressor.kv_norm:!",)})
    assert plan.find("attn.compressor.kv_norm") and plan.find("attn.compressor") is None
    assert "└─ compressor\n" in plan.render(color=False)


def test_capture_only_modules_appear_on_request():
    plan = plan_of({"n": "n:!", "m:?": ("x", "y:?")})
    assert full_layer_modules(plan) == [["n"], ["m.x"]]
    assert full_layer_modules(plan, include_capture_only=True) == [["n"], ["m", "m.x", "m.y"]]
    assert plan.find("m").capture_only and not plan.find("m").quantize


def test_variants_join_into_one_plan():
    plan = ModulePlan.from_tree([["a", "#", {"m": ("x", "y")}], ["b", "#", {"m": ("x", "z:1")}]])
    assert simple_layer_modules(plan) == [["m.x", "m.y"], ["m.z"]]


def test_input_tags_are_scoped_to_their_parent_expert_and_subset():
    layer = {"a": ("p:in=x", "q:in=x", "r:1:in=x", "s"), "e": {"#": ("p:in=x", "q:in=x")}}
    experts = [("e.0.p", "e.0.q"), ("e.1.p", "e.1.q")]
    shared = shared_input_plan(plan_of(layer), 2, verified=True)
    assert list(shared.declared) == [("a.p", "a.q", "a.r"), *experts]
    assert list(shared.groups) == [("a.p", "a.q"), ("a.s",), ("a.r",), *experts]
    unverified = shared_input_plan(plan_of(layer), 2)
    assert unverified.declared == shared.declared
    assert [len(group) for group in unverified.groups] == [1] * 8


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({"a": ("x::0",)}, "module_tree > a: in 'x::0'"),
        ({"a": ("x:-1",)}, "not a number"),
        ({"a": ("x:in=",)}, "not a number"),
        ({"a": ("x:in=a:in=b",)}, "two in= tags"),
        ({"a": ("x|",)}, "not a module path"),
        ({"a": (":0",)}, "has no name"),
        ({"a": ("*_proj",)}, "not a wildcard"),
        ({"experts.#": ("x",)}, "key of its own"),
        ({"#": ("x",)}, "needs a parent"),
        ({"e": {"#": {"#": ("x",)}}}, "inside another"),
        ({"a": {":!": ("x",)}}, "empty key"),
        ({"a": None}, "without quotes"),
        ({"a": ("x", "x:!")}, "whether to quantize"),
        ({"a:!": ("a",)}, "whether to quantize"),
        ({"a": ("x:0",), "": ("a.x:1",)}, "its group"),
        ({"a": ("x:q", "x:k")}, "its role"),
        ({"a": ("x:in=p", "x:in=q")}, "its input"),
    ],
)
def test_malformed_layers_are_refused(layer, message):
    with pytest.raises(QuantplanError, match=message):
        plan_of(layer)


@pytest.mark.parametrize(
    "tree", [None, [], ["model", {}], ["#", {}], ["a", "#", "#", {}], "os.x()"]
)
def test_no_tree_is_a_value_error(tree):
    with pytest.raises(ValueError):
        ModulePlan.from_tree(tree)


def test_a_tree_that_holds_itself_is_refused():
    layer = {}
    layer["a"] = layer
    with pytest.raises(QuantplanError, match="deep"):
        plan_of(layer)
