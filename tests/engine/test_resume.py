import errno
import os
import signal

import pytest
from filelock import FileLock
from processes import exit_codes, killed_after_two_layers
from quantizing import Job, file_bytes
from tiny import tiny_checkpoint

from quantplan.engine import journal
from quantplan.engine.dispatch import Dispatcher
from quantplan.errors import QuantplanError
from quantplan.grids.store import CodeStore
from quantplan.methods.registry import METHODS


def watch_solves(monkeypatch, action):
    solve = Dispatcher._solve
    monkeypatch.setattr(
        Dispatcher,
        "_solve",
        lambda self, first, *rest: (action(first), solve(self, first, *rest))[1],
    )


def assert_resumes(job, tmp_path, monkeypatch, solved_again):
    solved = set()
    with monkeypatch.context() as patch:
        watch_solves(patch, lambda target: solved.add(target.layer))
        records = job.run(tmp_path / "stopped")
    assert solved == solved_again
    assert records == job.run(tmp_path / "whole")
    assert file_bytes(tmp_path / "stopped/codes") == file_bytes(tmp_path / "whole/codes")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_a_killed_run_solves_no_finished_layer_again(tmp_path, monkeypatch, model_type, method):
    folder = tiny_checkpoint(tmp_path / "model", model_type, num_hidden_layers=3)
    doomed = (killed_after_two_layers, folder, method, tmp_path / "stopped")
    assert exit_codes(doomed) == [-signal.SIGKILL]
    assert_resumes(Job(folder, method), tmp_path, monkeypatch, {2})


def test_an_interrupted_run_resumes(tmp_path, monkeypatch):
    def interrupt(target):
        if target.name == "model.layers.1.mlp.down_proj":
            raise KeyboardInterrupt

    job = Job(tiny_checkpoint(tmp_path / "model"), "drift")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        watch_solves(patch, interrupt)
        job.run(tmp_path / "stopped")
    assert_resumes(job, tmp_path, monkeypatch, {1})


def test_a_full_disk_loses_only_the_layer_in_hand(tmp_path, monkeypatch):
    def fill_up(path, codes, floats):
        if any(".layers.1." in name for name in codes):
            path.symlink_to("/dev/full")
            path.write_bytes(b"codes")
        write(path, codes, floats)

    job, write = Job(tiny_checkpoint(tmp_path / "model")), journal.write_codes
    with monkeypatch.context() as patch, pytest.raises(OSError) as failure:
        patch.setattr(journal, "write_codes", fill_up)
        job.run(tmp_path / "stopped")
    assert failure.value.errno == errno.ENOSPC
    assert not (tmp_path / "stopped/codes").exists()
    assert_resumes(job, tmp_path, monkeypatch, {1})


def test_deleted_outputs_come_back_without_solving(tmp_path, monkeypatch):
    job = Job(tiny_checkpoint(tmp_path / "model"))
    job.run(tmp_path / "stopped")
    for path in (tmp_path / "stopped/codes").iterdir():
        path.unlink()
    assert_resumes(job, tmp_path, monkeypatch, set())


def test_an_edit_to_the_outputs_does_not_reach_the_journal(tmp_path, monkeypatch):
    job = Job(tiny_checkpoint(tmp_path / "model"))
    job.run(tmp_path / "stopped")
    for path in (tmp_path / "stopped/codes").iterdir():
        with path.open("r+b") as file:
            file.seek(-100, os.SEEK_END)
            file.write(bytes(100))
    assert_resumes(job, tmp_path, monkeypatch, set())


def test_two_runs_cannot_share_a_scratch_folder(tmp_path):
    job = Job(tiny_checkpoint(tmp_path / "model"))
    with FileLock(tmp_path / "scratch/lock"), pytest.raises(QuantplanError, match="Another run"):
        job.run(tmp_path)


@pytest.mark.parametrize("rotate", [False, True])
def test_changed_experts_that_stay_floats_keep_their_keys_and_resume(tmp_path, monkeypatch, rotate):
    def interrupt(target):
        if target.layer == 1:
            raise KeyboardInterrupt

    folder = tiny_checkpoint(tmp_path / "model", "qwen2_moe", mlp_only_layers=[])
    rules = [{"match": "*.mlp.experts.*", "skip": True}]
    job = Job(folder, METHODS["awq"](rotate=rotate), rules=rules)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        watch_solves(patch, interrupt)
        job.run(tmp_path / "stopped")
    assert_resumes(job, tmp_path, monkeypatch, {1})
    changed = {key for key in CodeStore(tmp_path / "whole/codes").float_keys if ".experts." in key}
    assert changed and changed <= job.weights.entries.keys()
