"""Why an operation cannot be lowered."""


class LoweringError(Exception):
    """The message is a clause about one operator, such as `its axis is an input`."""


class UnsupportedError(LoweringError):
    """The operator is valid, but this form of it has no lowering."""


class MisfitError(LoweringError):
    """The operands do not fit the operator, whatever a call passes."""
