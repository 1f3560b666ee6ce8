"""Solve every target, going on from the layers that an interrupted run finished."""

from quantplan import paths
from quantplan.artifacts import read_json, read_table, write_table
from quantplan.audit.shared_inputs import verified_groups
from quantplan.data.tokens import read_tokens
from quantplan.engine.quantize import quantize
from quantplan.job import Job
from quantplan.scratch import journal_folder
from quantplan.stages.plan import plan_of
from quantplan.targets import targets_from


def run(job: Job) -> None:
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
    )
    write_table(job.path(paths.MODULES), modules)
