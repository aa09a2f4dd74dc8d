import json
import os
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import hoistcheck
from hoistcheck.reporting.render.explanations import find_entries, print_explanation
from hoistcheck.reporting.render.plans import print_plan
from tests.programs import Program, command, layers, policy_file

pytestmark = pytest.mark.compiles

X86 = "--iree-llvmcpu-target-triple=x86_64-unknown-linux-gnu"
NO_KERNELS = (X86, "--iree-llvmcpu-target-cpu=x86-64-v2")


def test_explain_gives_each_rules_numbers_and_each_method(tmp_path, capsys):
    p = Program()
    filter_ = p.dequantized(p.weight(3, 3, 3, 32, name="conv1.weight"))
    model = p.save(tmp_path, p.conv(p.argument((1, 8, 8, 3)), filter_))
    status, text, _ = command(capsys, "explain", model, "conv1", *NO_KERNELS)
    assert status == 0
    assert "size            lets it pass (+2,464 bytes net against 1 MiB)" in text
    assert "bit-extension   stops it: inline" in text
    assert "constant conv1.weight  <- cut" in text
    assert "conv use        fused" in text
    assert "passed over   after-gather: its consumer is no plain look-up" in text
    status, _, error = command(capsys, "explain", model, "conv1.wieght")
    assert (status, "Did you mean 'conv1.weight'?" in error) == (2, True)


def test_analyze_keeps_names_as_text_in_80_columns(tmp_path, capsys):
    name = "[red]:smile: <b>"
    model = layers(tmp_path, name, "long." * 30)
    model.write_text(model.read_text().replace("<b>", "\\1B[2J"))
    plan = hoistcheck.analyze(model)
    print_plan(plan)
    text = capsys.readouterr().out
    assert "[red]:smile: \\x1b[2J" in text
    assert "\x1b" not in text
    assert max(map(len, text.splitlines())) <= 80
    assert (plan.entries[0].decision.widening[0].method in text, "function" in text) == (
        True,
        False,
    )

    first, second = plan.entries
    second = replace(second, candidate=replace(second.candidate, function="decode"))
    print_plan(replace(plan, entries=(first, second)))
    assert {"function", "main", "decode"} <= {*capsys.readouterr().out.split()}


def test_a_weight_that_is_read_as_it_is_has_its_method_and_tile(tmp_path, capsys):
    p = Program()
    weight = p.weight(64, 64, name="dense", dtype=np.float32)
    model = p.save(tmp_path, p.matmul(p.argument((8, 64)), weight))
    policy = policy_file(tmp_path, 'widen = "packed"\ntile = "4x2"')
    plan = hoistcheck.analyze(model, policy, flags=[X86, "--iree-llvmcpu-target-cpu=haswell"])
    print_plan(plan)
    assert re.search(r"\ndense +f32 +as is +as is +packed 4x2\n", capsys.readouterr().out)
    print_explanation(plan, "dense")
    assert "matmul use      packed, in tiles of 4x2" in capsys.readouterr().out


def test_a_name_that_the_locale_cannot_print(tmp_path):
    words = [sys.executable, "-m", "hoistcheck", "explain", layers(tmp_path, "wë"), "w"]
    text = subprocess.check_output(words, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert text.startswith(b"w\\xeb (id ")


def test_analyze_json_has_the_contracts_keys(tmp_path, capsys):
    document = json.loads(command(capsys, "analyze", layers(tmp_path), "--json")[1])
    (found,) = document["candidates"]
    assert (document["schema"], "iree-base-compiler" in document["versions"]) == (1, True)
    sizes = [found[key] for key in ("name", "source_bytes", "result_bytes", "net_bytes")]
    assert sizes == ["w", 4352, 16384, 12032]
    assert (found["stock"]["placement"], found["stock"]["reason"]) == ("fold", "hoisted")
    decision = [found["decision"][key] for key in ("placement", "rule", "reason")]
    assert decision == ["inline", "bit-extension", "widened"]
    assert found["id"]


def test_explain_takes_a_layers_name(tmp_path):
    p = Program()
    x = p.argument((8, 64))
    for name in ("first", "second"):
        x = p.matmul(x, p.dequantized(p.weight(64, 64, name=f"w{len(name)}")))
        p.lines[-1] += f' loc("/block/{name}/MatMul")'
    plan = hoistcheck.analyze(p.save(tmp_path, x))
    for name in ("/block/second/MatMul", "*/second/*", "SECOND"):
        assert [entry.candidate.name for entry in find_entries(plan, name)] == ["w6"]
    with pytest.raises(hoistcheck.InputError, match="Did you mean '/block/first/MatMul'"):
        find_entries(plan, "/block/frist/MatMul")
