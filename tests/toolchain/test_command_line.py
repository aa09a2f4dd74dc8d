import random
import subprocess

import pytest

from hoistcheck import InputError
from hoistcheck.support.compiler_messages import shorten
from hoistcheck.toolchain.command_line import expand_response_files, split_words
from hoistcheck.toolchain.compiler import Compiler
from hoistcheck.toolchain.flags import Flags


def parse(*words):
    return Flags.parse(words, Compiler.find().takes_value)


def test_a_value_may_be_a_word_of_its_own():
    flags = parse("-iree-opt-level", "O2", "--iree-opt-data-tiling", "--output-format", "vm-c")
    assert flags.words == ("-iree-opt-level=O2", "--iree-opt-data-tiling", "--output-format=vm-c")
    with pytest.raises(InputError, match="false is a second input"):
        parse("--iree-opt-data-tiling", "false")


def test_the_last_setting_counts():
    threshold = "--iree-opt-const-expr-max-size-increase-threshold"
    flags = parse(f"{threshold}=1", f"{threshold}=0x10", "-iree-opt-const-eval=0").hoisting
    assert (flags.hoisting, flags.const_eval, flags.threshold) == (True, False, 16)


def test_the_users_flags_outrank_a_policys():
    flags, lost = Flags(("--a=1", "--b")).merge(["--a=2", "--b=true", "--c"])
    assert (flags.words, lost) == (("--a=1", "--b", "--c"), ["--a=2"])


def test_quoted_words_survive_splitting():
    rng = random.Random(0)
    for _ in range(500):
        words = ["".join(rng.choices("ab -='\"\\\né", k=rng.randint(1, 6))) for _ in range(3)]
        quote = rng.choice(["", "'", '"'])
        special = f"\\{quote}" if quote else "\\'\" \n"
        escaped = ("".join(f"\\{c}" if c in special else c for c in word) for word in words)
        assert split_words("\r\n".join(f"{quote}{word}{quote}" for word in escaped)) == words


def test_a_flag_file_on_windows_keeps_its_backslashes(tmp_path, monkeypatch):
    rng = random.Random(0)
    words = ["".join(rng.choices("ab -='\"\\é", k=rng.randint(1, 8))) for _ in range(2000)]
    text = r'C:\models\a.onnx "\\host\my dir\\" "a""b"' + f"\r\n{subprocess.list2cmdline(words)}"
    (tmp_path / "flags").write_text(text, "utf-8")
    monkeypatch.setattr("sys.platform", "win32")
    expected = [r"C:\models\a.onnx", "\\\\host\\my dir\\", 'a"b', *words]
    assert expand_response_files([f"@{tmp_path / 'flags'}"]) == expected


def test_response_files_nest_but_not_for_ever(tmp_path):
    outer, inner = tmp_path / "outer", tmp_path / "in ner"
    outer.write_text(f"\ufeff--a '@{inner}'\r\n--c", encoding="utf-8")
    inner.write_text("--b")
    assert expand_response_files([f"@{outer}", "@missing"]) == ["--a", "--b", "--c", "@missing"]
    inner.write_text(f"@{outer} @{outer}")
    with pytest.raises(InputError, match="includes itself"):
        expand_response_files([f"@{outer}"])


def test_a_diagnostic_loses_its_weights():
    text = "warning: x\n" + f"a.mlir:1:1: error: bad {'AB' * 10**6}\n" * 100
    assert shorten(text).startswith("a.mlir:1:1: error: bad")
    assert len(shorten(text)) < 8000
