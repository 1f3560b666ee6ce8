"""The owners of a checkpoint's keys, by the best means that its model type allows."""

import pyarrow as pa

from quantplan.audit.alias_owners import alias_owners
from quantplan.audit.owners import map_owners
from quantplan.checkpoint.weights import Weights, require_decodable
from quantplan.model.shell import has_class
from quantplan.plan.definition import Definition


def find_owners(weights: Weights, definition: Definition, trust_remote_code: bool) -> pa.Table:
    require_decodable(weights)
    if has_class(weights.checkpoint.config):
        return map_owners(weights, definition.decoder_prefixes, trust_remote_code)
    return alias_owners(weights, definition)
