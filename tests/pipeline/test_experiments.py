"""DVC's own commands for experiments, diffs and remotes."""

import csv
import json
import shutil

import pytest
from workspaces import MODEL_ONLY, hashes


def with_tiny_defaults(workspace, llama):
    """`dvc exp run` starts from what was composed. The model is named by a relative path."""
    shutil.copytree(llama, workspace.root / ".scratch" / "llama")  # a folder that git ignores
    workspace.run("quantplan", "compose", "model.source=.scratch/llama")
    workspace.commit()
    return workspace


def shown(workspace):
    table = workspace.run("dvc", "exp", "show", "--csv").output.splitlines()
    return {row["Experiment"]: row for row in csv.DictReader(table)}


def test_an_override_reaches_the_tensors_and_shows_in_the_diffs(finished, llama):
    workspace = with_tiny_defaults(finished, llama)
    four_bits = workspace.report("metrics")["kl"]
    result = workspace.run("dvc", "exp", "run", "--name", "wide", "-S", "scheme.bits=8")
    assert not MODEL_ONLY & set(result.stages)
    assert set(workspace.bits().values()) == {8}
    eight_bits = workspace.report("metrics")["kl"]
    assert eight_bits < four_bits / 10

    row = shown(workspace)["wide"]
    assert (row["scheme.bits"], float(row["kl"])) == ("8", eight_bits)
    metrics = json.loads(workspace.run("dvc", "metrics", "diff", "--json").output)
    change = metrics["reports/metrics.json"]["kl"]
    assert (change["old"], change["new"]) == (four_bits, eight_bits)
    plots = json.loads(workspace.run("dvc", "plots", "diff", "--json").output)
    points = plots["data"]["reports/kl.csv"][0]["content"]["data"]["values"]
    assert {point["rev"] for point in points} == {"HEAD", "workspace"}
    assert len(points) == 200


def test_a_clone_pulls_the_results_and_computes_nothing(finished, tmp_path):
    finished.run("dvc", "remote", "add", "--default", "store", tmp_path / "remote")
    finished.commit()
    finished.run("dvc", "push")
    finished.run("git", "clone", "--quiet", ".", tmp_path / "clone")
    finished.run("dvc", "pull", cwd=tmp_path / "clone")
    assert finished.repro(cwd=tmp_path / "clone").stages == []
    assert finished.checkpoint(tmp_path / "clone") == finished.checkpoint()


@pytest.mark.slow
def test_queued_experiments_share_the_source_and_match_a_plain_run(finished, llama):
    workspace = with_tiny_defaults(finished, llama)
    workspace.run("dvc", "exp", "run", "--queue", "--name", "q", "-S", "scheme.bits=3,8")
    result = workspace.run("dvc", "exp", "run", "--run-all")
    assert result.stages.count("quantize") == 2
    assert not MODEL_ONLY & set(result.stages)
    source = hashes(llama)["model.safetensors"]
    assert list(hashes(workspace.root).values()).count(source) == 1

    rows = shown(workspace)
    assert [rows[name]["scheme.bits"] for name in ("q-1", "q-2")] == ["3", "8"]
    workspace.run("quantplan", "clean")
    workspace.run("dvc", "exp", "apply", "q-1")
    queued = workspace.checkpoint()
    assert set(workspace.bits().values()) == {3}
    workspace.repro("--force", "--single-item", "quantize", "export")
    assert workspace.checkpoint() == queued
