"""Solve every target, going on from the layers that an interrupted run finished."""

from dataclasses import replace
from functools import partial

import quantplan.methods.registry  # noqa: F401 (puts every method's code into this stage's stamp)
from quantplan import paths
from quantplan.artifacts import read_json, read_table, write_table
from quantplan.audit.shared_inputs import verified_groups
from quantplan.data.stored import read_tokens
from quantplan.engine.quantize import quantize
from quantplan.engine.ranks import ALONE, Ranks, joined_ranks
from quantplan.errors import QuantplanError
from quantplan.jobs.devices import gpus
from quantplan.jobs.job import Job
from quantplan.jobs.launch import launch
from quantplan.jobs.scratch import journal_folder
from quantplan.stages.plan import plan_of
from quantplan.targets import targets_from


def run(job: Job) -> None:
    ranks, nodes = job.settings.engine.ranks, job.settings.engine.nodes
    if ranks * nodes == 1:
        _solve(job, ALONE)
        return
    if job.device == "cuda" and ranks > (found := len(gpus())):
        raise QuantplanError(f"engine.ranks is {ranks}, but there are {found} GPUs. Lower it.")
    # A copy, since a job that has opened its weights does not pickle.
    launch(partial(_solve_as_rank, replace(job)), ranks, nodes, job.rendezvous)


def _solve_as_rank(job: Job) -> None:
    with joined_ranks(job.device) as ranks:
        _solve(job, ranks)


def _solve(job: Job, ranks: Ranks) -> None:
    settings = job.settings
    modules = quantize(
        job.weights,
        targets_from(read_table(job.path(paths.TARGETS))),
        plan_of(job),
        verified_groups(read_json(job.path(paths.SHARED_INPUTS))),
        settings.method,
        read_tokens(job.path(paths.CALIBRATION)),
        job.path(paths.CODES),
        scratch=journal_folder(job),
        device=job.device,
        trust_remote_code=settings.model.trust_remote_code,
        budget=job.activation_budget,
        batch_tokens=settings.engine.batch_tokens,
        ranks=ranks,
    )
    if ranks.index == 0:
        write_table(job.path(paths.MODULES), modules)
