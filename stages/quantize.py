"""Solve every target, going on from the layers that an interrupted run finished."""

import os

from quantplan import paths
from quantplan.artifacts import read_json, read_table, write_table
from quantplan.audit.shared_inputs import verified_groups
from quantplan.data.tokens import read_tokens
from quantplan.engine.quantize import quantize
from quantplan.methods.registry import make_method
from quantplan.pipeline.context import device, pinned_weights
from quantplan.pipeline.launch import is_rank, launch_ranks
from quantplan.pipeline.scratch import scratch_folder
from quantplan.plan.registry import load_definitions
from quantplan.settings import Settings
from quantplan.targets import targets_from


def main(settings: Settings) -> None:
    if settings.engine.processes > 1 and not is_rank():
        launch_ranks("quantize", settings.engine, device())
        return
    weights = pinned_weights(settings.model)
    definition = load_definitions(paths.DEFINITIONS).for_config(weights.checkpoint.config)
    method = make_method(**settings.method)
    modules = quantize(
        weights,
        targets_from(read_table(paths.TARGETS)),
        definition.effective(method.name),
        verified_groups(read_json(paths.SHARED_INPUTS)),
        method,
        read_tokens(paths.CALIBRATION),
        paths.CODES,
        scratch=scratch_folder("quantize"),
        device=device(),
        trust_remote_code=settings.model.trust_remote_code,
        budget=settings.engine.budget,
        batch_tokens=settings.engine.batch_tokens,
    )
    if not is_rank() or os.environ["RANK"] == "0":
        write_table(paths.MODULES, modules)
