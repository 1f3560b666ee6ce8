import signal

import pytest
import torch
from architectures.test_contract import HARD
from engine.rank_work import (
    run,
    run_every_grid,
    run_in_narrow_panels,
    run_until_layer,
    run_with_one_rank_past_the_experts,
    train_a_share,
)
from methods.test_backward import assert_describes, whole_model
from processes import two_ranks
from quantizing import dequantized, file_bytes, kl_from_source, on_grid, wide_checkpoint
from tiny import tiny_checkpoint, tiny_model, tiny_tokens

from quantplan.engine.backward import read_sensitivities
from quantplan.engine.ranks import Ranks
from quantplan.grids.spec import SPECS
from quantplan.methods.registry import METHODS
from quantplan.solvers import gradients


@pytest.mark.parametrize(
    ("model_type", "method"),
    [("llama", "gptq"), ("mixtral", "drift"), ("mixtral", "awq"), ("llama", "tuned")],
)
def test_two_ranks_are_as_faithful_as_one(tmp_path, model_type, method):
    folder, tokens = tiny_checkpoint(tmp_path / "model", model_type), tiny_tokens(32)
    assert two_ranks(run, folder, method, tmp_path / "two", tokens) == [0, 0]
    one = run(folder, method, tmp_path / "one", tokens)
    two = run(folder, method, tmp_path / "two", tokens)  # finished: this reads its records
    assert sum(r["tokens"] for r in two.values()) == sum(r["tokens"] for r in one.values())
    assert [r["fallback"] for r in two.values()] == [r["fallback"] for r in one.values()]
    kl = {name: kl_from_source(model_type, tmp_path / name / "codes") for name in ("one", "two")}
    # Under `tuned`, other batches mean other random draws, which move so small a model's KL more.
    least = 0.8 if method == "tuned" else 0.95
    assert least < kl["two"] / kl["one"] < 1.05


@pytest.mark.slow
@pytest.mark.parametrize("model_type", HARD)
def test_two_ranks_stay_in_step_in_every_family(tmp_path, model_type):
    """`tuned` meets the other rank at every point where any method does. The shares are uneven."""
    job = (tiny_checkpoint(tmp_path / "model", model_type), METHODS["tuned"](steps=2))
    assert two_ranks(run, *job, tmp_path / "two", tiny_tokens(9)) == [0, 0]
    one, two = (run(*job, tmp_path / name, tiny_tokens(9)) for name in ("one", "two"))
    errors = [sum(r["error"] for r in records.values()) for records in (one, two)]
    assert errors[1] == pytest.approx(errors[0], rel=0.2)


def test_the_walk_back_counts_the_windows_of_both_ranks(tmp_path):
    folder, tokens = tiny_checkpoint(tmp_path / "model"), tiny_tokens(5)
    assert two_ranks(run, folder, METHODS["tuned"](steps=0), tmp_path, tokens) == [0, 0]
    found = read_sensitivities(tmp_path / "scratch/sensitivities", "model.layers.0", "cpu", Ranks())
    assert len(found) == 8
    for name, g in whole_model(tiny_model(), tokens, list(found)).items():
        assert_describes(found[name], g)


def test_rows_shared_out_by_panel_get_the_codes_of_one_rank(tmp_path, monkeypatch):
    """Each window comes twice, so the first rank balances the channels as a single one does."""
    job = (tiny_checkpoint(tmp_path / "model"), METHODS["tuned"](steps=0))
    tokens = tiny_tokens(8).repeat_interleave(2, 0)
    assert two_ranks(run_in_narrow_panels, *job, tmp_path / "two", tokens) == [0, 0]
    monkeypatch.setattr(gradients, "PANEL", 32)
    run(*job, tmp_path / "one", tokens)
    one, two = (dequantized(tmp_path / name / "codes") for name in ("one", "two"))
    # Two panels, and one. In later modules, a single rounding that falls the other way changes all.
    for name in ("model.layers.0.self_attn.q_proj", "model.layers.0.self_attn.v_proj"):
        assert one[name].isclose(two[name], rtol=1e-3).float().mean() > 0.95, name


def test_ranks_train_the_same_scales_from_different_batches(tmp_path):
    for index in "01":  # transformers saves nothing from a rank other than the first
        tiny_checkpoint(tmp_path / index)
    assert two_ranks(train_a_share, tmp_path) == [0, 0]
    first, second = (torch.load(tmp_path / f"{index}.pt") for index in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("method", ["gptq", "tuned"])
def test_a_dead_rank_ends_the_run_and_the_next_resumes(tmp_path, method):
    job, tokens = (tiny_checkpoint(tmp_path / "model"), method), tiny_tokens(6)
    assert two_ranks(run_until_layer, 1, *job, tmp_path, tokens) == [1, -signal.SIGKILL]
    assert not (tmp_path / "codes").exists()
    assert two_ranks(run_until_layer, 0, *job, tmp_path, tokens) == [0, 0]
    assert two_ranks(run, *job, tmp_path / "whole", tokens) == [0, 0]
    assert file_bytes(tmp_path / "codes") == file_bytes(tmp_path / "whole/codes")


def test_every_grid_gets_the_codes_of_one_rank(tmp_path):
    """The matrix is shared out by row, and the experts by matrix."""
    folder, tokens = wide_checkpoint(tmp_path / "model"), tiny_tokens(2, 256)
    assert two_ranks(run_every_grid, folder, list(SPECS), tmp_path / "two", tokens) == [0, 0]
    for grid in SPECS:
        job = on_grid(folder, grid, "gptq")
        job.run(tmp_path / "one" / grid, tokens)
        one, two = (dequantized(tmp_path / name / grid / "codes") for name in ("one", "two"))
        first, *experts = (target.name for target in job.targets)
        assert (one[first] == two[first]).float().mean() > 0.9, grid
        # Later roundings fall differently, but around the same weights.
        assert all((one[n] - two[n]).norm() < 0.7 * one[n].norm() for n in experts), grid


def test_a_rank_whose_text_passes_the_experts_by_stays_in_step(tmp_path):
    job = (tiny_checkpoint(tmp_path / "model", "mixtral"), "drift", tmp_path, tiny_tokens(8))
    assert two_ranks(run_with_one_rank_past_the_experts, *job) == [0, 0]
    records = [r for r in run(*job).values() if r["layer"] == 0 and "down_proj" in r["name"]]
    assert sum(r["tokens"] for r in records) == 2 * 4 * 32  # two experts to a token, of one rank
