import inspect

import pytest
import torch
from quantizing import Job, dequantized, file_bytes, install
from tiny import save, tiny_checkpoint, tiny_model, tiny_tokens

from quantplan.audit.residuals import Residual, find_residuals
from quantplan.errors import QuantplanError
from quantplan.grids.store import CodeStore
from quantplan.methods.awq import Awq
from quantplan.methods.drift import Drift
from quantplan.methods.gptq import Gptq
from quantplan.methods.steps import Steps
from quantplan.methods.tuned import Tuned
from quantplan.solvers.base import Solver
from quantplan.solvers.second_order import SecondOrder
from quantplan.stream import routed
from quantplan.transforms.factors import ScaleByActivations


class Spy(Solver):
    """A method's real solver, which also notes every batch of inputs that it is given."""

    def __init__(self, method):
        self.name, self.rotate, self.calls = method.name, False, []
        self._solver = method.build().solver

    needs = property(lambda self: self._solver.needs)

    def build(self):
        return Steps(solver=self)

    def solve(self, *problem):
        return self._solver.solve(*problem)

    def statistics(self, weight):
        statistics, added = self._solver.statistics(weight), []
        add, signature = statistics.add, inspect.signature(statistics.add)
        statistics.add = lambda *args: (added.append(signature.bind(*args).arguments), add(*args))
        self.calls.append((weight.clone(), added))
        return statistics

    def batches(self, matrix, name):
        """The argument `name` of every `add` for the stack that starts with `matrix`."""
        for weight, added in self.calls:
            for index, stacked in enumerate(weight):
                if torch.equal(stacked[: len(matrix)], matrix):
                    return [args[name] for args in added if args["index"] == index]
        raise LookupError("the matrix was never solved")

    def given(self, matrix, name):
        return torch.cat(self.batches(matrix, name))


def inputs_by_module(model, tokens):
    seen = {}
    for name, module in model.named_modules():
        module.register_forward_pre_hook(lambda _, args, name=name: seen.update({name: args}))
    with torch.no_grad():
        model(tokens)
    return seen


def test_each_module_is_solved_on_the_inputs_of_the_finished_model(tmp_path):
    source, tokens, method = tiny_model("mistral"), tiny_tokens(8), Spy(Gptq())
    records = Job(save(source, tmp_path / "model"), method, bits=3).run(tmp_path, tokens)
    seen = inputs_by_module(install(tiny_model("mistral"), dequantized(tmp_path / "codes")), tokens)
    assert len(method.calls) == 2 * 4
    for name in (n for n in records if not n.endswith(("k_proj", "v_proj", "up_proj"))):
        given = method.given(source.get_submodule(name).weight, "x")
        torch.testing.assert_close(given, seen[name][0].flatten(0, 1))
    assert {record["tokens"] for record in records.values()} == {tokens.numel()}


def test_drift_is_given_the_original_inputs_and_the_residual_gap(tmp_path):
    source, tokens, method = tiny_model(), tiny_tokens(8), Spy(Drift())
    Job(save(source, tmp_path / "model"), method).run(tmp_path, tokens)
    ours = inputs_by_module(install(tiny_model(), dequantized(tmp_path / "codes")), tokens)
    theirs = inputs_by_module(source, tokens)
    down, norm = "model.layers.1.mlp.down_proj", "model.layers.1.post_attention_layernorm"
    weight = source.get_submodule(down).weight
    torch.testing.assert_close(method.given(weight, "original"), theirs[down][0].flatten(0, 1))
    gap = (theirs[norm][0] - ours[norm][0]).flatten(0, 1)
    errors = method.batches(weight, "residual")
    torch.testing.assert_close(torch.cat([error.gap for error in errors]), gap)


