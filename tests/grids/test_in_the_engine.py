"""Super-blocks in a whole run, where `tuned` tries scales, takes rows in turns and trains."""

from contextlib import nullcontext

import pytest
from pretend_gpu import pretend_gpu
from quantizing import Job, on_grid, quick, wide_checkpoint
from tiny import tiny_checkpoint, tiny_tokens

from quantplan.audit.estimate import describe_dry_run
from quantplan.grids.store import CodeStore


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return wide_checkpoint(tmp_path_factory.mktemp("wide") / "model")


@pytest.mark.parametrize(("grid", "device"), [("q4_k", "cuda"), ("iq4_xs", "cpu")])
def test_tuned_stores_valid_codes_for_dense_matrices_and_experts(folder, tmp_path, grid, device):
    job = on_grid(folder, grid, quick("tuned"))
    with pretend_gpu() if device == "cuda" else nullcontext():
        records = job.run(tmp_path, tiny_tokens(4), device=device)
    store = CodeStore(tmp_path / "codes")
    assert {target.kind for target in job.targets} == {"linear", "expert"}
    for target in job.targets:
        assert store.codes(target.name).valid(target.rows, target.columns)
        assert 0 < records[target.name]["error"] < 0.02


def test_the_dry_run_says_which_matrices_get_another_type(tmp_path):
    folder = tiny_checkpoint(tmp_path / "model", intermediate_size=256)
    job = Job(folder, loader="llama_cpp", format_name="gguf", group_size="auto")
    layers = [target for target in job.targets if target.layer is not None]
    assert {(t.columns, t.scheme.grid) for t in layers} == {(256, "q4_k"), (64, "iq4_nl")}
    narrow = sum(target.columns == 64 for target in layers)
    assert f"so iq4_nl is used for {narrow} matrices" in describe_dry_run(job.coverage)
