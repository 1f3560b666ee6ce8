import grimp
import pytest
from workspaces import MODEL_ONLY, REPOSITORY

from quantplan.pipeline.stamps import code_stamp, definitions_stamp
from quantplan.settings import read_yaml

STAGES = read_yaml(REPOSITORY / "dvc.yaml")["stages"]


def stamp(stage):
    return code_stamp(REPOSITORY / "stages" / f"{stage}.py")


def test_each_stage_has_a_script_and_depends_on_its_stamp():
    assert {path.stem for path in REPOSITORY.glob("stages/*.py")} == set(STAGES)
    for name, stage in STAGES.items():
        assert stage["cmd"] == f"quantplan stage {name}"
        # A code edit must not move a floating revision, so `pin` is left out.
        stamped = name != "pin" and not stage.get("always_changed")
        assert (f"build/stamps/{name}.json" in stage.get("deps", [])) == stamped


def test_stamps_hold_all_that_an_independent_import_graph_reaches(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY)
    graph = grimp.build_graph("quantplan", "stages", cache_dir=None)
    for name in STAGES:
        units = [
            f"quantplan.{unit.removesuffix('.py').replace('/', '.')}."
            for unit in stamp(name)["code"]
        ]
        reached = graph.find_upstream_modules(f"stages.{name}") - {
            "quantplan",
            "quantplan.pipeline",
        }
        assert reached
        assert [m for m in reached if not f"{m}.".startswith(tuple(units))] == []


@pytest.mark.parametrize("name", sorted(MODEL_ONLY | {"validate", "evaluate"}))
def test_solvers_are_no_part_of_other_stages(name):
    assert not {"methods", "engine"} & set(stamp(name)["code"])


def test_quantize_follows_its_libraries_but_no_format_or_report():
    found = stamp("quantize")
    assert {"methods", "engine"} <= set(found["code"])
    assert not {"formats", "evaluation", "pipeline/review"} & set(found["code"])
    assert {"torch", "transformers", "numba"} <= set(found["libraries"])


def test_a_definition_of_the_workspace_changes_the_stamp(tmp_path):
    before = definitions_stamp(tmp_path)
    (tmp_path / "own.yaml").write_text("model_types: [own]\nextends: llama\n")
    assert definitions_stamp(tmp_path) != before
