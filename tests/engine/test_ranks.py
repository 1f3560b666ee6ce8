import multiprocessing
import os
import signal
import socket

import pytest
from quantizing import Job, kl_from_source
from tiny import tiny_checkpoint, tiny_tokens

from quantplan.engine.solver import Solver


def run_ranks(work):
    """Exit codes of two gloo ranks on loopback, with the variables that torchrun sets."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def rank(index):
        os.environ.update(RANK=str(index), LOCAL_RANK=str(index), WORLD_SIZE="2")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        os.environ.update(TORCHELASTIC_RUN_ID="test", GLOO_SOCKET_IFNAME="lo")
        work(index)

    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=rank, args=(i,), daemon=True) for i in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
    return [process.exitcode for process in processes]


@pytest.mark.parametrize(("model_type", "method"), [("llama", "gptq"), ("mixtral", "drift")])
def test_two_ranks_are_as_faithful_as_one(tmp_path, model_type, method):
    job, tokens = Job(tiny_checkpoint(tmp_path / "model", model_type), method), tiny_tokens(32)
    assert run_ranks(lambda _: job.run(tmp_path / "two", tokens)) == [0, 0]
    one = job.run(tmp_path / "one", tokens)
    two = job.run(tmp_path / "two", tokens)  # finished, so this only reads its records
    first_layer = [name for name in one if ".layers.0." in name]
    assert [two[name]["tokens"] for name in first_layer] == [
        one[name]["tokens"] for name in first_layer
    ]
    assert kl_from_source(model_type, tmp_path / "two/codes") == pytest.approx(
        kl_from_source(model_type, tmp_path / "one/codes"), rel=0.05
    )


def test_a_dead_rank_ends_the_run(tmp_path):
    job = Job(tiny_checkpoint(tmp_path / "model"))

    def work(index):
        if index == 1:
            Solver.solve = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        job.run(tmp_path)

    assert run_ranks(work) == [1, -signal.SIGKILL]
    assert not (tmp_path / "codes").exists()
