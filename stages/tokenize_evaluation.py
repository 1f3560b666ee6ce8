"""Cut or generate the evaluation windows: a stage apart, so that they never redo calibration."""

from quantplan import paths
from quantplan.data.request import Request
from quantplan.data.tokens import write_tokens
from quantplan.pipeline.context import device, home, pinned_weights
from quantplan.settings import Settings


def main(settings: Settings) -> None:
    data, trust = settings.evaluation, settings.model.trust_remote_code
    request = Request(data.locate(home()), data.samples, data.length, data.seed, data.column)
    weights = pinned_weights(settings.model)
    write_tokens(weights, request, "evaluation", paths.EVALUATION, device(), trust)
