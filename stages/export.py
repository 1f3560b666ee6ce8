"""Write the checkpoint, with its model card and provenance."""

from quantplan import paths
from quantplan.artifacts import read_json, read_table, write_table
from quantplan.formats.export import export
from quantplan.pipeline.context import pinned_weights
from quantplan.pipeline.scratch import drop_scratch
from quantplan.provenance import provenance
from quantplan.review.card import write_card
from quantplan.settings import Settings
from quantplan.targets import targets_from


def main(settings: Settings) -> None:
    drop_scratch("quantize")  # only now has DVC recorded the codes
    ledger = export(
        pinned_weights(settings.model),
        read_table(paths.OWNERS),
        targets_from(read_table(paths.TARGETS)),
        paths.CODES,
        paths.QUANTIZED,
        settings.format.name,
        method=settings.method["name"],
        layout=read_json(paths.REHEARSAL)["layout"],
        trust_remote_code=settings.model.trust_remote_code,
    )
    write_card(paths.QUANTIZED, provenance(settings))
    write_table(paths.LEDGER, ledger)
