"""A tiny real model's layers, as the engine hands them to a method."""

import torch
from quantizing import Job
from tiny import save

from quantplan.stream.layer import Layer
from quantplan.stream.passes import Stop
from quantplan.stream.sensitivity import Sensitivity


def layers_of(model, folder, batches, original=None, **scheme):
    """`original` is the model whose activations stand for the unquantized stream."""
    job = Job(save(model, folder), "rtn", **scheme)
    names = dict.fromkeys(t.name.removesuffix(f".{t.path}") for t in job.targets)
    ours, theirs = (_entries(m, names, batches) for m in (model, original or model))
    return [
        Layer(
            name,
            model.get_submodule(name),
            job.plan.module_plan,
            [t for t in job.targets if t.name.startswith(f"{name}.")],
            seed,
            torch.device("cpu"),
            ours[name],
            theirs[name],
            {name: Sensitivity(torch.eye(model.config.hidden_size)[None], torch.ones(1, 1))},
        )
        for seed, name in enumerate(names)
    ]


def _entries(model, names, batches):
    entries = {name: [] for name in names}
    hooks = [
        model.get_submodule(name).register_forward_pre_hook(
            lambda _, args, kwargs, name=name: entries[name].append(Stop(name, args, kwargs)),
            with_kwargs=True,
        )
        for name in names
    ]
    for batch in batches:
        logits(model, batch)
    for hook in hooks:
        hook.remove()
    return entries


@torch.no_grad()
def logits(model, tokens):
    return model(tokens, use_cache=False).logits.float()


def kl(expected, got):
    p, q = expected.log_softmax(-1), got.log_softmax(-1)
    return (p.exp() * (p - q)).sum(-1).mean().item()


def snapshot(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}
