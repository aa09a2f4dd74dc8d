import pytest

from hoistcheck.profiling.layers import Layer
from hoistcheck.profiling.recording import Call, Span, Submission
from hoistcheck.profiling.schedule import Command, Range, Schedule
from hoistcheck.profiling.times import share_time, time_rows


def submitted(start, end, *spans):
    return Submission(start, end, tuple(Span(*span) for span in spans))


def seconds(buffers, *calls):
    return {row.name: row.seconds for row in time_rows(share_time(Schedule(buffers), calls), {})}


def test_layers_that_share_an_export_are_told_apart_by_their_order():
    buffers = [[Command("a", "k"), Command("b", "k")], [Command("c", "k"), Command("d", "k")]]
    first = submitted(0, 3, ("k", 0, 1), ("k", 1, 3))
    second = submitted(3, 10, ("k", 3, 6), ("k", 6, 10))
    found = seconds(buffers, Call(10.5, [first, second]))
    assert list(found.items()) == [("d", 4), ("c", 3), ("b", 2), ("a", 1), ("[runtime]", 0.5)]


def test_a_loop_adds_up_and_an_unknown_dispatch_is_bracketed():
    turns = [submitted(n, n + 1, ("main_dispatch_7_mul", n, n + 1)) for n in range(3)]
    call = Call(5, [*turns, submitted(3, 5, ("main_dispatch_9_exp_4xf32", 3, 5))])
    found = seconds([[Command("body", "main_dispatch_6_mul")]], call)
    assert found == {"body": 3, "[exp_4xf32]": 2, "[runtime]": 0}


def test_threads_share_the_time_in_which_they_overlap():
    call = Call(6, [submitted(0, 6, ("k", 0, 4), ("k", 2, 6))])
    assert seconds([[Command("a", "k"), Command("b", "k")]], call) == {
        "a": 3,
        "b": 3,
        "[runtime]": 0,
    }


def test_copies_get_the_time_between_dispatches_by_their_size():
    small, large = (Command(name, writes=(Range("x", 0, n),)) for name, n in (("s", 1), ("l", 3)))
    call = Call(11, [submitted(0, 11, ("k", 1, 2), ("k", 10, 11))])
    found = seconds([[Command("a", "k"), small, large, Command("b", "k")]], call)
    assert found == {"l": 6, "s": 2, "a": 1, "b": 1, "[runtime]": 1}


def test_an_interruption_does_not_make_a_layer_slow():
    def call(a, b, c):
        spans = ("k", 0, a), ("k", a, a + b), ("k", a + b, a + b + c)
        return Call(a + b + c, [submitted(0, a + b + c, *spans)])

    buffers = [[Command(name, "k") for name in "abc"]]
    found = seconds(buffers, call(11, 1, 3), call(1, 11, 3), call(1, 1, 13))
    assert found == pytest.approx({"a": 3, "b": 3, "c": 9, "[runtime]": 0})


def test_a_buffer_counts_once_and_a_table_not_at_all():
    weight = Range("constants", 0, 1000)
    panels = [Command("a", "k", (weight,), (Range("slab", 10 * n, 10),)) for n in range(2)]
    shares = dict.fromkeys([*panels, Command("b", "k", (weight,), looks_up=True)], 1.0)
    a, b = time_rows(shares, {"a": Layer(flops=8, weight="w", method="fused")})
    assert (a.moved_bytes, a.dispatches, a.flops, a.weight, b.moved_bytes) == (
        1020,
        2,
        8,
        "w",
        None,
    )
