"""Run the source model on the evaluation windows, once for every method and scheme."""

from quantplan.artifacts import read_table
from quantplan.checkpoint.weights import Weights
from quantplan.data.tokens import read_tokens
from quantplan.evaluation.reference import write_reference
from quantplan.pipeline import paths
from quantplan.pipeline.context import device, pinned_checkpoint
from quantplan.pipeline.settings import Settings


def main(settings: Settings) -> None:
    write_reference(
        Weights(pinned_checkpoint(settings.model), read_table(paths.MANIFEST)),
        read_tokens(paths.EVALUATION),
        paths.REFERENCE,
        device(),
        settings.model.trust_remote_code,
        settings.engine.budget,
    )
