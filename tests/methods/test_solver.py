import pytest
import torch
from methods.problems import SCHEMES, gap_alone, inputs, output_error, randn, solve, solver, weights

from quantplan.grids.scheme import Scheme
from quantplan.methods.registry import METHODS
from quantplan.solvers.base import NonFinite

every_scheme = pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
every_method = pytest.mark.parametrize("name", METHODS)


def allowed_values(codes):
    """Every value that each group may take, listed in float64: [N, G, levels]."""
    scheme = codes.scheme
    if scheme.grid == "int":
        zero = 2 ** (scheme.bits - 1) if scheme.symmetric else codes.parts["zeros"][..., None]
        levels = torch.arange(2**scheme.bits) - zero
    elif scheme.grid == "fp8":
        levels = torch.arange(256).to(torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num()
    else:
        levels = torch.tensor([sign * v for sign in (1, -1) for v in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
    return codes.steps().double()[..., None] * levels


def nearest(values, target):
    return values.gather(-1, (values - target[..., None]).abs().argmin(-1, keepdim=True))[..., 0]


def damped(x, damping):
    h = x.double().T @ x.double() / len(x)
    return h + damping * h.diagonal().mean() * torch.eye(len(h))


def textbook_gptq(weight, h, values):
    """Frantar et al., algorithm 1, in activation order with static groups, in float64."""
    order = h.diagonal().argsort(descending=True)
    w, group = weight.double()[:, order], order // (len(h) // values.shape[1])
    u = torch.linalg.cholesky(torch.linalg.inv(h[order][:, order]), upper=True)
    for j in range(len(h)):
        q = nearest(values[:, group[j]], w[:, j])
        w[:, j + 1 :] -= ((w[:, j] - q) / u[j, j])[:, None] * u[j, j + 1 :]
        w[:, j] = q
    return w[:, order.argsort()]


def assert_same_rows(codes, expected):
    # One tie that float32 breaks the other way changes the rest of its row.
    same = torch.isclose(codes.dequantize().double(), expected, rtol=1e-5, atol=1e-8).all(1)
    assert same.float().mean() >= 0.9


@every_scheme
def test_gptq_chooses_the_codes_of_the_textbook_algorithm(scheme):
    w, x = weights(), inputs()
    codes = solve(solver("gptq", damping=0.02), w, x, scheme).codes[0]
    assert_same_rows(codes, textbook_gptq(w[0], damped(x, 0.02), allowed_values(codes)))


@every_scheme
def test_rtn_takes_the_nearest_allowed_value(scheme):
    w = weights()
    codes = solver("rtn").solve(w, None, scheme).codes[0]
    values = allowed_values(codes)
    expected = nearest(
        values[:, :, None].expand(-1, -1, 160 // values.shape[1], -1),
        w[0].double().view(40, values.shape[1], -1),
    )
    torch.testing.assert_close(codes.dequantize().double(), expected.flatten(1), rtol=1e-6, atol=0)


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize(
    "options",
    [{}, {"signed_scales": True}, {"symmetric": False}, {"symmetric": False, "min_zero": 1}],
)
def test_rtn_clips_nothing_even_in_groups_of_one_sign(bits, options):
    w = weights()
    w[0, 0], w[0, 1] = w[0, 0].abs() + 0.1, -w[0, 1].abs() - 0.1
    scheme = Scheme(bits=bits, group_size=32, scale_dtype="float32", **options)
    codes = solver("rtn").solve(w, None, scheme).codes
    assert codes.codes.min() == 0 and codes.codes.max() == 2**bits - 1
    assert scheme.symmetric or codes.parts["zeros"].min() == scheme.min_zero
    assert bool((codes.scales < 0).any()) == scheme.signed_scales
    miss = (codes.dequantize() - w).abs().view(1, 40, 5, 32) / codes.steps().abs()[..., None]
    assert miss.max() <= 0.501


@every_scheme
def test_each_method_beats_the_simpler_one_on_unseen_inputs(scheme):
    w, x, unseen = weights(), inputs(4000), inputs(seed=1)
    rtn, searched, gptq = (
        output_error(solve(solver(name), w, x, scheme), w, unseen)
        for name in ("rtn", "awq", "gptq")
    )
    assert gptq < 0.8 * searched and searched < rtn


def test_reported_error_and_energy_are_those_of_the_outputs():
    w, x = weights(), inputs()
    solution = solve(solver("gptq"), w, x)
    for reported, matrix in (
        (solution.error, solution.codes.dequantize() - w),
        (solution.energy, w),
    ):
        torch.testing.assert_close(
            reported[0], (x @ matrix[0].T).square().mean(0), rtol=0.01, atol=0
        )


@pytest.mark.parametrize("name", ["gptq", "drift"])
def test_a_stack_and_its_parts_solve_as_the_matrices_do_alone(name):
    method, w = solver(name), weights(3, 200)
    statistics, alone = method.statistics(w), []
    for e in range(3):
        x = inputs(seed=e).roll(e, 1)
        streams = {"original": x * 1.02, "residual": gap_alone(randn(1000, 200) * 0.01)}
        statistics.add(e, x, **streams)
        alone.append(solve(method, w[e : e + 1], x, **streams).codes.dequantize()[0].double())
    together = method.solve(w, statistics, SCHEMES["int4"]).codes
    for e in range(3):
        assert_same_rows(together[e], alone[e])
    cut = slice(1, 3), slice(50, 90)
    part = method.solve(w[cut], statistics.part(*cut), SCHEMES["int4"]).codes
    assert_same_rows(part[1], alone[2][50:90])


@pytest.mark.parametrize("rows", [40, 200], ids=["wide", "tall"])
@pytest.mark.parametrize("with_residual", [False, True])
def test_drift_is_gptq_on_the_ridge_regression_of_the_original_outputs(rows, with_residual):
    w, original = weights(rows=rows), inputs()
    x = original * 0.95 + randn(1000, 160, seed=5) * 0.1
    gap = x @ randn(160, rows, seed=6) * 0.005 * with_residual
    method = solver("drift", damping=0.02, alpha=0.7, beta=0.4, ridge=2.0)
    codes = solve(
        method, w, x, original=original, residual=gap_alone(gap) if with_residual else None
    ).codes[0]

    missing = (0.7 * (original - x) @ w[0].T + 0.4 * gap).double()
    ridge = 0.02 + 2.0 * (160 / 1000 - (0 if with_residual or rows < 160 else 1 / 16))
    aim = w[0] + torch.linalg.solve(damped(x, ridge), x.double().T @ missing / 1000).T
    assert_same_rows(codes, textbook_gptq(aim, damped(x, 0.02), allowed_values(codes)))


def test_drift_does_no_harm_with_one_token_for_each_column():
    """The inputs are off by noise alone, as much as an expert's are deep in a model."""
    w, original, unseen = weights(rows=200), inputs(160), inputs(seed=1)
    x = original + randn(160, 160, seed=5) * 0.5
    drift = solve(solver("drift"), w, x, original=original)
    plain = solve(solver("gptq"), w, x)
    assert output_error(drift, w, unseen) < 1.5 * output_error(plain, w, unseen)


def test_a_gate_counts_a_token_by_its_square():
    statistics, x, gates = solver("gptq").statistics(weights()), inputs(), randn(1000).abs()
    statistics.add(0, x, weights=gates)
    expected = torch.einsum("t,ti,tj->ij", gates**2, x, x) / 1000
    torch.testing.assert_close(statistics.moment()[0], expected)


def test_nvfp4_shares_the_global_scale_that_it_is_given():
    codes = solver("rtn").solve(weights(), None, SCHEMES["nvfp4"], torch.tensor([2.0])).codes
    assert codes.parts["global_scale"].tolist() == [[[448 * 6 / 2.0]]]


def test_too_few_tokens_raise_the_damping_and_say_so():
    w, x = weights(columns=64), inputs(8, 64)
    solution = solve(solver("gptq", damping=0), w, x)
    assert (solution.fallback, solution.damping) == (["damping"], [0.01])
    assert output_error(solution, w, x) < 0.2 * output_error(solve(solver("rtn"), w, x), w, x)


def test_a_moment_that_no_damping_mends_is_rounded_and_says_so():
    method, w = solver("gptq"), weights(2)
    statistics = method.statistics(w)
    statistics.add(1, inputs(20000))
    statistics.prior = 2 * torch.eye(160) - 1
    solution = method.solve(w, statistics, SCHEMES["int4"])
    assert solution.fallback == ["rounding", None]
    assert (solution.codes.dequantize() - w)[0].norm() < 0.12 * w[0].norm()


@pytest.mark.parametrize("name", ["gptq", "drift", "awq"])
def test_a_dead_channel_keeps_its_weights_and_is_no_fallback(name):
    w, x = weights(), inputs()
    x[:, 7] = 0
    solution = solve(solver(name, **({} if name == "awq" else {"damping": 0})), w, x)
    assert solution.fallback == [None]
    assert (solution.codes.dequantize() - w)[0, :, 7].norm() < 0.2 * w[0, :, 7].norm()


def test_a_massive_channel_does_not_drown_the_rest_in_damping():
    w, x, unseen = weights(), inputs(), inputs(seed=1)
    spiked = x.clone()
    spiked[0, 3], w[0, :, 3] = 1e4, 0
    plain, with_spike = (
        output_error(solve(solver("gptq"), w, tokens), w, unseen) for tokens in (x, spiked)
    )
    assert with_spike < 1.15 * plain


@pytest.mark.parametrize("name", ["gptq", "drift", "awq"])
@pytest.mark.parametrize("bad", [torch.inf, torch.nan, 1e30])
def test_non_finite_inputs_stop_the_solve(name, bad):
    x = inputs()
    x[3, 5] = bad
    with pytest.raises(NonFinite, match="inputs"):
        solve(solver(name), weights(), x)


def test_non_finite_values_in_the_original_stream_stop_drift():
    with pytest.raises(NonFinite, match="inputs"):
        solve(solver("drift"), weights(), inputs(), original=inputs() / 0)


@every_method
def test_non_finite_weights_stop_the_solve(name):
    with pytest.raises(NonFinite, match="weights"):
        solve(solver(name), weights() / 0, inputs())


@every_scheme
@every_method
def test_zero_tiny_and_constant_groups_have_usable_scales(name, scheme):
    w = weights(2).bfloat16()
    w[0, 0], w[0, 1], w[0, 2], w[0, 3, :32], w[1] = 0, w[0, 1] * 2e-8, 0.25, 0, 0
    codes = solve(solver(name), w, inputs().bfloat16(), scheme).codes
    decoded = codes.dequantize()
    assert decoded.isfinite().all() and (codes.steps() != 0).all()
    assert not decoded[0, 0].any() and not decoded[1].any()
    assert decoded[0, 1].abs().max() < 1e-6
    assert (decoded[0, 2] - 0.25).abs().mean() < 0.02
    assert name != "rtn" or not decoded[0, 3, :32].any()


@pytest.mark.parametrize("size", [1e-9, 1e-6, 1e-4, 1.0, 1e9])
def test_bfloat16_scales_are_exact_in_float16(size):
    scales = solve(solver("gptq"), weights() * size, inputs()).codes.scales
    assert scales.dtype == torch.bfloat16 and scales.all()
    assert torch.equal(scales.half().float(), scales.float())


def test_starved_experts_lean_on_the_prior_and_only_they_are_named():
    method, w, unseen = solver("gptq"), weights().repeat(4, 1, 1), inputs(seed=9)
    pooled = inputs(4000, seed=8)
    errors = []
    for prior in (None, pooled.T @ pooled):
        statistics = method.statistics(w)
        statistics.prior = prior
        for index, count in enumerate([0, 5, 40, 2000]):
            statistics.add(index, inputs(count), weights=torch.full((count,), 0.3))
        solution = method.solve(w, statistics, SCHEMES["int4"])
        assert solution.fallback == ["starved", "starved", None, None]
        errors.append([output_error(solution, w, unseen, index) for index in range(4)])
    (idle, few, _, fed), with_prior = errors
    assert with_prior[0] < 0.8 * idle and with_prior[1] < 0.8 * few
    assert with_prior[0] < 1.1 * fed


def test_a_correction_that_has_no_sound_factor_is_dropped_and_says_so():
    """One channel nearly repeats another. In act-order that leaves a pivot; in their own, none."""
    w, x = weights(), randn(1000, 160)
    x[:, 0] *= 2
    x[:, 2] = x[:, 1] + 0.01 * x[:, 0] + 1e-3 * x[:, 2]
    solution = solve(solver("drift", damping=0, ridge=0), w, x, original=1.5 * x)
    assert solution.fallback == ["uncorrected"]
    assert torch.equal(solution.codes.codes, solve(solver("gptq", damping=0), w, x).codes.codes)
