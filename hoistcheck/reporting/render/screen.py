from hoistcheck.support.terminal import Screen, quote

__all__ = ["Screen", "quote"]
