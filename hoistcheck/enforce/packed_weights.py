"""The globals that hold packed weights. Each is named by its bytes, so equal ones are one."""

import hashlib
from functools import cache

import numpy as np

from hoistcheck.analysis.stock.attribution import packed_label
from hoistcheck.codegen.rounding import SWITCH_FLOATS, SWITCH_SCOPE, Rounding
from hoistcheck.expr.evaluation import Array
from hoistcheck.expr.terms import Buffer
from hoistcheck.fusion.launches import Launch
from hoistcheck.ir import constants, global_ops, mlir
from hoistcheck.ir.mlir import Operation, Value


class PackedWeights:
    def __init__(self, module: Operation) -> None:
        self._body = module.regions[0].blocks[0]
        self._types: dict[str, mlir.Type] = {}
        self._symbols: dict[Buffer, str] = {}

    def add(self, launch: Launch) -> None:
        """Packs a kernel's weight, if it has one to pack, and defines any switch."""
        if isinstance(launch.kernel, Rounding) and launch.kernel.switch and launch.request:
            with mlir.InsertionPoint.at_block_begin(self._body):
                self._symbols[launch.kernel.switch] = self._switch(launch.request.candidate)
        if not launch.packing or not launch.request:
            return
        data = cache(launch.request.weight.constants.data)
        # The audit knows these globals by their location.
        location = mlir.Location.name(packed_label(launch.request.candidate))
        for buffer, array in launch.packing.contents(data):
            with mlir.InsertionPoint.at_block_begin(self._body), location:
                self._symbols[buffer] = self._define(array, buffer.type)

    def _switch(self, key: str) -> str:
        if (symbol := f"__switch_{key}") not in self._types:
            tensor = self._types[symbol] = mlir.Type.parse(f"tensor<{SWITCH_FLOATS}xf32>")
            global_ops.define(
                symbol, tensor, initial_value=constants.parameter(SWITCH_SCOPE, key, tensor)
            )
        return symbol

    def _define(self, array: Array, type_: str) -> str:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        symbol = f"__packed_{type_}_{hashlib.sha256(data).hexdigest()[:24]}"
        if symbol not in self._types:
            tensor = mlir.RankedTensorType.get([array.size], mlir.Type.parse(type_))
            self._types[symbol] = tensor
            global_ops.define(
                symbol,
                tensor,
                initial_value=constants.new_value(data, tensor),
                inlining_policy=mlir.Attribute.parse("#util.inline.never"),
            )
        return symbol

    def __contains__(self, buffer: Buffer) -> bool:
        return buffer in self._symbols

    def load(self, buffer: Buffer) -> Value:
        symbol = self._symbols[buffer]
        return global_ops.load(symbol, self._types[symbol], immutable=True)
