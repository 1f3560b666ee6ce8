import pytest
import torch
from methods.problems import SCHEMES, inputs, output_error, randn, solve, solver, weights

from quantplan.grids.base import Rounded, as_columns
from quantplan.grids.registry import make_grid
from quantplan.solvers import two_sided
from quantplan.solvers.hessian import factor
from quantplan.solvers.statistics import Statistics
from quantplan.solvers.trials import round_by_trial
from quantplan.solvers.two_sided import DAMPING, round_rows
from quantplan.stream.sensitivity import Sensitivity


def curvature(panels=1, size=40):
    """A few directions matter far more than the rest, as in attention."""
    g = randn(panels, 4, size, seed=7) * (randn(size, seed=8) * 0.3).exp()
    return g.mT @ g + 0.05 * torch.eye(size)


def in_turn(v, h, rounded):
    """The textbook recursion in float64: round one entry, then move the rest to their optimum."""
    v, inverse = v.double().clone(), torch.linalg.inv(h.double())
    for j in range(len(v)):
        miss = v[j] - rounded(v[j])
        v[j:] -= inverse[j:, j, None] / inverse[j, j] * miss
        inverse = inverse - inverse[:, j, None] * inverse[j] / inverse[j, j]
    return v


def test_rows_make_up_for_each_other_as_columns_do_in_the_textbook(monkeypatch):
    monkeypatch.setattr(two_sided, "LEAST_ROWS", 1)
    v, g = randn(1, 16, 80) * 3, curvature(panels=2)
    got = round_rows(v, g, lambda u: Rounded(u.round(), u - u.round(), u[:, :1], u[:, :1]))
    torch.testing.assert_close(got.errors, v - got.levels)
    for panel, rows, levels in zip(g, v[0].T.chunk(2), got.levels[0].T.chunk(2), strict=True):
        order = panel.diagonal().argsort(descending=True)
        damped = (panel + DAMPING * panel.diagonal().diag())[order][:, order]
        torch.testing.assert_close(
            levels[order].double(), in_turn(rows[order], damped, torch.round)
        )


def test_a_trial_keeps_the_scale_that_really_loses_least():
    scheme, v, x = SCHEMES["int4"], as_columns(weights(columns=32)), inputs(columns=32)
    statistics = Statistics(v.mT)
    statistics.add(0, x)
    hessian, grid = factor(statistics, 0.05, 32), make_grid(scheme, v)
    got = round_by_trial(v, hessian, grid)

    order = hessian.order[0]
    h = (hessian.estimate.h[0].double() + 0.05 * torch.eye(32))[order][:, order]

    def loss(q):
        return (h @ (v[0, order] - q) * (v[0, order] - q)).sum(0)

    losses = [
        loss(in_turn(v[0, order], h, lambda t, s=step: (t / s).round().clamp(-8, 7) * s))
        for step in grid.candidates().steps[:, 0, 0]
    ]
    ours = loss((got.levels * got.steps)[0, order].double())
    torch.testing.assert_close(ours, torch.stack(losses).amin(0), rtol=1e-4, atol=0)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_tuned_rounding_beats_gptq_where_the_loss_looks(scheme):
    weight, x, g, method = weights(), inputs(), curvature(), solver("tuned")
    statistics = method.statistics(weight)
    statistics.sensitivity = Sensitivity(g, torch.ones(1, 1))
    statistics.add(0, x)
    tuned = method.solve(weight, statistics, SCHEMES[scheme])
    plain = solve(solver("gptq"), weight, x, SCHEMES[scheme])

    def loss(solution):
        change = inputs(seed=1) @ (solution.codes.dequantize() - weight)[0].T
        return (change @ g[0] * change).sum()

    assert loss(tuned) < 0.5 * loss(plain)
    assert tuned.error.mean() == pytest.approx(output_error(tuned, weight, x), rel=0.02)


def test_outputs_that_nothing_depends_on_are_still_rounded():
    v, g = randn(1, 16, 80), curvature(panels=2)
    g[0], g[1, :9], g[1, :, :9] = 0, 0, 0
    got = round_rows(v, g, lambda u: Rounded(u.round(), u - u.round(), u[:, :1], u[:, :1]))
    assert torch.equal(got.levels[..., :49], v[..., :49].round())


def test_a_token_counts_by_its_sensitivity_and_later_ones_by_their_position():
    x, known = inputs(12, 8), torch.tensor([[4.0, 1, 0], [2, 1, 2]])
    statistics = Statistics(torch.empty(1, 0, 8))
    statistics.sensitivity = Sensitivity(torch.eye(1)[None], known)
    for batch in x.split(4):
        statistics.add(0, batch)
    each = torch.tensor([4.0, 1, 0, 2, 1, 2, 3, 1, 1, 3, 1, 1])
    torch.testing.assert_close(statistics.moment()[0], (x.T * each) @ x / 12)
    assert statistics.shrinkage() == [0]
