"""Prove the plan's shared inputs on a tiny twin of the model."""

from quantplan import paths
from quantplan.artifacts import write_json
from quantplan.audit.shared_inputs import prove_shared_inputs
from quantplan.jobs.job import Job
from quantplan.model.shell import load_config
from quantplan.stages.plan import definition_of, tree_method


def run(job: Job) -> None:
    trust = job.settings.model.trust_remote_code
    config = load_config(job.checkpoint.folder(), trust)
    report = prove_shared_inputs(config, definition_of(job), tree_method(job), trust)
    write_json(job.path(paths.SHARED_INPUTS), report)
