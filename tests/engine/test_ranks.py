import signal

import pytest
from processes import two_ranks
from quantizing import Job, kl_from_source
from tiny import tiny_checkpoint, tiny_tokens

from quantplan.errors import QuantplanError
from quantplan.methods.registry import make_method


@pytest.mark.parametrize(("model_type", "method"), [("llama", "gptq"), ("mixtral", "drift")])
def test_two_ranks_are_as_faithful_as_one(tmp_path, model_type, method):
    folder, tokens = tiny_checkpoint(tmp_path / "model", model_type), tiny_tokens(32)
    assert two_ranks(folder, method, tmp_path / "two", tokens) == [0, 0]
    one = Job(folder, method).run(tmp_path / "one", tokens)
    two = Job(folder, method).run(tmp_path / "two", tokens)  # finished: this reads its records
    assert sum(r["tokens"] for r in two.values()) == sum(r["tokens"] for r in one.values())
    kl = {name: kl_from_source(model_type, tmp_path / name / "codes") for name in ("one", "two")}
    assert kl["two"] == pytest.approx(kl["one"], rel=0.05)


def test_a_dead_rank_ends_the_run(tmp_path):
    folder = tiny_checkpoint(tmp_path / "model")
    assert two_ranks(folder, "gptq", tmp_path, tiny_tokens(), doomed=1) == [1, -signal.SIGKILL]
    assert not (tmp_path / "codes").exists()


def test_methods_that_work_on_whole_layers_refuse_ranks():
    with pytest.raises(QuantplanError, match=r"awq .* engine\.ranks"):
        make_method("awq").require_ranks(2)