def test_tokens_are_discounted_against_the_median_of_all_batches(tmp_path):
    source, tokens, method = tiny_model(), tiny_tokens(8), Spy(Drift())
    source.model.embed_tokens.weight.data *= 0.1  # so that many tokens outgrow the incoming stream
    Job(save(source, tmp_path / "model"), method).run(tmp_path, tokens, batch_tokens=32)
    weight = source.model.layers[0].self_attn.o_proj.weight.data
    stream = source.model.embed_tokens(tokens).flatten(0, 1).norm(dim=1)
    x = method.given(weight, "x")
    added = x.square() @ weight.square().sum(0)
    factors = (16 * stream.median() / (stream**2 + added).sqrt()).clamp(max=1)
    assert 0.05 < (factors < 1).float().mean() < 0.95
    statistics = Drift().build().solver.statistics(weight[None])
    for batch, error in zip(*(method.batches(weight, n) for n in ("x", "residual")), strict=True):
        statistics.add(0, batch, batch, error)
    torch.testing.assert_close(statistics.moment()[0], (x.T * factors**2) @ x / len(x))


@pytest.mark.parametrize(
    ("model_type", "overrides", "expected"),
    [
        (
            "llama",
            {},
            {
                "self_attn.o_proj": ("input_layernorm", 1),
                "mlp.down_proj": ("post_attention_layernorm", 1),
            },
        ),
        (
            "granitemoe",
            {"residual_multiplier": 0.22},
            {
                "self_attn.o_proj": ("input_layernorm", 0.22),
                "block_sparse_moe.experts": ("post_attention_layernorm", 0.22),
            },
        ),
        ("gemma2", {}, {}),  # a norm stands between each sublayer and the stream
    ],
)
def test_only_outputs_added_to_the_stream_get_a_residual(model_type, overrides, expected):
    model, layer = tiny_model(model_type, **overrides), "model.layers.1"
    names = [n for n, _ in model.named_modules() if n.endswith(("_proj", "experts"))]
    assert find_residuals(model, [layer], names) == {
        f"{layer}.{path}": Residual(f"{layer}.{reader}", gain)
        for path, (reader, gain) in expected.items()
    }


def test_experts_are_solved_on_their_routed_tokens(tmp_path, monkeypatch):
    monkeypatch.setitem(routed.CHUNK_BYTES, "cpu", 3 * 4 * (64**2 + 128**2 + 3 * 64 * 128))
    source, tokens, method = tiny_model("mixtral"), tiny_tokens(8), Spy(Gptq())
    records = Job(save(source, tmp_path / "model"), method).run(tmp_path, tokens)
    finished = install(tiny_model("mixtral"), dequantized(tmp_path / "codes"))
    name = "model.layers.1.mlp.experts"
    hidden, index, gates = inputs_by_module(finished, tokens)[name]
    original, quantized = source.get_submodule(name), finished.get_submodule(name)
    assert sorted({len(weight) for weight, _ in method.calls}) == [1, 2, 3]
    for expert in range(8):
        x = hidden[(index == expert).any(1)]
        gate, up = (x @ quantized.gate_up_proj[expert].T).chunk(2, 1)
        torch.testing.assert_close(method.given(original.gate_up_proj[expert], "x"), x)
        down = original.down_proj[expert]
        torch.testing.assert_close(method.given(down, "x"), torch.nn.functional.silu(gate) * up)
        torch.testing.assert_close(method.given(down, "weights"), gates[index == expert])
        assert records[f"{name}.{expert}.down_proj"]["tokens"] == len(x)


@pytest.mark.parametrize("method", ["gptq", "drift"])
def test_idle_experts_are_quantized_and_named(tmp_path, method):
    folder = tiny_checkpoint(tmp_path / "model", "qwen3_moe", num_experts=16, num_experts_per_tok=1)
    records = Job(folder, method).run(tmp_path, tiny_tokens(1, 8))
    experts = [record for record in records.values() if record["expert"] is not None]
    idle = [record for record in experts if record["tokens"] == 0]
    assert len(experts) == 2 * 16 * 3
    assert len(idle) >= 2 * 8 * 3
    assert {record["fallback"] for record in idle} == {"starved"}
    matrices = dequantized(tmp_path / "codes")
    assert all(matrices[record["name"]].std() > 0.01 for record in experts)


@pytest.mark.parametrize(("model_type", "method"), [("llama", "gptq"), ("mixtral", "drift")])
def test_spilling_changes_no_byte(tmp_path, model_type, method):
    job = Job(tiny_checkpoint(tmp_path / "model", model_type, dtype=torch.bfloat16), method)
    job.run(tmp_path / "resident")
    job.run(tmp_path / "spilled", budget=0)
    assert file_bytes(tmp_path / "spilled/codes") == file_bytes(tmp_path / "resident/codes")


