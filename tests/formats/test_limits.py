from dataclasses import replace
from fnmatch import fnmatchcase

import pytest

from quantplan.audit.limits import GridLimits, Limits, family
from quantplan.errors import QuantplanError
from quantplan.grids.scheme import Scheme
from quantplan.runtimes.registry import limits
from quantplan.targets import Target


def target(path="mlp.down_proj", kind="linear", fused=None, rows=128, columns=384, **scheme):
    name, layer = (path, None) if path == "lm_head" else (f"model.layers.1.{path}", 1)
    expert = int(path.split(".")[-2]) if kind == "expert" else None
    fields = (name, name, kind, layer, path, expert, fused or name, (), rows, columns)
    return Target(*fields, Scheme(**scheme))


EXPERT = "mlp.experts.0.up_proj"
REFUSALS = [
    ("gptq", "vllm", target(bits=3), "scheme.bits=4, or format.loader=transformers"),
    ("gptq", "transformers", target(bits=6), "scheme.bits=8, or format=compressed_tensors"),
    ("gptq", "vllm", target(symmetric=False), "scheme.symmetric=true"),
    ("gptq", "vllm", target(grid="nvfp4", group_size=16), "scheme.grid=int, or format=compressed"),
    ("gptq", "transformers", target(bits=3, rows=48), "48 x 384 at 3 bits"),
    ("gptq", "transformers", target(EXPERT, "expert"), r"fused experts.*Set format.loader=vllm"),
    ("gptq", "transformers", target("lm_head"), "quantized lm_head.*format.loader=vllm"),
    ("awq", "vllm", target(bits=8), "scheme.bits=4"),
    ("awq", "vllm", target(rows=100), "32-bit words"),
    ("awq", "transformers", target(kind="conv1d"), "Conv1D"),
    ("compressed_tensors", "vllm", target(group_size=192), "scheme.group_size=128"),
    ("compressed_tensors", "vllm", target(group_size=96, columns=96), "scheme.group_size=32"),
    ("compressed_tensors", "vllm", target(grid="fp8", bits=8), "scheme.group_size=-1"),
    ("compressed_tensors", "vllm", target(grid="mxfp4"), "scheme.group_size=32"),
    ("compressed_tensors", "vllm", target(EXPERT, "expert", grid="fp8", bits=8), "fused experts"),
    ("compressed_tensors", "vllm", target(EXPERT, "expert", bits=3, group_size=-1), "size=auto"),
]


@pytest.mark.parametrize(("format_name", "loader", "refused", "message"), REFUSALS)
def test_refusals_name_the_nearest_valid_setting(format_name, loader, refused, message):
    with pytest.raises(QuantplanError, match=message):
        limits(format_name, loader).check([refused], [])


@pytest.mark.parametrize("loader", ["transformers", "vllm"])
@pytest.mark.parametrize("format_name", ["compressed_tensors", "gptq", "awq"])
class TestEveryFormat:
    def test_takes_the_default_and_leaves_its_codes_alone(self, format_name, loader):
        accepted = limits(format_name, loader)
        accepted.check([target()], [target("mlp.up_proj").name])
        for scheme in (Scheme(), Scheme(signed_scales=True, scale_dtype="float32")):
            assert accepted.fit(scheme) == scheme
        assert accepted.fit(Scheme(symmetric=False)).min_zero == (format_name == "gptq")

    def test_the_experts_of_a_block_need_one_scheme(self, format_name, loader):
        up, down = target(EXPERT, "expert"), target("mlp.experts.5.down_proj", "expert")
        for targets in ([up], [up, replace(down, scheme=Scheme(group_size=64))]):
            with pytest.raises(QuantplanError, match="that it fuses"):
                limits(format_name, loader).check(targets, [up.name, down.name])

    def test_siblings_need_one_scheme_only_where_they_are_fused(self, format_name, loader):
        fused = "model.layers.1.self_attn.q_proj+k_proj"
        q, k = (target(f"self_attn.{name}_proj", fused=fused) for name in "qk")
        accepted = limits(format_name, loader)
        assert accepted.first_fault([q, k]) is None
        assert (accepted.first_fault([q]) is None) == (loader == "transformers")
        mixed = accepted.first_fault([q, replace(k, scheme=Scheme(group_size=64))])
        assert ("that it fuses" in str(mixed)) == (loader == "vllm")


def test_a_runtime_may_stack_each_projection_of_the_experts_apart():
    accepted = Limits({"int": GridLimits((4, 8), None)}, whole_experts="projection")
    up, other_up = (target(f"mlp.experts.{n}.up_proj", "expert") for n in (0, 1))
    down = target("mlp.experts.0.down_proj", "expert", bits=8)
    assert accepted.first_fault([up, other_up, down]) is None
    assert "experts.1.up_proj: skipped" in accepted.first_fault([up, down], [other_up.name])[0]


def test_mixed_widths_only_where_the_loader_reads_them():
    mixed = [target(), target("self_attn.o_proj", bits=8)]
    limits("gptq", "vllm").check(mixed, [])
    with pytest.raises(QuantplanError, match=r"mixed widths.*format\.loader=vllm"):
        limits("gptq", "transformers").check(mixed, [])


def test_vllm_takes_experts_per_channel_at_the_widths_of_its_one_such_kernel():
    def accepted(targets):
        return limits("compressed_tensors", "vllm").first_fault(targets) is None

    widths = [b for b in range(2, 9) if accepted([target(EXPERT, "expert", bits=b, group_size=-1)])]
    assert widths == [4, 8]
    assert accepted([target(bits=3, group_size=-1), target(EXPERT, "expert", bits=3)])


def test_a_family_is_the_same_block_in_every_layer():
    glob = family(target(EXPERT, "expert"))
    assert fnmatchcase("model.layers.12.mlp.experts.7.down_proj", glob)
    assert not fnmatchcase("model.layers.12.mlp.shared_experts.down_proj", glob)


def test_unknown_format():
    with pytest.raises(QuantplanError, match="compressed_tensors, gptq, awq"):
        limits("zip", "vllm")
