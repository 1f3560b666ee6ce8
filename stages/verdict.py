"""Print the results, and fail above the limit on KL. Last, so that all else stays cached."""

from pathlib import Path

from quantplan.review.run import Run
from quantplan.review.summary import print_summary
from quantplan.settings import Settings


def main(settings: Settings) -> None:
    print_summary(Path.cwd())
    Run(Path()).require_within_limit()
