"""The keys by which a tensor is recognised, in the compiler's IR and in an archive alike."""

import json
import zlib


def parameter_key(scope: str, key: str) -> str:
    """Returns the identity of a parameter."""
    return "parameter:" + json.dumps([scope, key], ensure_ascii=False)


def fingerprint(data: bytes | memoryview) -> str:
    """Returns the identity of a constant with these bytes."""
    return f"data:{len(data)}:{zlib.crc32(data):08x}{zlib.adler32(data):08x}"