def test_nvfp4_has_one_global_scale_for_what_a_server_fuses(tmp_path):
    job = Job(tiny_checkpoint(tmp_path / "model", "mixtral"), grid="nvfp4", group_size=16)
    job.shared = []  # so that q, k and v are solved apart
    job.run(tmp_path)
    store = CodeStore(tmp_path / "codes")

    def scales(parent, *names):
        return {
            store.codes(f"model.layers.0.{parent}.{n}_proj").parts["global_scale"].item()
            for n in names
        }

    assert (
        len(scales("self_attn", "q", "k", "v")) == len(scales("mlp.experts.3", "gate", "up")) == 1
    )
    assert len(scales("self_attn", "q", "o")) == 2


def test_statistics_do_not_depend_on_batch_size_or_row_order(tmp_path):
    job, tokens = Job(tiny_checkpoint(tmp_path / "model")), tiny_tokens(8)
    first = job.run(tmp_path / "a", tokens, batch_tokens=32)
    second = job.run(tmp_path / "b", tokens.flip(0), batch_tokens=96)
    for name, record in first.items():
        assert second[name]["tokens"] == record["tokens"] == 256
        assert second[name]["error"] == pytest.approx(record["error"], rel=0.02)


def test_an_untied_head_is_calibrated_on_the_final_hidden_states(tmp_path):
    source, method = tiny_model(tie_word_embeddings=False), Spy(Gptq())
    rules = [{"match": "lm_head", "bits": 8}]
    Job(save(source, tmp_path / "model"), method, rules=rules).run(tmp_path)
    finished = install(tiny_model(tie_word_embeddings=False), dequantized(tmp_path / "codes"))
    hidden = inputs_by_module(finished, tiny_tokens(8))["lm_head"][0]
    torch.testing.assert_close(method.given(source.lm_head.weight, "x"), hidden.flatten(0, 1))
    assert 0 < (finished.lm_head.weight - source.lm_head.weight).abs().max() < 0.01


def test_non_finite_activations_stop_the_run_and_name_the_module(tmp_path):
    model = tiny_model()
    model.model.layers[1].post_attention_layernorm.weight.data[0] = 3e38
    with pytest.raises(QuantplanError, match=r"model.layers.1.mlp.gate_proj .* infinity or NaN"):
        Job(save(model, tmp_path / "model")).run(tmp_path)
    assert not (tmp_path / "codes").exists()


def test_many_failed_solves_fail_the_run(tmp_path):
    with pytest.raises(QuantplanError, match="of 14 modules could not be solved as asked"):
        Job(tiny_checkpoint(tmp_path / "model"), Gptq(damping=0)).run(tmp_path, tiny_tokens(1, 8))


def test_scales_that_could_not_be_trained_are_recorded_as_such(tmp_path):
    job = Job(tiny_checkpoint(tmp_path / "model", num_hidden_layers=1), Tuned(steps=1))
    for windows, fallback in ((1, "untrained"), (2, None)):
        records = job.run(tmp_path / str(windows), tiny_tokens(windows, 128))
        assert {record["fallback"] for record in records.values()} == {fallback}


def test_a_module_without_a_fisher_matrix_is_recorded_as_such(tmp_path):
    model = tiny_model(num_hidden_layers=1)
    model.model.layers[0].mlp.down_proj.weight.data.zero_()  # no gradient reaches gate and up
    records = Job(save(model, tmp_path / "model"), Tuned(steps=0)).run(tmp_path, tiny_tokens(2))
    unweighted = {r["path"] for r in records.values() if r["fallback"] == "unweighted"}
    assert unweighted == {"mlp.gate_proj", "mlp.up_proj"}


def test_steps_of_two_methods_make_a_third(tmp_path):
    class Both(Awq):
        def build(self):
            return Steps(prepare=ScaleByActivations(self.exponents), solver=SecondOrder(0.05))

    folder = tiny_checkpoint(tmp_path / "model", num_hidden_layers=1)
    awq, both = (Job(folder, m(exponents=3)).run(tmp_path / m.__name__) for m in (Awq, Both))
    assert CodeStore(tmp_path / "Both/codes").float_keys
    assert all(both[name]["error"] < awq[name]["error"] for name in awq)
