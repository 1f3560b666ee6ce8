"""Random trees against a record of what was drawn, and random damage against the error type."""

import random

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from quantplan import ModulePlan
from quantplan.errors import QuantplanError
from quantplan.plan.registry import Registry
from quantplan.plan.subsets import simple_layer_modules
from quantplan.project import project_root


def draw_entry(rng, parent, subsets, leaves, routed=False):
    """A random entry. `subsets` and `leaves` receive what it must compile to."""
    if parent and (len(parent) > 3 or rng.random() < 0.6):
        tokens, by_group = [], {}
        for index in range(rng.randint(1, 4)):
            group, mark = rng.choice([None, 0, 1, 7]), rng.choice(["", "", "!", "?"])
            role = rng.choice(["", "q", "down"])
            flags = [flag for flag in ("" if group is None else str(group), mark, role) if flag]
            rng.shuffle(flags)
            tokens.append(":".join([f"leaf{index}" + rng.choice(["", "|alias"]), *flags]))
            path = ".".join([*parent, f"leaf{index}"])
            leaves[path] = (not mark, mark == "?", (role,) if role else ())
            if not mark:
                by_group.setdefault(group or 0, []).append(path)
        subsets += [paths for _, paths in sorted(by_group.items())]
        return tokens
    if parent and not routed and rng.random() < 0.3:
        return {"#": draw_entry(rng, [*parent, "0"], subsets, leaves, routed=True)}
    names = [f"key{index}" for index in range(rng.randint(1, 3))]
    return {
        name + rng.choice(["", ":!", ":?", ":moe", "|other"]): draw_entry(
            rng, [*parent, name], subsets, leaves, routed
        )
        for name in names
    }


@pytest.mark.parametrize("seed", range(40))
def test_a_random_tree_compiles_to_what_was_drawn(seed, tmp_path):
    subsets, leaves = [], {}
    tree = ["model", "layers", "#", draw_entry(random.Random(seed), [], subsets, leaves)]
    plan = ModulePlan.from_tree(tree)
    assert simple_layer_modules(plan, experts=1) == subsets
    for path, expected in leaves.items():
        spec = plan.find(path)
        assert (spec.quantize, spec.capture_only, spec.roles) == expected
        assert plan.find(path.replace(".0.", ".41.")) is spec
        assert plan.find(f"{path}.weight") is plan.find(f"x.{path}") is None

    assert ModulePlan.from_tree(repr(tree)) == plan
    text = yaml.safe_dump({"model_types": ["t"], "module_tree": tree}, sort_keys=False)
    (tmp_path / "t.yaml").write_text(text)
    assert Registry([tmp_path]).for_type("t").effective().module_plan == plan


TOKENS = st.lists(st.sampled_from([*"ab#:!?|.*01= ", "in=x", "moe", "q"]), max_size=4).map("".join)
VALUES = st.recursive(
    TOKENS | st.sampled_from(["a", "b:0", "#", "a:!", None, 3, 1.5, True]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(TOKENS | st.sampled_from(["a", "b", "#", "", 0]), inner, max_size=3)
    ),
    max_leaves=6,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(VALUES)
def test_any_value_compiles_or_is_refused_with_a_place(value):
    for tree in (value, ["model", "#", {"a": value}]):
        try:
            plan = ModulePlan.from_tree(tree)
        except QuantplanError as error:
            assert str(error).startswith("module_tree")
        else:
            assert all(plan.find(spec.template) is spec for spec in plan.specs)
            assert len(str(plan).splitlines()) > len(plan.specs)


def test_a_damaged_file_loads_or_is_refused_with_its_name(tmp_path):
    source = (project_root() / "definitions" / "llama.yaml").read_text()
    source = source[source.index("model_types:") :].partition("\n---")[0]
    rng, refused = random.Random(0), 0
    for _ in range(250):
        at = rng.randrange(len(source))
        damage = rng.choice([*"#:!?|&*[]{},'\"\n\t-\0", "", "null", "- ", "*a", "0"])
        (tmp_path / "t.yaml").write_text(source[:at] + damage + source[at + rng.randrange(4) :])
        try:
            registry = Registry([tmp_path])
            for model_type in registry.model_types[:1]:
                registry.for_type(model_type)
        except QuantplanError as error:
            assert "t.yaml" in str(error)
            refused += 1
    assert 50 < refused < 250
