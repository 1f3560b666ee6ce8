"""Run the source model on the evaluation windows, once for every method and scheme."""

from quantplan import paths
from quantplan.data.tokens import read_tokens
from quantplan.evaluation.reference import write_reference
from quantplan.pipeline.context import device, pinned_weights
from quantplan.settings import Settings


def main(settings: Settings) -> None:
    write_reference(
        pinned_weights(settings.model),
        read_tokens(paths.EVALUATION),
        paths.REFERENCE,
        device(),
        settings.model.trust_remote_code,
        settings.engine.budget,
    )
