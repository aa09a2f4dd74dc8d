"""An operator as its row of the table sees it: lowered operands, and options."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from hoistcheck.frontend.tflite import graph, numbers
from hoistcheck.lowering import readback, tensors
from hoistcheck.lowering.errors import MisfitError, UnsupportedError
from hoistcheck.lowering.sizes import Size
from hoistcheck.lowering.tensors import Tensor


@dataclass(frozen=True)
class Call:
    """Indexing gives an operand as the file stores it."""

    operator: graph.Operator
    values: Sequence[Tensor | None]

    def __getitem__(self, index: int) -> Tensor:
        found = self.values[index] if index < len(self.values) else None
        if found is None:
            raise MisfitError(f"it has no input {index}")
        return found

    def has(self, index: int) -> bool:
        return index < len(self.values) and self.values[index] is not None

    def input(self, index: int) -> graph.Tensor:
        """Returns the file's record of an operand."""
        self[index]
        found = self.operator.inputs[index]
        assert found is not None
        return found

    @property
    def output(self) -> graph.Tensor:
        return self.operator.outputs[0]

    @property
    def activation(self) -> int:
        return numbers.activation_of(self.operator.options)

    def option(self, name: str, default: Any = 0) -> Any:
        """LiteRT takes every option to be 0 if the table is left out."""
        found = getattr(self.operator.options, name, None)
        return default if found is None else found

    def real(self, index: int) -> Tensor:
        return numbers.real(self[index], self.input(index))

    def sizes(self, index: int, what: str) -> list[Size]:
        return readback.read(self[index], what)

    def numbers(self, index: int, what: str) -> list[int]:
        """Returns an operand that must be known, as it decides the result's axes."""
        found = self.sizes(index, what)
        if not tensors.is_fixed(found):
            raise UnsupportedError(f"its {what} depends on the input's values")
        return list(tensors.fixed(found))

    def result(self, x: Tensor) -> Tensor:
        """Returns a real result as the output stores it, after the fused activation."""
        return numbers.narrowed(x, self.output, self.activation)

    def moved(self, move: Callable[..., Tensor | list[Tensor]], *indices: int) -> list[Tensor]:
        """Applies an op that only moves elements: to the stored ones, if their meaning stays."""
        outputs = self.operator.outputs
        keeps = (
            all(numbers.same_form(self.input(n), y) for n in indices for y in outputs)
            and not self.activation
        )
        found = move(*(self[n] if keeps else self.real(n) for n in indices))
        results = found if isinstance(found, list) else [found]
        if len(results) != len(outputs):
            raise MisfitError(f"it has {len(outputs)} outputs, not {len(results)}")
        return (
            results
            if keeps
            else [
                numbers.narrowed(x, y, self.activation)
                for x, y in zip(results, outputs, strict=True)
            ]
        )


@dataclass(frozen=True)
class Row:
    """One accepted operator. Its lowering is also its size rule."""

    lower: Callable[[Call], Tensor | list[Tensor]]
    refuses: str = ""
    """The forms that it does not take, for the manual."""
