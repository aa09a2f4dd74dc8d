"""Control flow in stream IR. The tests of reports hold whole estimates against the allocator."""

import pytest

from hoistcheck.ir.mlir_io import opened
from hoistcheck.runtime.estimates import estimate_memory


def take(name, size):
    return (
        f"%{name}, %t{name} = stream.resource.alloca uninitialized : "
        f"!stream.resource<transient>{{%{size}}} => !stream.timepoint\n"
    )


def free(name, size):
    return (
        f"%f{name} = stream.resource.dealloca %{name} : "
        f"!stream.resource<transient>{{%{size}}} => !stream.timepoint\n"
    )


@pytest.mark.parametrize(
    ("body", "peak"),
    [
        (take("a", "big") + free("a", "big") + take("b", "small") + take("c", "small"), 1000),
        (take("a", "big") + take("b", "small") + free("a", "big"), 1010),
        ("%n = arith.muli %rows, %small : index\n" + take("a", "n"), 70),
        (f"scf.if %flag {{ {take('a', 'small')} }} else {{ {take('b', 'big')} }}", 1000),
        (
            "%many = arith.cmpi ugt, %rows, %small : index\n"
            f"scf.if %many {{ {take('a', 'big')} }} else {{ {take('b', 'small')} }}",
            10,
        ),
        (take("a", "small") + "util.call @helper(%big) : (index) -> ()", 1010),
        (
            f"cf.br ^head\n^head:\ncf.cond_br %flag, ^body, ^end\n^body:\n{take('a', 'small')}"
            f"cf.br ^head\n^end:\n{take('b', 'big')}",
            1010,
        ),
        (take("a", "given"), None),
    ],
)
def test_the_peak(tmp_path, body, peak):
    (tmp_path / "stream.mlir").write_text(f"""
    util.func private @helper(%size: index) {{ {take("h", "size")} util.return }}
    util.func @main(%x: !hal.buffer_view, %flag: i1, %given: index) {{
      %big = arith.constant 1000 : index
      %small = arith.constant 10 : index
      %rows = hal.buffer_view.dim<%x : !hal.buffer_view>[0] : index
      {body}
      util.return
    }}""")
    with opened(tmp_path / "stream.mlir") as module:
        assert estimate_memory(module, "main", [(7, 3), (), ()]).scratch_bytes == peak
