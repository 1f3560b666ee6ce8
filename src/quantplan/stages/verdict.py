"""Print the results, and fail above the limit on KL. Last, so that all else stays cached."""

from quantplan import paths
from quantplan.artifacts import read_json
from quantplan.jobs.job import Job
from quantplan.review.gate import require_within_limit
from quantplan.review.summary import print_summary


def run(job: Job) -> None:
    print_summary(job)
    require_within_limit(read_json(job.path(paths.METRICS)), job.settings.evaluation.max_kl)
