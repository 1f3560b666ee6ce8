"""What a rank does in a test. It is kept apart, where a new process can import it."""

import os
from dataclasses import replace

import torch
from methods.layers import layers_of
from methods.test_distill import SCHEMES, rounded
from processes import die
from quantizing import Job
from tiny import tiny_model, tiny_tokens

from quantplan.engine.ranks import joined_ranks
from quantplan.engine.solver import Solver
from quantplan.methods.distill import distill_scales
from quantplan.solvers import gradients


def run(folder, method, work, tokens):
    return Job(folder, method).run(work, tokens)


def run_until_layer(layer, *job):
    """The second rank dies on reaching it."""
    solve = Solver.solve
    if os.environ["RANK"] == "1":
        Solver.solve = lambda self, stack, *rest: (
            die() if stack[0][0].layer == layer else solve(self, stack, *rest)
        )
    run(*job)


def run_in_narrow_panels(*job):
    gradients.PANEL = 32
    run(*job)


@torch.no_grad()
def train_a_share(folder):
    index = int(os.environ["RANK"])
    layer = layers_of(tiny_model(), folder / str(index), tiny_tokens(16, seed=index).split(2))[0]
    start = rounded(layer, SCHEMES["int4"], spoil=0.3)
    with joined_ranks("cpu") as ranks:
        tuned = distill_scales(replace(layer, pooled=ranks.sum), start, 8, 0.05)
    assert tuned is not start
    torch.save({name: c.scales for name, c in tuned.items()}, folder / f"{index}.pt")
