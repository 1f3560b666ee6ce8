"""The walk back, against one backward pass through the whole real model."""

import pytest
import torch
from methods.layers import layers_of
from quantizing import Job, file_bytes
from tiny import save, tiny_checkpoint, tiny_model, tiny_tokens

from quantplan.engine import backward
from quantplan.engine.backward import read_sensitivities, surprise
from quantplan.engine.ranks import Ranks
from quantplan.methods.registry import METHODS
from quantplan.solvers import gradients
from quantplan.transforms.scaling import rescale


def whole_model(model, tokens, names):
    """By module, each token's gradient [T, N], with one window to a batch."""
    found, outputs = {name: [] for name in names}, {}
    for name in names:
        hook = lambda _, __, output, name=name: outputs.update({name: output})  # noqa: E731
        model.get_submodule(name).register_forward_hook(hook)
    for window in tokens.split(1):
        logits = model.requires_grad_()(window, use_cache=False).logits
        each = torch.autograd.grad(
            logits, [outputs[n] for n in names], surprise(logits.data, window)
        )
        for name, gradient in zip(names, each, strict=True):
            found[name].append(gradient[0].double())
    return {name: torch.cat(parts) for name, parts in found.items()}


def assert_describes(sensitivity, g):
    sizes = g.norm(dim=1)
    panels = (g / sizes.clamp(min=1e-30).sqrt()[:, None]).chunk(len(sensitivity.curvature), 1)
    expected = torch.stack([panel.T @ panel for panel in panels])
    got = sensitivity.curvature.double()
    assert (got / got.norm() - expected / expected.norm()).norm() < 1e-3
    assert sensitivity.tokens.flatten() == pytest.approx(sizes / sizes.mean(), abs=1e-3)


# Experts, a cap on the logits, Conv1D, and panels narrower than a module.
@pytest.mark.parametrize("model_type", ["mixtral", "gemma2", "gpt2"])
def test_sensitivities_are_those_of_the_whole_model(tmp_path, monkeypatch, model_type):
    monkeypatch.setattr(gradients, "PANEL", 48)
    model, tokens = tiny_model(model_type), tiny_tokens(3)
    job = Job(save(model, tmp_path / "model"), METHODS["tuned"](steps=0))
    job.run(tmp_path, tokens, budget=0)
    dense = {t.name: t.name.removesuffix(f".{t.path}") for t in job.targets if t.expert is None}
    dense |= {layer: layer for layer in dense.values()}
    for name, g in whole_model(model, tokens, list(dense)).items():
        found = read_sensitivities(tmp_path / "scratch/sensitivities", dense[name], "cpu", Ranks())
        assert_describes(found[name], g)


def test_the_draws_give_the_curvature_of_the_kl():
    logits = torch.tensor([1.0, 0, -1, 2]).expand(1, 40_000, 4).contiguous()
    g, p = surprise(logits, torch.zeros(1))[0], logits[0, 0].softmax(0)
    torch.testing.assert_close(g.T @ g / len(g), p.diag() - p.outer(p), atol=0.005, rtol=0)


def test_sensitivities_follow_a_rescaling(tmp_path):
    model, tokens = tiny_model(), tiny_tokens(3)
    layer = layers_of(model, tmp_path, [tokens])[0]
    names = [f"{layer.name}.self_attn.v_proj", f"{layer.name}.mlp.up_proj"]
    before = whole_model(tiny_model(), tokens, names)
    for name, g in before.items():
        curvature = (g.T / g.norm(dim=1).clamp(min=1e-30)) @ g
        layer.sensitivities[name] = layer.sensitivities[layer.name]._replace(
            curvature=curvature[None].float()
        )
    with torch.no_grad():
        rescale(layer, lambda c: c.fold.pool(torch.linspace(0.5, 2, c.w.shape[1])))
    for name, g in whole_model(model, tokens, names).items():
        expected = (g.T / before[name].norm(dim=1).clamp(min=1e-30)) @ g
        assert (layer.sensitivities[name].curvature[0] - expected).norm() < 1e-3 * expected.norm()


def test_a_walk_back_that_was_stopped_starts_again(tmp_path, monkeypatch):
    job = Job(tiny_checkpoint(tmp_path / "model"), METHODS["tuned"](steps=0))
    job.run(tmp_path / "whole", tiny_tokens(2))
    save_file = backward.save_file

    def stop(*args):
        save_file(*args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(backward, "save_file", stop)
        job.run(tmp_path / "stopped", tiny_tokens(2))
    job.run(tmp_path / "stopped", tiny_tokens(2))
    assert file_bytes(tmp_path / "stopped/codes") == file_bytes(tmp_path / "whole/codes")
