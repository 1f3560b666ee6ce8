import html
import re
import shlex

import pyarrow as pa
import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from quantplan.artifacts import read_json, read_table, write_json, write_table
from quantplan.pipeline.compose import compose_settings
from quantplan.pipeline.params import workspace_job
from quantplan.project import project_root
from quantplan.review.card import describe_data, repeat_command, write_card
from quantplan.review.report import write_report
from quantplan.review.run import Run
from quantplan.review.summary import print_summary


def page(folder):
    return (folder / "build" / "report.html").read_text()


def rewritten(folder):
    write_report(workspace_job(folder))
    return page(folder)


def change_column(path, name, values):
    table = read_table(path)
    column = pa.array(values(len(table)), table[name].type)
    write_table(path, table.set_column(table.column_names.index(name), name, column))


def test_the_page_is_offline_and_shows_this_run(four_bits, inputs, awkward):
    text = page(four_bits)
    assert f"<b>{read_json(four_bits / 'reports/metrics.json')['kl']:.3g}</b>" in text
    assert "Quantized, and proved to load" in text and "also calibration text" in text
    assert "└─ down_proj [quantize]" in text and "All 39 tensors" in text
    assert re.findall(r'(?:src|href)="([^,]*)', text) == ["data:image/svg+xml;base64"] * 2
    assert "<script" not in text and awkward in html.unescape(text)
    assert str(inputs) not in text and str(four_bits) not in text


def test_the_same_run_gives_the_same_page_anywhere(four_bits, copy):
    assert rewritten(copy) == page(four_bits)


def test_failures_and_fallbacks_are_not_hidden(copy, capsys):
    params = copy / "params.yaml"
    params.write_text(params.read_text().replace("max_kl: 1.0", "max_kl: 1.0e-9"))
    change_column(
        copy / "build/modules.parquet", "fallback", lambda n: ["starved", *[None] * (n - 1)]
    )
    reload = {"status": "not tried", "loader": "vllm", "reason": "vllm was [red]not run"}
    write_json(copy / "reports/reload.json", read_json(copy / "reports/reload.json") | reload)
    text = rewritten(copy)
    assert "Failed: KL is above the limit of 1e-09" in text
    assert re.search(r"0\.self_attn\.q_proj</code></td><td>starved</td><td[^>]*>512<", text)
    print_summary(workspace_job(copy))
    out = capsys.readouterr().out
    for words in (
        "Not proved to load: vllm was [red]not run",
        "1 of the matrices",
    ):
        assert words in text and words in out
    assert "Top-1 agreement" in out


def test_a_lossless_run_has_nothing_to_plot(copy):
    change_column(copy / "build/modules.parquet", "error", lambda n: [None, *[0.0] * (n - 1)])
    change_column(copy / "build/token_kl.parquet", "kl", lambda n: [0.0] * n)
    assert "<img" not in rewritten(copy)


def test_the_card_keeps_the_licence_and_names_stay_text(four_bits, inputs, awkward):
    out = four_bits / "build" / "quantized"
    card = ModelCard.load(out / "README.md")
    assert card.data.to_dict() == {"license": "mit", "tags": ["quantplan"]}
    assert (out / "README.source.md").read_bytes() == (inputs / "model/README.md").read_bytes()
    rendered = MarkdownIt("commonmark").enable("table").render(card.text)
    assert "<script" not in rendered and awkward in html.unescape(rendered)
    assert "| vllm | not tried |" in card.text
    assert str(inputs) not in card.text + (out / "provenance.json").read_text()


@pytest.mark.parametrize("source_card", [None, b"\xff no metadata", b"---\n[broken\n---\n"])
def test_a_card_for_a_hub_model_warns_of_a_loader_that_failed(four_bits, tmp_path, source_card):
    provenance = read_json(four_bits / "build/quantized/provenance.json")
    provenance["source"] |= {"repo": "org/name", "commit": "abc123"}
    provenance["rehearsal"]["loaders"]["transformers"] = "failed"
    if source_card:
        (tmp_path / "README.md").write_bytes(source_card)
    write_card(tmp_path, provenance)
    card = ModelCard.load(tmp_path / "README.md")
    assert card.data.base_model == "org/name" and "`org/name` at `abc123`" in card.text
    assert re.search(r"\| transformers \|.*do not load", card.text)


def test_a_method_that_reads_no_text_claims_no_calibration(eight_bits):
    assert "the method reads no text" in (eight_bits / "build/quantized/README.md").read_text()
    assert "also calibration text" not in page(eight_bits)


def test_the_rows_of_a_table_are_counted():
    rows = {"total": 1200, "blank": 1, "used": 40, "cut": 3, "dropped": 1159}
    record = {"source": "a.csv", "column": "text", "windows": 8, "length": 64, "rows": rows}
    text = "8 windows of 64 tokens from a.csv (40 of 1,200 rows; 3 cut short)"
    assert describe_data(record) == text


def test_the_recorded_command_gives_the_same_settings(eight_bits, inputs, monkeypatch):
    provenance = read_json(eight_bits / "build/quantized/provenance.json")
    command = repeat_command(provenance).replace("SOURCE_FOLDER", "model").replace("\\\n", "")
    monkeypatch.chdir(inputs)
    again = compose_settings(project_root(), shlex.split(command)[2:]).values()
    first = Run(eight_bits).params()
    assert again | {"evaluation": None} == first | {"evaluation": None}


def test_a_loader_that_never_ran_is_not_said_to_have_passed(run):
    folder = run("format.loader=vllm", "method=rtn")
    assert "Quantized, but not proved to load" in page(folder)
    assert "Not proved to load: vllm was not run" in page(folder)
