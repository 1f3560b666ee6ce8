"""Cut or generate the calibration windows."""

from quantplan import paths
from quantplan.artifacts import read_table
from quantplan.data.request import Request, default_samples
from quantplan.data.tokens import write_tokens
from quantplan.pipeline.context import device, home, pinned_weights
from quantplan.settings import Settings


def main(settings: Settings) -> None:
    data, trust = settings.calibration, settings.model.trust_remote_code
    samples = data.samples or default_samples(read_table(paths.OWNERS), data.length)
    request = Request(data.locate(home()), samples, data.length, data.seed, data.column)
    weights = pinned_weights(settings.model)
    write_tokens(weights, request, "calibration", paths.CALIBRATION, device(), trust)
