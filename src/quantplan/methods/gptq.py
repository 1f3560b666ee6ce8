"""GPTQ: round columns in turn, each making up for the error of those before it."""

from typing import TYPE_CHECKING, ClassVar

from pydantic.dataclasses import dataclass

from quantplan.methods.base import CLOSED, Method, Share

if TYPE_CHECKING:
    from quantplan.methods.steps import Steps


@dataclass(frozen=True, kw_only=True, config=CLOSED)
class Gptq(Method):
    name: ClassVar[str] = "gptq"

    damping: Share = 0.05  # of the Hessian, as a share of its typical diagonal entry

    def build(self) -> "Steps":
        from quantplan.methods.steps import Steps
        from quantplan.solvers.second_order import SecondOrder

        return Steps(solver=SecondOrder(self.damping))
