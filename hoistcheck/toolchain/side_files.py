"""The files that iree-compile reads and writes beside its model and its output."""

from collections.abc import Iterator
from pathlib import Path

from hoistcheck.support import claims
from hoistcheck.toolchain.flags import (
    ARCHIVE_IMPORT,
    ARCHIVE_OUTPUTS,
    DUMP_PHASES,
    Flags,
    scoped_path,
)

DUMP_FOLDERS = (
    DUMP_PHASES,
    "iree-codegen-dump-tuning-specs-to",
    "iree-hal-dump-executable-benchmarks-to",
    "iree-hal-dump-executable-binaries-to",
    "iree-hal-dump-executable-configurations-to",
    "iree-hal-dump-executable-files-to",
    "iree-hal-dump-executable-intermediates-to",
    "iree-hal-dump-executable-sources-to",
    "ir-dump-directory",
    "mlir-print-ir-tree-dir",
)
"""Each names a folder, in which the compiler chooses the files' names."""
DUMPS = "a dump of iree-compile"
"""What messages call a file in such a folder."""

_GRAPH = "iree-flow-dump-dispatch-graph"
_GRAPH_FILE = f"{_GRAPH}-output-file"
_STATIC_LIBRARY = "iree-llvmcpu-static-library-output-path"
_OUTPUT_FILES = (
    _GRAPH_FILE,
    "info-output-file",
    "iree-parameter-encoder-output-file",
    "iree-scheduling-dump-statistics-file",
    "iree-util-hoist-into-globals-print-constexpr-dotgraph-to",
    "iree-vm-bytecode-source-listing",
    "log-actions-to",
    "mlir-pass-pipeline-crash-reproducer",
    "profile-actions-to",
    "remarks-output-file",
    "stack-usage-file",
)
_INPUT_FILES = (
    ARCHIVE_IMPORT,
    "iree-codegen-debug-patched-func-ops-file-name",
    "iree-codegen-transform-dialect-library",
    "iree-codegen-tuning-spec-path",
    "iree-cuda-use-ptxas-from",
    "iree-hal-substitute-executable-configuration",
    "iree-hal-substitute-executable-object",
    "iree-hal-substitute-executable-source",
    "iree-link-bitcode",
    "iree-llvmcpu-embedded-linker-path",
    "iree-llvmcpu-system-linker-path",
    "iree-llvmcpu-wasm-linker-path",
    "iree-load-plugin",
    "iree-preprocessing-pdl-spec-filename",
    "iree-preprocessing-transform-spec-filename",
    "load",
)
_IR = (".mlir", ".mlirbc")
_INPUT_FOLDERS = {
    "iree-hal-substitute-executable-configurations-from": _IR,
    "iree-hal-substitute-executable-sources-from": _IR,
    "iree-hal-substitute-executable-objects-from": (".bc", ".hsaco", ".o", ".ptx", ".so", ".spv"),
}


def claim_files(flags: Flags) -> None:
    """Claims each file that the flags name. Those in `DUMP_FOLDERS` have no names yet."""
    for name, path in input_files(flags):
        claims.reads(path, f"file of --{name}")
    for name in (*_OUTPUT_FILES, *DUMP_FOLDERS):
        if flags.value(name) == "-":
            claims.may_write(claims.STDOUT, DUMPS)
    for name, path in _output_files(flags):
        if path != claims.STDOUT and (path.is_file() or not path.exists()):
            claims.may_write(path, f"--{name}")


def input_files(flags: Flags) -> Iterator[tuple[str, Path]]:
    """Yields each file that the compiler will read, with the name of its flag."""
    for name in _INPUT_FILES:
        for value in flags.values(name):
            # A value may be a list, and an entry may be `scope=path` or `path@symbol`.
            for entry in dict.fromkeys((value, *value.split(","))):
                forms = entry, entry.partition("=")[2], entry.rpartition("@")[0]
                yield from ((name, path) for path in map(Path, forms) if _is_file(path))
    for name, suffixes in _INPUT_FOLDERS.items():
        for folder in filter(None, flags.values(name)):
            yield from ((name, path) for path in Path(folder).glob("*") if path.suffix in suffixes)


def without_outputs(flags: Flags) -> Flags:
    """Returns the flags for a further compilation, which must not write over the user's files."""
    return flags.without(*DUMP_FOLDERS, *_OUTPUT_FILES, _GRAPH, _GRAPH_FILE, _STATIC_LIBRARY)


def _output_files(flags: Flags) -> Iterator[tuple[str, Path]]:
    for name in _OUTPUT_FILES:
        if value := flags.value(name):
            yield name, Path(value)
    for name in ARCHIVE_OUTPUTS:
        if value := flags.value(name):
            yield name, scoped_path(value)[1]
    if flags.is_on(_GRAPH) and _GRAPH_FILE not in flags:
        yield _GRAPH, Path("dispatch.dot")
    if (library := Path(flags.value(_STATIC_LIBRARY))).name:
        yield from ((_STATIC_LIBRARY, library.with_suffix(suffix)) for suffix in (".o", ".h"))


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # The text may be too long for a name.
        return False
