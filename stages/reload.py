"""Load the exported files with the stock loader, and compare its logits with ours."""

from quantplan import paths
from quantplan.artifacts import read_json, write_json
from quantplan.runtimes.reload import reload
from quantplan.settings import Settings


def main(settings: Settings) -> None:
    prefixes, trust = read_json(paths.PLAN)["decoder_prefixes"], settings.model.trust_remote_code
    write_json(paths.RELOAD, reload(paths.QUANTIZED, settings.format.loader, prefixes, trust))
