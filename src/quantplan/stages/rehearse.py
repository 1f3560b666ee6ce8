"""Export a tiny twin and give it to the loader: the last check before the heavy work."""

from quantplan import paths
from quantplan.artifacts import read_table, write_json
from quantplan.jobs.job import Job
from quantplan.runtimes.registry import limits
from quantplan.runtimes.rehearse import rehearse
from quantplan.stages.plan import definition_of, plan_of
from quantplan.targets import targets_from
from quantplan.transforms.rotated import RotatedModel


def run(job: Job) -> None:
    settings = job.settings
    trust = settings.model.trust_remote_code
    if settings.method.rotate:  # it refuses a model that it cannot keep exact
        RotatedModel(job.weights, plan_of(job), trust_remote_code=trust)
    owners, definition = read_table(job.path(paths.OWNERS)), definition_of(job)
    accepted = limits(settings.format.name, settings.format.loader)
    holding = accepted.holding(job.checkpoint, definition, owners, trust, settings.method.rotate)
    report = rehearse(
        job.weights,
        owners,
        targets_from(read_table(job.path(paths.TARGETS))),
        settings.format.name,
        settings.format.loader,
        trust,
        python=job.runtime_python,
        definition=definition,
    )
    report["usage"] += holding.notes
    write_json(job.path(paths.REHEARSAL), report)
    write_json(job.path(paths.CLEARED), {})
