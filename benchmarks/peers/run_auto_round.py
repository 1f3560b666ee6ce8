"""AutoRound with its default 200 steps."""

import torch
from auto_round import AutoRound
from job import read_job

job = read_job()
AutoRound(
    job.source,
    bits=job.bits,
    group_size=job.group_size,
    sym=True,
    dataset=[torch.tensor([window]) for window in job.windows],
    nsamples=len(job.windows),
    seqlen=len(job.windows[0]),
).quantize_and_save(job.out, format="auto_gptq")
