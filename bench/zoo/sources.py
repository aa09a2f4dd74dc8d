"""Where the zoo's files come from. Each is fetched into the cache on first use."""

import os
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "hoistcheck-bench", "zoo")

_OPTIMUM = (
    "optimum==2.1.*",
    "optimum-onnx",
    "transformers==4.57.*",
    "huggingface_hub<1",
    "tokenizers==0.22.*",
)
"""It needs an older transformers than the rest of the benchmark, so it has a folder of its own."""


@dataclass(frozen=True)
class Source:
    description: str
    fetch: Callable[[], Path]


def hub(repository: str, file: str) -> Source:
    def fetch() -> Path:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(repository, file))

    return Source(repository, fetch)


def wheel(requirement: str, member: str) -> Source:
    """A file in its maker's own wheel, which is not installed."""
    folder = FOLDER / requirement.replace("==", "-")

    def fetch() -> Path:
        if not (folder / member).exists():
            _pip("download", "--only-binary=:all:", f"--dest={folder}", requirement)
            with zipfile.ZipFile(next(folder.glob("*.whl"))) as archive:
                archive.extract(member, folder)
        return folder / member

    return Source(f"the wheel {requirement.replace('==', ' ')}", fetch)


def optimum(
    repository: str, task: str, file: str = "model.onnx", *, quantized: bool = True
) -> Source:
    """optimum's export, and then onnxruntime's `quantize_dynamic` of its products."""
    folder = FOLDER / repository.replace("/", "--")
    result = folder / f"quantized_{file}" if quantized else folder / file

    def fetch() -> Path:
        if not folder.exists():
            _export(repository, task, folder)
        if not result.exists():
            from onnxruntime.quantization import quantize_dynamic

            products, options = ["MatMul", "Gemm", "Gather"], {"EnableSubgraph": True}
            quantize_dynamic(folder / file, result, products, extra_options=options)
        return result

    return Source(f"{repository}, by optimum", fetch)


def _export(repository: str, task: str, folder: Path) -> None:
    packages, draft = FOLDER / "optimum", folder.with_name("draft")
    if not packages.exists():
        _pip("install", f"--target={packages}", *_OPTIMUM, "timm")
    shutil.rmtree(draft, ignore_errors=True)
    script = "import sys; from optimum.exporters.onnx import main_export as export;"
    script += "export(*sys.argv[1:], do_validation=False)"
    environment = os.environ | {"PYTHONPATH": str(packages)}
    subprocess.run(
        [sys.executable, "-c", script, repository, draft, task], check=True, env=environment
    )
    draft.rename(folder)


def _pip(*words: str) -> None:
    subprocess.run(
        [sys.executable, "-m", "pip", "--quiet", words[0], "--no-deps", *words[1:]], check=True
    )
