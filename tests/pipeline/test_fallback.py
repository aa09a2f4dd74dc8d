"""What stock IREE compiles never fails. A weight for which nothing works gets stock's placement."""

import subprocess

import pytest

import hoistcheck
from hoistcheck.pipeline import building, planning
from hoistcheck.support.processes import Finished
from hoistcheck.toolchain.compiler import Compiler, CompilerError
from tests.gpu.support import VULKAN
from tests.programs import Program, command

pytestmark = pytest.mark.compiles

NARROW, WIDE = 64 * 64 + 256, 4 * 64 * 64
STOCK = Compiler.find().path


def scaled(folder, *names):
    """An input times some weights. It compiles faster than a matmul."""
    p = Program()
    x = p.argument((64, 64))
    for name in names:
        x = p.binary("mulf", x, p.dequantized(p.weight(64, 64, name=name)))
    return p.save(folder, x)


def test_a_placement_that_does_not_hold_is_reported(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(planning, "carry_out", lambda *_: None)
    (build,) = hoistcheck.report(scaled(tmp_path, "w"), ["compact"], flags=VULKAN, run=False).builds
    said = "w got stock IREE's placement: policy compact did not hold for it."
    assert said in caplog.text
    assert said in build.notes
    (decision,) = build.decisions
    assert (decision.placement, decision.rule) == ("fold", "fallback")
    assert build.embedded_bytes == WIDE


def test_only_the_weight_that_cannot_be_compiled_falls_back(tmp_path, monkeypatch, caplog):
    def finish(rest, ir, plan, stored):
        if any(each.name == "bad" and not each.derived for each in stored):
            raise CompilerError("no code", Finished(1, b"", b""))

    monkeypatch.setattr(building._Rest, "finish", finish)
    model = scaled(tmp_path, "good", "bad")
    build = hoistcheck.compile(model, tmp_path / "out", flags=VULKAN, verify=False)
    assert "bad got stock IREE's placement: IREE could not generate code" in caplog.text
    assert [entry.candidate.name for entry in build.plan.fallbacks] == ["bad"]
    assert sum(each.bytes for each in build.stored) == NARROW + WIDE


def test_if_all_else_fails_the_module_is_stocks(tmp_path, capsys):
    model, output, compiler = scaled(tmp_path, "w"), tmp_path / "out", tmp_path / "fake-compile"
    fails = 'case "$*" in *rewritten*) echo no >&2; exit 1;; esac'
    compiler.write_text(f'#!/bin/sh\n{fails}\nexec "{STOCK}" "$@"\n')
    compiler.chmod(0o755)
    words = f"--iree-compile={compiler}", *VULKAN, "-o", output
    status, _, error = command(capsys, "compile", model, *words)
    assert (status, "so the module is stock IREE's" in error) == (0, True)
    assert "the plan held only in part" in error
    assert output.read_bytes() == subprocess.check_output([STOCK, model, *VULKAN])
