import random

from hoistcheck.profiling.liveness import Memory


def run(memory, layer, reads, writes):
    memory.begin_step(layer)
    for each in reads:
        memory.read(*each, updates=each in writes)
    for each in writes:
        memory.write(*each, layer)


def test_a_tensor_lives_from_its_write_to_its_last_read_and_a_result_throughout():
    memory = Memory()
    memory.allocate("result", 10, "?", transient=False)
    memory.allocate("slab", 300, "?", transient=True)
    a, b, c = ("slab", 0, 100), ("slab", 100, 200), ("slab", 0, 50)
    run(memory, "a", [("input", 0, 7)], [a])
    run(memory, "b", [a], [b])
    run(memory, "c", [b], [c])
    run(memory, "d", [c], [("result", 0, 10)])
    memory.release("slab")
    memory.finish()
    assert (memory.live(), memory.allocated) == ([110, 310, 260, 60], [310] * 4)
    assert list(memory.alive_in(2)) == [("b", 200), ("c", 50), ("d", 10)]


def test_parts_of_a_filled_tensor_and_an_update_of_stale_bytes():
    memory = Memory()
    memory.allocate("slab", 200, "?", transient=True)
    whole, part, other = ("slab", 0, 100), ("slab", 20, 30), ("slab", 100, 100)
    run(memory, "fill", [], [whole])
    run(memory, "insert", [part], [part])
    run(memory, "use", [whole], [other])
    run(memory, "wait", [other], [])
    run(memory, "reuse", [whole], [whole])
    memory.finish()
    assert dict(memory.alive_in(2)) == {"fill": 70, "insert": 30, "use": 100}
    assert memory.live() == [100, 100, 200, 100, 100]


def test_a_peak_between_two_steps_has_a_step():
    memory = Memory()
    memory.allocate("first", 100, "?", transient=True)
    run(memory, "a", [], [("first", 0, 100)])
    memory.allocate("second", 50, "?", transient=True)
    memory.release("first")
    run(memory, "b", [], [("second", 0, 50)])
    memory.finish()
    assert memory.allocated == [100, 150, 50]


def test_no_more_is_alive_than_is_allocated():
    generator = random.Random(0)

    def some_range():
        offset = generator.randrange(64)
        return generator.choice("abc"), offset, generator.randint(0, 64 - offset)

    for _ in range(100):
        memory = Memory()
        for name in "abc":
            memory.allocate(name, 64, name, transient=name != "c")
        for step in range(20):
            run(memory, str(step), [some_range(), some_range()], [some_range(), some_range()])
        memory.finish()
        for step, live in enumerate(memory.live()):
            assert 0 <= live == sum(size for _, size in memory.alive_in(step)) <= 192
