"""The failures that hoistcheck reports. A message names the file, the cause and the way out."""


class HoistcheckError(Exception):
    """The base of every expected failure. `status` is the command line's exit code."""

    status = 3


class CheckError(HoistcheckError):
    """A budget, an audit or an output comparison failed. The exit code is 1."""

    status = 1


class InputError(HoistcheckError):
    """A file or an argument cannot be used. The exit code is 2."""

    status = 2


class ToolError(HoistcheckError):
    """The compiler, the runtime or the operating system failed. The exit code is 3."""

    status = 3
