"""Turns the text of a module into MLIR bytecode that holds its constants."""

from collections.abc import Mapping
from pathlib import Path

from hoistcheck.ir import mlir
from hoistcheck.ir.walking import children, symbol_name
from hoistcheck.lowering.program import Program
from hoistcheck.support.files import utf8_name


def save(program: Program, output: Path, reflection: Mapping[str, Mapping[str, str]] = {}) -> None:
    """`reflection` has what each public function says of itself to its callers."""
    with mlir.Context() as context:
        # MLIR's threads are shared by all contexts, and a forked worker has none of them.
        context.enable_multithreading(False)
        module = mlir.Module.parse(program.text()).operation
        program.constants.fill_in(module)
        for function in children(module):
            if function.name == "util.func" and (entries := reflection.get(symbol_name(function))):
                texts = {key: mlir.StringAttr.get(text) for key, text in entries.items()}
                function.attributes["iree.reflection"] = mlir.DictAttr.get(texts)
        # Given a file object, MLIR would pass each weight through Python as a copy.
        with utf8_name(output) as name:
            module.write_bytecode(name)


def flags(program: Program) -> tuple[str, ...]:
    """Returns the compiler flags that a module needs. IREE would compute float64 in float32."""
    return ("--iree-input-demote-f64-to-f32=false",) if program.has_doubles else ()
