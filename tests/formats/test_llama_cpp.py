"""llama.cpp as a runtime: what a rehearsal and a reload prove with it, and say without it."""

import signal
import stat
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import psutil
import pytest
import torch
from exports import Job
from tiny import save, tiny_model, tiny_tokens

from quantplan.errors import QuantplanError, TransientError
from quantplan.formats.gguf import rope, transforms, vocabulary
from quantplan.grids.scheme import Scheme
from quantplan.grids.spec import GGUF_TYPES
from quantplan.model.rotary import scaled_frequencies
from quantplan.plan.registry import load_definitions
from quantplan.runtimes import llama_cpp
from quantplan.runtimes import llama_cpp_programs as programs
from quantplan.runtimes.base import LoadFailure
from quantplan.runtimes.registry import limits, versions
from quantplan.runtimes.rehearse import rehearse
from quantplan.runtimes.reload import reload

PREFIXES = ["model.layers"]


class Case:
    def __init__(self, folder, model_type="llama", grid="q4_0", **overrides):
        self.out = folder / "out"
        self.job = Job.of(save(tiny_model(model_type, **overrides), folder / "in"), Scheme.of(grid))
        self.definition = load_definitions().for_type(model_type)

    def rehearse(self):
        job = self.job
        return rehearse(
            job.weights, job.owners, job.targets, "gguf", None, definition=self.definition
        )

    def export(self):
        self.job.export(self.out, "gguf", definition=self.definition)
        return self.out / "model.gguf"

    def reload(self):
        self.export()
        return reload(self.out, None, PREFIXES, source=self.job.weights, definition=self.definition)


def test_only_the_experts_of_one_projection_share_a_type(tmp_path):
    targets, rules = Case(tmp_path, "mixtral").job.targets, limits("gguf")

    def retyped(part, grid="q8_0"):
        return [replace(t, scheme=Scheme.of(grid)) if part in t.name else t for t in targets]

    assert rules.loader == "llama_cpp"
    for grid in GGUF_TYPES:
        rules.check(retyped("k_proj", grid))
    rules.check(retyped("gate_proj"))
    with pytest.raises(QuantplanError, match="different schemes in matrices that it fuses"):
        rules.check(retyped("experts.3.gate_proj"))
    with pytest.raises(QuantplanError, match="cannot take nvfp4 weights"):
        rules.check(retyped("k_proj", "nvfp4"))


@pytest.mark.llama_cpp
@pytest.mark.parametrize(("model_type", "vocabulary_size"), [("llama", 2000), ("mixtral", 256)])
def test_a_rehearsal_and_a_reload_run_it(model_type, vocabulary_size, tmp_path):
    case = Case(tmp_path, model_type, vocab_size=vocabulary_size)
    for report in (case.rehearse(), case.reload()):
        assert (report["status"], report["checked_by"]) == ("passed", "llama_cpp")
        assert report["versions"] == {"llama.cpp": programs.version()}
        assert report["unrounded_logit_error"] < 1e-4 < report["logit_error"] < 0.1
        assert report["reason"].endswith("those of tokenizer.json on the texts tried")


@pytest.mark.llama_cpp
def test_a_wrong_order_of_rows_fails_though_our_reader_undoes_it(tmp_path, monkeypatch):
    monkeypatch.setitem(transforms.TRANSFORMS, "pair_rows", transforms.Transform(lambda t, _: t))
    case = Case(tmp_path, vocab_size=2000)
    for check in (case.rehearse, case.reload):
        with pytest.raises(QuantplanError, match="gives other logits"):
            check()


@pytest.mark.llama_cpp
def test_every_type_runs_in_it(tmp_path):
    case = Case(tmp_path, hidden_size=256, intermediate_size=256, head_dim=64)
    targets = case.job.targets
    assert len(targets) >= len(GGUF_TYPES)
    retyped = zip(targets, cycle(GGUF_TYPES), strict=False)
    case.job = replace(case.job, targets=[replace(t, scheme=Scheme.of(g)) for t, g in retyped])
    assert case.reload()["unrounded_logit_error"] < 1e-4


@pytest.mark.llama_cpp
def test_a_rehearsal_sees_a_lost_table_of_rope_factors(tmp_path, monkeypatch):
    scaling = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
    scaling |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    case = Case(tmp_path, rope_parameters=scaling, max_position_embeddings=65536)
    assert case.rehearse()["status"] == "passed"

    def unscaled(config, kind, layer_type):
        half = len(scaled_frequencies(config, kind, layer_type)[0])
        return 5e5 ** -(torch.arange(half) / half), 1.0

    monkeypatch.setattr(rope, "scaled_frequencies", unscaled)
    with pytest.raises(QuantplanError, match="gives other logits"):
        case.rehearse()


@pytest.mark.llama_cpp
def test_a_large_file_is_judged_by_its_likeliest_tokens_as_it_is(tmp_path, monkeypatch):
    monkeypatch.setattr(llama_cpp, "SMALL", 0)
    case = Case(tmp_path, vocab_size=2000, hidden_size=256, head_dim=64)
    assert "unrounded_logit_error" not in case.reload()
    with monkeypatch.context() as strict:  # as if rounding had moved them too far
        strict.setattr(llama_cpp.LlamaCpp, "tolerance", 1e-3)
        case.out = tmp_path / "noisy"
        report = case.reload()
        assert report["unrounded_logit_error"] < report["logit_error"] / 4
    monkeypatch.setitem(transforms.TRANSFORMS, "pair_rows", transforms.Transform(lambda t, _: t))
    case.out = tmp_path / "wrong"
    with pytest.raises(QuantplanError, match="gives other logits"):
        case.reload()


@pytest.mark.llama_cpp
def test_wrong_token_ids_fail(tmp_path, monkeypatch):
    write = vocabulary.Vocabulary.write

    def swapped(self, writer):
        write(
            replace(self, tokens=self.tokens | {70: self.tokens[71], 71: self.tokens[70]}), writer
        )

    monkeypatch.setattr(vocabulary.Vocabulary, "write", swapped)
    case = Case(tmp_path)
    for check in (case.rehearse, case.reload):
        with pytest.raises(QuantplanError, match="splits plain English into other tokens"):
            check()


def test_without_it_the_reports_say_so(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(programs, "ENGINE", tmp_path)
    assert versions("gguf", None, None) == {"llama.cpp": None}
    case = Case(tmp_path)
    for report in (case.rehearse(), case.reload()):
        assert (report["status"], report["checked_by"]) == ("not tried", None)
        assert report["reason"].startswith(
            "llama_cpp was not run: llama.cpp is not installed. In its place, the gguf package "
            "found every tensor"
        )


@pytest.mark.llama_cpp
def test_the_server_is_private_and_its_end_is_told_from_a_bad_file(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_API_KEY", "a default of the user's")
    file, tokens = Case(tmp_path).export(), tiny_tokens(1, 2).numpy()

    def servers():
        return [p for p in psutil.Process().children() if p.name() == "llama-server"]

    with pytest.raises(TransientError, match="killed"), programs.serve(file) as server:
        assert server.post("/tokenize", content="a")["tokens"]
        [process] = servers()
        assert process.net_connections("inet") == []
        socket = process.cmdline()[process.cmdline().index("--host") + 1]
        assert stat.S_IMODE(Path(socket).parent.stat().st_mode) == 0o700
        process.send_signal(signal.SIGKILL)
        server.get("/health")
    programs.log_probs(file, tokens)
    assert servers() == []

    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(LoadFailure, match=r"stops with status 1 .*not within the file bounds"):
        programs.log_probs(file, tokens)
