"""The refusal that lifting, layouts and fusion share."""


class UnsupportedError(Exception):
    """Some IR has no term, or a term has no kernel. The message says why, for a user."""
