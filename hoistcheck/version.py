"""The versions that every saved result carries."""

__version__ = "0.2.0"


def tool_versions() -> dict[str, str]:
    """Returns the installed versions of hoistcheck and of IREE's two wheels."""
    from importlib.metadata import version

    wheels = ("iree-base-compiler", "iree-base-runtime")
    return {"hoistcheck": __version__} | {wheel: version(wheel) for wheel in wheels}
