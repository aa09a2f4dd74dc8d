"""Each architecture gives llama.cpp's logits, and its module checks what it is called with."""

from functools import cache

import numpy as np
import pytest

import hoistcheck
from hoistcheck import InputError, OnnxOptions
from hoistcheck.artifacts.archives import read_archive
from hoistcheck.cli import main
from tests.frontend.gguf import cases
from tests.frontend.gguf.cases import CASES

pytestmark = pytest.mark.compiles


@pytest.fixture(scope="module")
def module_of(tmp_path_factory):
    @cache
    def compiled(name):
        folder, case = tmp_path_factory.mktemp("gguf"), CASES[name]
        options = OnnxOptions(cache_length=case.cache_length)
        hoistcheck.compile(case.make().write(folder / "a.gguf"), folder / "a.vmfb", onnx=options)
        return hoistcheck.load(folder / "a.vmfb")

    return compiled


def error(module, name):
    expected = np.load(cases.RECORDED)[name]
    return np.abs(cases.logits(module.sequence().feed) - expected).max() / np.abs(expected).max()


@pytest.mark.parametrize("name", CASES)
def test_an_architecture_gives_the_logits_of_llama_cpp(module_of, name):
    # llama.cpp takes GELU from a table of f16.
    assert error(module_of(name), name) < (1e-3 if "gemma" in name else 2e-5)


def test_a_call_is_checked(module_of):
    def call(name, tokens, mask, past):
        module = module_of(name)
        caches = [np.zeros((1, 2, past, port.sizes[3]), np.float32) for port in module.inputs[2:]]
        module.run([np.array([tokens], np.int64), np.array([mask], np.int64), *caches])

    call("qwen2", [1, 95], [1] * 256, 256)
    for arguments, message in [
        (("qwen2", [1, 96], [1, 1], 256), "outside an axis of 96"),
        (("qwen2", [1, 2], [0, 1], 256), "must be all ones"),
        (("qwen2", [1, 2], [1], 256), "shorter than the new tokens"),
        (("qwen2", [1], [1] * 257, 256), "longer than the cache's 256"),
        (("phi3, spelled out", [1], [1] * 3, 1), "sizes do not fit"),
        (("phi3, spelled out", [1], [1] * 513, 512), "past 512 tokens.*--cache-length"),
    ]:
        with pytest.raises(InputError, match=message):
            call(*arguments)


def test_a_split_model_with_a_cache_of_f16_and_an_archive(tmp_path):
    model = cases.llama3()
    model.write(tmp_path / "a.gguf", split_max_tensors=8, small_first_shard=True)
    parts, archive = sorted(tmp_path.glob("a-*.gguf")), tmp_path / "a.irpa"
    assert len(parts) == 4
    words = ["--cache-length=100", "--cache-type=f16", f"--iree-parameter-export=model={archive}"]
    assert main(["compile", str(parts[2]), *words, "-o", str(tmp_path / "a.vmfb")]) == 0
    module = hoistcheck.load(tmp_path / "a.vmfb", parameters=archive)
    assert (module.inputs[2].dtype, module.inputs[2].sizes) == (np.float16, (1, 2, 100, 16))
    assert 2e-5 < error(module, "llama") < 2e-3
    # The tied embedding is stored once, and nothing is widened.
    stored = sum(entry.length for entry in read_archive(archive).entries)
    assert 0.95 < stored / sum(data.nbytes for data, _ in model.tensors.values()) < 1.03
