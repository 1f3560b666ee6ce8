"""build/report.html: one page on a finished run, which needs no network and runs no script."""

from collections import Counter
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from quantplan import paths
from quantplan.artifacts import read_json, read_table
from quantplan.names import size
from quantplan.review import card, plots, summary
from quantplan.review.run import Run

WORST = 5


def write_report(root: Path) -> None:
    run = Run(root)
    provenance = read_json(root / paths.QUANTIZED / card.PROVENANCE)
    coverage = run.report("coverage")
    modules = read_table(root / paths.MODULES).to_pylist()
    ledger = read_table(root / paths.LEDGER).select(["fate", "reason"]).to_pylist()
    fates = {v["fate"] for variants in coverage["keys"].values() for v in variants}

    environment = Environment(
        loader=PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"size": size, "count": "{:,}".format}
    page = environment.get_template("report.html").render(
        provenance=provenance,
        schemes=sorted(f.removeprefix("quantized ") for f in fates if f.startswith("quantized")),
        max_kl=run.params()["evaluation"].get("max_kl"),
        over_limit=run.over_limit(),
        loads=run.report("reload")["status"] == "passed",
        loading=summary.loading(run),
        figures=summary.figures(run),
        cautions=summary.cautions(run),
        error_map=plots.error_map(modules),
        kl_histogram=plots.kl_histogram(read_table(root / paths.TOKEN_KL)["kl"].to_numpy()),
        worst=sorted((m for m in modules if m["error"]), key=lambda m: -m["error"])[:WORST],
        fallbacks=[module for module in modules if module["fallback"]],
        coverage=coverage,
        ledger=sorted(Counter((row["fate"], row["reason"]) for row in ledger).items()),
        shared=run.report("shared_inputs")["groups"],
        plan=(root / paths.PLAN_TEXT).read_text("utf-8"),
        calibration=card.describe_data(provenance["calibration"]),
        evaluation=card.describe_data(read_json(root / paths.EVALUATION / "record.json")),
        command=card.repeat_command(provenance),
    )
    (root / paths.REPORT).write_text(page, "utf-8")
