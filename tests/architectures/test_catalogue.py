"""Every shipped definition beside its real model, without quantizing."""

import copy
from collections import Counter
from pathlib import Path

import pytest
import yaml
from behaviour import check_order, decoder_layers, matrices, template
from catalogue import BUILT, NOTED_SHARE, PAGE, PROVEN, REGISTRY, SHIPPED, page, reasons
from tiny import full_config, tiny_model, variants
from transformers import AutoConfig
from transformers.models.auto import modeling_auto

from quantplan.methods.registry import METHODS
from quantplan.model.experts import is_experts
from quantplan.model.shell import build_model, inside
from quantplan.plan.grammar import EXPERT

FIXTURE = Path(__file__).with_name("plans.yaml").read_text().replace(".#.", f".{EXPERT}.")
EXPECTED = {
    model_type: (prefixes.split(), [block.split() for block in layout["blocks"]], layout)
    for layout in yaml.load(FIXTURE, yaml.CSafeLoader)
    for prefixes, model_types in layout["decoders"].items()
    for model_type in model_types
}


def test_every_decoder_in_transformers_has_a_definition_or_a_reason():
    native = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys()
    native |= modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.keys()
    assert native - set(SHIPPED) == reasons("left out").keys()
    assert set(SHIPPED) == EXPECTED.keys()


def test_the_page_is_up_to_date():
    assert PAGE.read_text() == page(), "run python tests/catalogue.py"


@pytest.mark.parametrize("model_type", SHIPPED)
def test_the_plan_is_the_fixture_under_every_method(model_type):
    prefixes, blocks, _ = EXPECTED[model_type]
    for method in METHODS:
        plan = REGISTRY.for_type(model_type).effective(method)
        assert list(plan.decoder_prefixes) == prefixes
        assert list(map(sorted, plan.simple_layer_modules())) == list(map(sorted, blocks))


def layer_specs(model, definition):
    """The declaration of each decoder tensor, by full name. Every tensor must have one."""
    plan, specs = definition.effective().module_plan, {}
    modules = dict(model.named_modules(remove_duplicate=False))
    for key in model.state_dict():
        owner = key.rpartition(".")[0]
        if prefix := next((p for p in definition.decoder_prefixes if inside(key, p)), None):
            path = key.removeprefix(f"{prefix}.").partition(".")[2]
            spec = specs[key] = plan.find(path) or plan.find(path.rpartition(".")[0])
            assert spec and (spec.candidate or not spec.quantize or is_experts(modules[owner])), key
        else:
            assert definition.find_outside(key) or definition.find_outside(owner), key
    return specs


@pytest.mark.parametrize("model_type", BUILT)
def test_the_fixture_and_the_declarations_are_the_real_model(model_type):
    prefixes, blocks, layout = EXPECTED[model_type]
    expected = {*(path for block in blocks for path in block), *layout.get("kept", "").split()}
    definition, found, used = REGISTRY.for_type(model_type), set(), set()
    for variant in range(len(variants(model_type))):
        model = tiny_model(model_type, variant=variant)
        if blocks:
            check_order(model, prefixes, blocks)
        for layer in decoder_layers(model, prefixes):
            found |= {template(path, expected) for _, paths in matrices(layer) for path in paths}
        used |= {spec.template for spec in layer_specs(model, definition).values()}
    assert found == expected
    specs = definition.effective().module_plan.specs
    assert used | found >= {spec.template for spec in specs if not spec.container}


@pytest.mark.slow
@pytest.mark.parametrize("model_type", PROVEN)
def test_the_full_size_model_is_declared_and_a_large_kept_part_is_noted(model_type):
    """A tiny model has too few heads to fill a list, and hides how wide a kept matrix is."""
    model = build_model(full_config(model_type))
    specs, sizes = layer_specs(model, REGISTRY.for_type(model_type)), Counter()
    for name, parameter in model.named_parameters():
        if name in specs:
            sizes[specs[name].quantize] += parameter.numel()
    kept = sizes[False] / sizes.total()
    assert (kept > NOTED_SHARE) == (model_type in reasons("kept")), f"{kept:.1%} is kept"


def test_an_override_changes_only_its_own_method():
    definition = REGISTRY.for_type("qwen3_next")
    for method in METHODS:
        plan = definition.effective(method)
        listed = {path for block in plan.full_layer_modules() for path in block}
        assert plan.module_plan.find("mlp.gate").capture_only == (method == "awq")
        assert ("mlp.gate" in listed) == (method != "awq")


def test_a_wrapper_takes_the_tree_of_the_decoder_that_it_holds():
    config = {"model_type": "llava", "text_config": {"model_type": "qwen3"}}
    plan = REGISTRY.for_config(config).effective()
    assert plan.module_plan.find("self_attn.q_norm")
    assert plan.decoder_prefixes == ("model.language_model.layers",)


@pytest.mark.parametrize(
    ("wrapper", "decoder"), [("kimi_k25", "kimi_k2"), ("exaone4_5", "exaone4_5_text")]
)
def test_a_decoder_may_have_a_name_that_transformers_replaces(wrapper, decoder):
    stored = {"model_type": wrapper, "text_config": {"model_type": decoder}}
    loaded = AutoConfig.for_model(**copy.deepcopy(stored)).to_dict()
    assert loaded["text_config"]["model_type"] != decoder
    assert REGISTRY.for_config(stored) == REGISTRY.for_config(loaded)
