"""A deep twin is rehearsed a few layers at a time."""

import pytest
from exports import Job
from tiny import tiny_checkpoint

from quantplan.runtimes import rehearse, stock


@pytest.mark.parametrize("faulty", [None, 3])
def test_every_layer_has_a_turn_in_the_stock_loader(tmp_path, monkeypatch, faulty):
    job = Job.of(tiny_checkpoint(tmp_path, num_hidden_layers=6))
    load, turns = stock._load, []

    def watched(*arguments):
        model, info = load(*arguments)
        turns.append([n for n, layer in enumerate(model.model.layers) if layer.state_dict()])
        if faulty in turns[-1]:
            model.model.layers[faulty].input_layernorm.weight.data.zero_()
        return model, info

    monkeypatch.setattr(stock, "_load", watched)
    monkeypatch.setattr(rehearse, "LAYERS_AT_ONCE", 2)
    report = rehearse.rehearse(job.weights, job.owners, job.targets, "compressed_tensors", "vllm")
    if faulty:
        assert "wrong values into model.layers.3.input_layernorm" in report["reason"]
    else:
        assert (report["status"], turns) == ("passed", [[0, 1, 2], [0, 3, 4], [0, 5]])
