"""llm-compressor with its defaults, but for the grid."""

import torch
from datasets import Dataset
from job import fast_dtype, read_job
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform import AWQModifier
from llmcompressor.pipelines.cache import IntermediatesCache
from transformers import AutoModelForCausalLM, AutoTokenizer

if not torch.accelerator.is_available():  # its AWQ pins memory, which fails without one
    IntermediatesCache.pin_memory = lambda *_: None

job = read_job()
weights = {"num_bits": job.bits, "type": "int", "symmetric": True}
weights |= {"strategy": "group", "group_size": job.group_size}
if job.variant == "gptq-search":
    weights["observer"] = "mse"
scheme = {
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    "ignore": ["lm_head", "re:.*router.*"],
}
if job.variant.startswith("gptq"):
    recipe = [GPTQModifier(**scheme)]
else:
    recipe = [AWQModifier()] if job.variant == "awq" else []
    recipe.append(QuantizationModifier(**scheme))

masks = [[1] * len(window) for window in job.windows]
model = oneshot(
    model=AutoModelForCausalLM.from_pretrained(job.source, dtype=fast_dtype()),
    processor=AutoTokenizer.from_pretrained(job.source),
    dataset=Dataset.from_dict({"input_ids": job.windows, "attention_mask": masks}),
    recipe=recipe,
    max_seq_length=len(job.windows[0]),
    num_calibration_samples=len(job.windows),
)
model.save_pretrained(job.out, save_compressed=True)
