"""What every method offers the engine. Weights are stacks [E, N, K]; E = 1 for a dense module."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from torch import Tensor

from quantplan.errors import QuantplanError
from quantplan.grids.codes import Codes
from quantplan.solvers.statistics import Statistics
from quantplan.targets import Scheme

if TYPE_CHECKING:
    from quantplan.stream.layer import Layer


class NonFinite(QuantplanError):
    """Infinity or NaN reached a solver. No damping mends that, so there is no fallback."""


@dataclass(frozen=True)
class Solution:
    codes: Codes  # [E, N, K]
    damping: list[float]  # [E], as finally used
    error: Tensor  # [E, N], the mean square of each output's error
    energy: Tensor  # [E, N], the mean square of each output
    fallback: list[str | None]  # [E]: starved, damping or rounding


@dataclass(frozen=True, kw_only=True)
class Method:
    """The fields of a subclass are its settings."""

    name: ClassVar[str]
    calibrated: ClassVar[bool] = True
    follows_original: ClassVar[bool] = False  # needs the original model's activations as well
    prepares: ClassVar[bool] = False
    refines: ClassVar[bool] = False
    weighs: ClassVar[bool] = False  # needs each module's sensitivity, from a walk back

    rotate: bool = False  # quantize the model with its residual stream rotated

    def __post_init__(self) -> None:
        if not isinstance(self.rotate, bool):
            raise QuantplanError(f"method.rotate is {self.rotate!r}; use true or false")

    def statistics(self, weight: Tensor) -> Statistics:
        """An empty record of the inputs that `weight` will receive."""
        return Statistics(weight)

    def solve(
        self,
        weight: Tensor,
        statistics: Statistics | None,
        scheme: Scheme,
        amax: Tensor | None = None,
    ) -> Solution:
        """Quantize `weight`. `amax` [E] is the largest weight of a set sharing a global scale."""
        raise NotImplementedError

    def prepare(self, layer: "Layer") -> set[str]:
        """Edit the layer in place, keeping its function. Names the targets whose inputs changed."""
        raise NotImplementedError

    def refine(self, layer: "Layer", codes: dict[str, Codes]) -> dict[str, Codes]:
        """Better codes [N, K], by target name, for a layer that still holds its float weights."""
        raise NotImplementedError

    def require_between(self, setting: str, low: float, high: float, kind: type = float) -> None:
        value = getattr(self, setting)
        if type(value) not in (int, kind) or not low <= value <= high:
            number = "whole number" if kind is int else "number"
            raise QuantplanError(
                f"method.{setting} is {value!r}; use a {number} from {low} to {high}"
            )


def require_finite(tensor: Tensor, what: str) -> None:
    if not all(extreme.isfinite() for extreme in tensor.aminmax()):
        raise NonFinite(f"its {what} hold infinity or NaN")
