"""What every format and every runtime must do. A new one is tested by being registered."""

import json
import subprocess
import sys

import pytest
import torch
from compressed_tensors.quantization import QuantizationConfig
from exports import Job
from tiny import save, tiny_model

from quantplan.audit.owners import map_owners
from quantplan.audit.rules import SchemeRequest
from quantplan.audit.validate import validate
from quantplan.checkpoint.weights import open_weights
from quantplan.errors import QuantplanError
from quantplan.formats.read import open_quantized
from quantplan.formats.registry import FORMATS
from quantplan.grids.scheme import Scheme
from quantplan.model.loader import load_whole
from quantplan.plan.registry import load_definitions
from quantplan.runtimes.registry import RUNTIMES, limits, runtimes_of, versions
from quantplan.runtimes.rehearse import rehearse
from quantplan.runtimes.reload import reload

GRIDS = [
    (name, grid)
    for name in FORMATS
    for grid in dict.fromkeys(g for r in runtimes_of(name) for g in r.accepts[name].grids)
]
PAIRS = [(name, format_name) for name in RUNTIMES for format_name in RUNTIMES[name].accepts]


class Subject:
    """One layer of Llama, wide enough for blocks of 256."""

    def __init__(self, folder):
        sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
        self.model = tiny_model(num_hidden_layers=1, **sizes)
        self.weights = open_weights(save(self.model, folder))
        self.definition = load_definitions().for_config(self.weights.checkpoint.config)
        self.owners = map_owners(self.weights, self.definition.decoder_prefixes)

    def job(self, format_name, loader=None, grid=None):
        accepted = limits(format_name, loader)
        request = SchemeRequest(grid=grid or next(iter(accepted.grids)))
        tables, config = (self.weights.manifest, self.owners), self.weights.checkpoint.config
        targets, _ = validate(*tables, self.definition, None, request, accepted, config)
        return Job(self.weights, self.owners, targets)


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    return Subject(tmp_path_factory.mktemp("source"))


def test_the_two_registries_name_the_same_formats():
    assert {format_name for _, format_name in PAIRS} == FORMATS.keys()


@pytest.mark.parametrize(("format_name", "grid"), GRIDS)
def test_a_format_opens_what_it_wrote(tmp_path, subject, format_name, grid):
    job, outs = subject.job(format_name, grid=grid), [tmp_path / "a", tmp_path / "b"]
    ledger, _ = (job.export(out, format_name, definition=subject.definition) for out in outs)
    first, second = ({path.name: path.read_bytes() for path in out.iterdir()} for out in outs)
    assert first == second
    assert not [name for name, data in first.items() if str(tmp_path.parent).encode() in data]
    assert sorted(ledger["key"].to_pylist()) == sorted(subject.weights.stored)
    assert all(row["written"] for row in ledger.to_pylist())

    assert [name for name, known in FORMATS.items() if known.recognizes(outs[0])] == [format_name]
    assert not FORMATS[format_name].recognizes(subject.weights.checkpoint.folder())
    opened = open_quantized(outs[0], source=subject.weights, definition=subject.definition)
    torch.testing.assert_close(
        load_whole(opened, dtype=torch.float32).state_dict(),
        job.dequantized(subject.model).state_dict(),
        rtol=0,
        atol=0,
    )
    assert FORMATS[format_name].usage({target.scheme for target in job.targets})


@pytest.mark.parametrize(("loader", "format_name"), PAIRS)
def test_a_runtime_has_passed_only_if_it_ran(tmp_path, monkeypatch, subject, loader, format_name):
    runtime, job, trials = RUNTIMES[loader], subject.job(format_name, loader), []
    run = runtime.run
    monkeypatch.setattr(runtime, "run", lambda trial: trials.append(trial) or run(trial))
    known = {"definition": subject.definition}
    rehearsal = rehearse(job.weights, job.owners, job.targets, format_name, loader, **known)
    job.export(tmp_path / "out", format_name, layout=rehearsal["layout"], **known)
    prefixes = subject.definition.decoder_prefixes
    reloaded = reload(tmp_path / "out", loader, prefixes, source=job.weights, **known)

    why_not = runtime.unavailable(format_name, None)
    assert len(trials) == (0 if why_not else 2)
    for report in (rehearsal, reloaded):
        assert report["status"] == ("not tried" if why_not else "passed")
        assert (report["loader"], report["loaders"][loader]) == (loader, report["status"])
        assert (report["checked_by"] == loader) == (not why_not)
        assert (why_not or "expected logits") in report["reason"]
        assert report["versions"].items() <= versions(format_name, loader, None).items()
        assert str(tmp_path.parent) not in json.dumps(report)


