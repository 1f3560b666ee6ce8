"""The cheap checks, on every shipped type."""

from pathlib import Path

import pytest
import yaml
from behaviour import check_order, decoder_layers, matrices, template
from catalogue import BUILT, PAGE, SHIPPED, page, reasons
from tiny import tiny_model, variants
from transformers.models.auto import modeling_auto

from quantplan.methods.registry import METHODS
from quantplan.model.shell import inside
from quantplan.plan.grammar import EXPERT
from quantplan.plan.registry import load_definitions

REGISTRY = load_definitions()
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


@pytest.mark.parametrize("model_type", BUILT)
def test_the_fixture_and_the_declarations_are_the_real_model(model_type):
    prefixes, blocks, layout = EXPECTED[model_type]
    expected = {*(path for block in blocks for path in block), *layout.get("kept", "").split()}
    definition, found, used = REGISTRY.for_type(model_type), set(), set()
    plan = definition.effective().module_plan
    for variant in range(len(variants(model_type))):
        model = tiny_model(model_type, variant=variant)
        if blocks:
            check_order(model, prefixes, blocks)
        for layer in decoder_layers(model, prefixes):
            held = {template(path, expected) for _, paths in matrices(layer) for path in paths}
            found |= held
            fused = tuple(path.partition(EXPERT)[0] for path in held if EXPERT in path)
            for key in [*layer.state_dict(), *held]:
                spec = plan.find(key) or plan.find(key.rpartition(".")[0])
                assert spec and (spec.candidate or not spec.quantize or key.startswith(fused)), key
                used.add(spec.template)
        for key in model.state_dict():
            if not any(inside(key, prefix) for prefix in prefixes):
                assert definition.find_outside(key) or definition.find_outside(
                    key.rpartition(".")[0]
                )
    assert found == expected
    assert used >= {spec.template for spec in plan.specs if not spec.container}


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
