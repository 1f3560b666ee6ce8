"""Runs that are killed, run out of disk, or meet another run."""

import signal
from pathlib import Path

import pytest
from workspaces import interrupted


def finished_layers(workspace):
    """Each finished layer's files, known by what a second solve would change."""
    files = workspace.root.glob(".scratch/quantize-*/layers/*/*")
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in files}


def test_a_killed_run_goes_on_where_it_stopped_and_gives_the_same_bytes(empty, first_run):
    assert interrupted(empty, "os.killpg(0, signal.SIGKILL)").status == -signal.SIGKILL
    before = finished_layers(empty)
    assert {path.parent.name for path in before} == {"model.layers.0", "model.layers.1"}

    # Other calibration text starts afresh, and leaves the first run's work alone.
    empty.compose("calibration.seed=1").repro("quantize")
    (other,) = {path.parents[2] for path in finished_layers(empty).keys() - before.keys()}
    assert len(list(other.glob("layers/*"))) == 4
    assert other != next(iter(before)).parents[2]

    assert empty.compose().repro("quantize").stages == ["quantize"]
    assert before.items() <= finished_layers(empty).items()
    empty.repro()
    assert empty.checkpoint() == first_run[0].checkpoint()
    assert not any(path.exists() for path in before)


def test_a_second_run_is_turned_away_and_ctrl_c_keeps_the_finished_layers(finished):
    finished.compose("method.damping=0.02")
    second = "subprocess.run(['dvc', 'repro']); os.killpg(0, signal.SIGINT)"
    output = interrupted(finished, second).output
    assert "is busy" in output
    assert "error: Interrupted" in output
    assert len({path.parent for path in finished_layers(finished)}) >= 2


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_ends_with_a_remedy(finished):
    before = (finished.root / "params.yaml").read_bytes()
    (finished.root / ".params.yaml.new").symlink_to("/dev/full")
    output = finished.run("quantplan", "compose", "scheme.bits=3", fails=True).output
    assert output.startswith("error: The disk is full")
    assert (finished.root / "params.yaml").read_bytes() == before
