"""Why an operation cannot be lowered."""

ABOUT_VALUES = "cannot take its input"
"""What a call's failure says if the values of a tensor are at fault, and not its sizes."""


class LoweringError(Exception):
    """The message is a clause about one operator, such as `its axis is an input`."""


class UnsupportedError(LoweringError):
    """The operator is valid, but this form of it has no lowering."""


class MisfitError(LoweringError):
    """The operands do not fit the operator, whatever a call passes."""
