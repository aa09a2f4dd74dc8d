"""llama.cpp, through llama-cpp-python's bindings of its C interface."""

import ctypes
import sys
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

_ERROR = 4
_TYPES = {"f32": llama_cpp.GGML_TYPE_F32, "f16": llama_cpp.GGML_TYPE_F16}


@llama_cpp.llama_log_callback
def _log(level: int, text: bytes, _: object) -> None:
    if level == _ERROR:
        sys.stderr.write(text.decode(errors="replace"))


llama_cpp.llama_log_set(_log, None)
llama_cpp.llama_backend_init()


def features() -> str:
    """The instructions that it was built for."""
    return str(llama_cpp.llama_print_system_info().decode())


def quantize(source: Path, output: Path, kind: str) -> None:
    """Does what llama-quantize does. With F32, the output has the source's exact values."""
    settings = llama_cpp.llama_model_quantize_default_params()
    name = "LLAMA_FTYPE_ALL_F32" if kind == "F32" else f"LLAMA_FTYPE_MOSTLY_{kind}"
    settings.ftype, settings.allow_requantize = getattr(llama_cpp, name), True
    if llama_cpp.llama_model_quantize(bytes(source), bytes(output), ctypes.byref(settings)):
        raise SystemExit(f"llama.cpp could not quantize {source}.")


class Peer:
    """One sequence, with the same `feed` as hoistcheck's. Its defaults are llama.cpp's own."""

    def __init__(
        self, path: Path, length: int, *, threads: int = 1, cache: str = "f16", flash: bool = True
    ) -> None:
        self._context = None
        loading = llama_cpp.llama_model_default_params()
        self._model = llama_cpp.llama_model_load_from_file(bytes(path), loading)
        if not self._model:
            raise SystemExit(f"llama.cpp could not load {path}.")
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = length
        settings.n_threads = settings.n_threads_batch = threads
        settings.type_k = settings.type_v = _TYPES[cache]
        settings.flash_attn_type = int(flash)
        self._context = llama_cpp.llama_init_from_model(self._model, settings)
        if not self._context:
            raise SystemExit(f"llama.cpp could not start {path}.")
        vocabulary = llama_cpp.llama_model_get_vocab(self._model)
        self._count = llama_cpp.llama_vocab_n_tokens(vocabulary)

    @classmethod
    def exact(cls, path: Path, length: int) -> "Peer":
        """On a file in F32, this rounds nothing to under 32 bits but its table of GELU."""
        return cls(path, length, cache="f32", flash=False)

    def feed(self, tokens: list[int]) -> NDArray[Any]:
        ids = (llama_cpp.llama_token * len(tokens))(*tokens)
        if llama_cpp.llama_decode(self._context, llama_cpp.llama_batch_get_one(ids, len(tokens))):
            raise SystemExit("llama.cpp could not decode.")
        logits = llama_cpp.llama_get_logits_ith(self._context, -1)
        return np.ctypeslib.as_array(logits, (self._count,)).copy()

    def restart(self) -> "Peer":
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        return self

    def __del__(self) -> None:
        if self._context:
            llama_cpp.llama_free(self._context)
        if self._model:
            llama_cpp.llama_model_free(self._model)
