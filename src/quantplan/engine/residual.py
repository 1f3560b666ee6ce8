"""The residual stream at a module that adds to it: ours, beside the original model's."""

from collections.abc import Sequence

from torch import Tensor

from quantplan.audit.residuals import Residual
from quantplan.engine.ranks import Ranks
from quantplan.stream.passes import Pass


class ResidualStream:
    """Everything is in units of the module's output. All ranks make one at the same time."""

    def __init__(self, residual: Residual, ours: Sequence[Pass], ranks: Ranks) -> None:
        self._reader, self._gain = residual
        self.norms = [  # ‖r'‖ [T] for each of our passes, on the host
            p.seen[self._reader].float().norm(dim=-1).flatten().cpu() / abs(self._gain)
            for p in ours
        ]
        self.median = ranks.median(self.norms)

    def gap(self, ours: Pass, original: Pass) -> Tensor:
        """(r − r') [T, H]."""
        stream = ours.seen[self._reader]
        gap = original.seen[self._reader].to(stream.device) - stream
        return (gap / self._gain).flatten(0, -2)
