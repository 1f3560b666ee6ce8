"""Resume for each way of holding experts or state, with every method."""

import pytest
from architectures.test_contract import HARD
from contract import QUICK
from quantizing import Job, file_bytes
from tiny import tiny_checkpoint

from quantplan.engine.dispatch import Dispatcher
from quantplan.methods.registry import METHODS


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("model_type", HARD)
def test_a_run_stopped_in_its_last_layer_ends_the_same(tmp_path, monkeypatch, model_type, method):
    folder = tiny_checkpoint(tmp_path / "model", model_type)
    job = Job(folder, METHODS[method](**QUICK.get(method, {})))
    whole = job.run(tmp_path / "whole")
    last, solve, solved = job.targets[-1], Dispatcher.solve, []

    def watched(self, stack, *rest):
        solved.extend(target for targets in stack for target in targets)
        if last in solved and not resuming:
            raise KeyboardInterrupt
        return solve(self, stack, *rest)

    monkeypatch.setattr(Dispatcher, "solve", watched)
    resuming = False
    with pytest.raises(KeyboardInterrupt):
        job.run(tmp_path / "stopped")
    resuming = True
    solved.clear()
    # With less memory, as after a run that was killed for the lack of it.
    assert job.run(tmp_path / "stopped", budget=0) == whole
    assert last.layer > 0 and {target.layer for target in solved} == {last.layer}
    assert file_bytes(tmp_path / "stopped/codes") == file_bytes(tmp_path / "whole/codes")
