"""The limit on KL, above which a run has failed."""

from typing import Any

from quantplan.errors import QuantplanError


def over_limit(metrics: dict[str, Any], max_kl: float | None) -> bool:
    return max_kl is not None and bool(metrics) and metrics["kl"] > max_kl


def require_within_limit(metrics: dict[str, Any], max_kl: float | None) -> None:
    if over_limit(metrics, max_kl):
        raise QuantplanError(
            f"KL is {metrics['kl']:.4g}, above evaluation.max_kl={max_kl:g}. Use more bits, "
            "smaller groups or another method. To accept this result, run again with "
            "evaluation.max_kl=null; nothing is quantized again."
        )
