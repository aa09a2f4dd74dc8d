import csv
import html
import io
import os
import re
import subprocess
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt
from rich.cells import cell_len

from hoistcheck.reporting.model.records import Agreement
from hoistcheck.reporting.model.settings import View
from hoistcheck.reporting.render.console import print_report
from hoistcheck.reporting.render.markdown import render_report
from hoistcheck.reporting.render.measurement import print_measurement
from hoistcheck.reporting.render.page import render_html
from hoistcheck.reporting.render.spreadsheet import render_csv
from hoistcheck.reporting.render.summary import answer
from hoistcheck.runtime.records import WorkloadReport
from hoistcheck.support.terminal import command_lines
from tests.reporting.support import AWKWARD, STEADY, build, report, weight, widening


def printed(capsys, made, view=None):
    print_report(made, view or View())
    return capsys.readouterr().out


def test_the_terminal_opens_with_the_answer(capsys):
    text = printed(capsys, widening("q", "k", "v", "out", arguments=("--dim=n=1",)))
    assert text.split("\n")[:10] == [
        "Under stock, hoisting costs 1.1 MB.",
        "There are 1.4 MB of constants for 300.0 kB of weights. The file does not show",
        "the 640.0 kB made at load. 4 weights grew, most of all:",
        "  out: +640.0 kB i8>f32 at load",
        "  v: +270.0 kB i8>f32 in the file",
        "  k: +120.0 kB i8>f32 in the file",
        "",
        "compact saves 1.1 MB of constants, and takes the footprint from 1.4 MB to",
        "301.0 kB. To compile with it:",
        "  hoistcheck compile model.onnx --policy=compact --dim=n=1 -o model.vmfb",
    ]
    assert re.search(r"\ntotal +300.0 kB +726.0 kB +640.0 kB +\+1.1 MB\n", text)


def test_a_policy_with_wrong_outputs_is_not_recommended():
    stock, compact = widening("a", "b").builds
    wrong = Agreement(reference="stock", passed=False, error=1.0, summary="output 0 differs")
    found = answer(report(stock, replace(compact, outputs=(wrong,))))
    assert (found.command, "matching outputs" in found.remedy) == ((), True)
    assert "--policy=compact" in answer(report(stock)).command
    assert answer(report(compact)).cost == "Under compact, hoisting costs nothing."


def test_the_terminal_fits_80_columns_and_keeps_names_as_text(capsys):
    names = (*AWKWARD, "long." * 40, "重" * 70, "\x1b[2J\n")
    rows = [weight(name, 3000, "load", "a-rule-with-a-very-long-name") for name in names]
    builds = [build(f"policies/{'x' * 30}/{number}.toml", rows) for number in range(7)]
    text = printed(capsys, report(*builds, model="folder/" * 30 + "m.onnx"), View(top=0))
    assert max(map(cell_len, text.split("\n"))) <= 80
    assert "\x1b" not in text
    assert all(name in text.replace("\n", "") for name in names[:-1])
    assert all(f"x/{number}.toml" in text for number in range(7))


@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_colour(capsys, monkeypatch, no_color, coloured):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": no_color}.items():
        monkeypatch.setenv(name, value)
    assert ("\x1b[" in printed(capsys, widening("a"))) == coloured


def test_a_broken_command_gives_the_shell_the_same_words():
    words = [*AWKWARD, "it's a/" * 40, "重" * 90, "tab\there", "$HOME; `id`", "", "x" * 200]
    words.append(os.fsdecode(b"caf\xe9.onnx"))
    lines = list(command_lines(["printf", "%s\\0", *words], 80))
    assert max(map(cell_len, lines)) <= 80
    ran = subprocess.run(["bash", "-c", "\n".join(lines)], capture_output=True, check=True)
    assert os.fsdecode(ran.stdout).split("\0")[:-1] == words


@pytest.mark.parametrize(
    ("times", "said"),
    [
        (STEADY[::-1], "no measurable difference, inside the noise (1.00x"),
        ([2 * time for time in STEADY], "slower (2.00x"),
    ],
)
def test_latency(capsys, times, said):
    made = report(build("a", []), build("b", [], times))
    assert said in " ".join(printed(capsys, made).split())


def test_each_workload_has_its_own_figures(capsys):
    def with_workloads(made, slower):
        decode = build("", [], [slower * time / 100.5 for time in STEADY])
        workloads = tuple(
            WorkloadReport(
                name=f"{kind}=8",
                function="main",
                kind=kind,
                scratch_bytes=scratch,
                state_bytes=state,
                latency_seconds=timed.latency_seconds,
                samples=timed.samples,
            )
            for kind, scratch, state, timed in (
                ("prompt", 1000, 0, made),
                ("decode", 70, 64, decode),
            )
        )
        return replace(made, workloads=workloads, state_bytes=64)

    made = report(with_workloads(build("a", []), 1), with_workloads(build("b", []), 3))
    text = " ".join(printed(capsys, made).split())
    assert "state 64 B 64 B prompt=8 scratch 1,000 B 1,000 B first token 1.00 s 1.00 s" in text
    assert "decode=8 scratch 70 B 70 B state 64 B 64 B each next token 10.0 ms 30.0 ms" in text
    assert "Latency of b against a in decode=8: slower (3.00x" in text
    print_measurement(made.builds[1])
    text = " ".join(capsys.readouterr().out.split())
    assert "decode=8 scratch 70 B state 64 B each next token 30.0 ms" in text
    assert "<h3>Each next token, decode=8</h3>" in render_html(made, View())


def test_markdown_keeps_names_as_text():
    names = (*AWKWARD, "@someone #12 https://example.com", "a\nb")
    made = widening(*names, model="```<b>.onnx")
    made = replace(made, builds=(made.builds[0], replace(made.builds[1], policy="# <i>|*p*")))
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    page = parser.render(render_report(made, View(top=0)))
    cells = {html.unescape(cell) for cell in re.findall("<td><code>(.*?)</code></td>", page)}
    assert cells >= {*names[:-1], "a\\nb"}
    structure = {"h3", "p", "strong", "ul", "li", "pre", "code", "details", "summary"}
    assert set(re.findall(r"<(\w+)", page)) == structure | {
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
    }


def test_csv_has_every_row_and_no_formula():
    made = widening(*AWKWARD, "-2+3", "@SUM(A1)", " =1", "\t=1")
    rows = list(csv.DictReader(io.StringIO(render_csv(made, View()), newline="")))
    names = {row["name"] for row in rows}
    assert names >= {*AWKWARD} - {"=1+1"} | {"'=1+1", "'-2+3", "'@SUM(A1)", "' =1", "\\t=1"}
    for each in made.builds:
        own = [int(row["file_bytes"]) for row in rows if row["policy"] == each.policy]
        assert sum(own) == each.file_bytes
