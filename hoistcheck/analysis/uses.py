"""What each call does with a candidate, as far as it bears on how the candidate is widened."""

from hoistcheck.analysis.expressions import Read
from hoistcheck.analysis.records import Consumer, Use
from hoistcheck.ir.names import describe_location


def describe_use(read: Read, *, tiles_late: bool) -> Use:
    """Returns the kind of a consumer. With `tiles_late`, IREE will yet data-tile each matmul."""
    assert read.node.op
    layer = describe_location(read.op.handle.location)
    id_ = f"{read.op.position}:{read.node.op.position}"
    if contraction := read.contraction:
        return Use(
            Consumer.CONV if contraction.is_convolution else Consumer.MATMUL,
            reuse=contraction.reuse,
            innermost=contraction.spans_innermost,
            packed=contraction.is_data_tiled or (tiles_late and not contraction.is_convolution),
            layer=layer,
            id=id_,
        )
    return Use(_other_consumer(read), layer=layer, id=id_)


def _other_consumer(read: Read) -> Consumer:
    op = read.op
    if read.look_ups or (op.name == "iree_linalg_ext.gather" and op.operands[0] is read.node):
        return Consumer.GATHER
    if op.loops and not op.loops.reductions:
        return Consumer.ELEMENTWISE
    return Consumer.OTHER
