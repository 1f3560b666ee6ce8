"""Refuse what is plainly wrong, and stamp everything that the other stages will read."""

from quantplan.artifacts import write_json
from quantplan.jobs.graph import stages
from quantplan.jobs.job import Job
from quantplan.jobs.stamps import make_stamp


def run(job: Job) -> None:
    job.settings.check()
    for path in stages()["survey"].outputs:
        write_json(job.path(path), make_stamp(path.stem, job))
    print("Device:", *job.stamp("device").values())