def test_rules_and_versions_need_neither_torch_nor_the_engines():
    code = (
        "import sys; from quantplan.runtimes.registry import limits, versions\n"
        f"for loader, name in {PAIRS}: limits(name, loader), versions(name, loader, None)\n"
        "sys.exit(' '.join({'torch', 'transformers', 'vllm'} & sys.modules.keys()) or None)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("format_name", ["gptq", "awq"])
def test_a_grid_that_a_format_cannot_pack_is_refused(tmp_path, subject, format_name):
    with pytest.raises(QuantplanError, match="cannot hold nvfp4"):
        subject.job("compressed_tensors", grid="nvfp4").export(tmp_path / "out", format_name)
    assert not (tmp_path / "out").exists()


def quantization_config(job, out, format_name):
    job.export(out, format_name)
    return json.loads((out / "config.json").read_text())["quantization_config"]


def test_compressed_tensors_own_class_takes_a_config_of_mixed_grids(tmp_path, subject):
    grids = {"q_proj": "fp8", "k_proj": "nvfp4", "v_proj": "mxfp4"}
    rules = {name: vars(Scheme.of(grid)) for name, grid in grids.items()}
    job = Job.of(subject.weights.checkpoint.folder(), rules=rules | {"up": {"symmetric": False}})
    written = quantization_config(job, tmp_path / "out", "compressed_tensors")
    config = QuantizationConfig.model_validate(written)
    found = {
        name.rpartition(".")[2]: (group.format, group.weights.num_bits, group.weights.symmetric)
        for group in config.config_groups.values()
        for name in group.targets
    }
    assert config.format == "mixed-precision"
    assert found == {
        "q_proj": ("float-quantized", 8, True),
        "k_proj": ("nvfp4-pack-quantized", 4, True),
        "v_proj": ("mxfp4-pack-quantized", 4, True),
        "up_proj": ("pack-quantized", 4, False),
        **dict.fromkeys(("o_proj", "gate_proj", "down_proj"), ("pack-quantized", 4, True)),
    }


@pytest.mark.parametrize("grid", limits("compressed_tensors").grids)
def test_compressed_tensors_own_class_takes_each_grids_config(tmp_path, subject, grid):
    job = subject.job("compressed_tensors", grid=grid)
    written = quantization_config(job, tmp_path / "out", "compressed_tensors")
    (group,) = QuantizationConfig.model_validate(written).config_groups.values()
    assert (group.format, group.weights.num_bits) == (written["format"], job.targets[0].scheme.bits)


def test_gptq_rules_say_whether_they_are_symmetric(tmp_path, subject):
    rules = {"down_proj": {"symmetric": False, "min_zero": 1}}
    job = Job.of(subject.weights.checkpoint.folder(), rules=rules)
    written = quantization_config(job, tmp_path / "out", "gptq")
    changed = [new for rule, new in written["dynamic"].items() if rule.startswith("+:")]
    assert written["sym"] and changed == [{"bits": 4, "group_size": 32, "sym": False}]


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("symmetric", [True, False])
def test_the_card_gets_the_least_version_of_compressed_tensors(bits, symmetric):
    schemes = {Scheme(), Scheme(bits=bits, symmetric=symmetric)}
    text = " ".join(FORMATS["compressed_tensors"].usage(schemes))
    assert ("0.18 or later" in text) == (bits in (3, 5, 6, 7))
    assert ("0.21 or later" in text) == (not symmetric)
