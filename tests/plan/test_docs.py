import re

from quantplan.plan.registry import load_definitions
from quantplan.project import project_root


def examples(page, language):
    text = (project_root() / "docs" / page).read_text()
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def test_the_definitions_in_the_manual_compile(tmp_path):
    (tmp_path / "manual.yaml").write_text("---\n".join(examples("definitions.md", "yaml")))
    registry = load_definitions(tmp_path)
    assert len(registry.for_type("my_llama").effective().simple_layer_modules()) == 4
    assert registry.for_type("my_moe").effective("awq").module_plan.find("mlp.gate").capture_only
    assert registry.for_type("my_vision_model").embedding == "model.language_model.embed_tokens"


def test_the_example_that_needs_no_model_holds():
    [example] = (code for code in examples("plan-api.md", "python") if "load(" not in code)
    exec(example, {})
