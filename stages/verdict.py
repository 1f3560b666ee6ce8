"""Print the results, and fail above the limit on KL. Last, so that all else stays cached."""

from pathlib import Path

from quantplan.pipeline.review.summary import print_summary
from quantplan.pipeline.settings import Settings
from quantplan.pipeline.verdict import check_kl


def main(settings: Settings) -> None:
    print_summary(Path())
    check_kl(settings.evaluation.max_kl)
