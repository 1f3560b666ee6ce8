"""The limit on KL."""

from quantplan.artifacts import read_json
from quantplan.errors import QuantplanError
from quantplan.pipeline import paths


def check_kl(limit: float | None) -> None:
    kl = read_json(paths.METRICS)["kl"]
    if limit is not None and kl > limit:
        raise QuantplanError(
            f"KL is {kl:.4g}, above evaluation.max_kl={limit:g}. Use more bits, smaller groups or "
            "another method, or raise the limit; what has been computed stays cached."
        )
