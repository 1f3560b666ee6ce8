"""GPTQModel with its defaults, or with its two stronger settings: GPTAQ and searched ranges."""

import os

from job import fast_dtype, read_job

os.environ.setdefault("GPTQMODEL_CPU_WORKERS", str(os.cpu_count()))

from gptqmodel import GPTQModel, QuantizeConfig
from gptqmodel.quantization.config import GPTAQConfig

job = read_job()
stronger = {"gptaq": GPTAQConfig(), "mse": 2.4} if job.variant == "gptaq-search" else {}
config = QuantizeConfig(bits=job.bits, group_size=job.group_size, sym=True, **stronger)
model = GPTQModel.load(job.source, config, dtype=fast_dtype())
model.quantize([{"input_ids": w, "attention_mask": [1] * len(w)} for w in job.windows])
model.save(job.out)
