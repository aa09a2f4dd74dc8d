from hoistcheck.runtime.entry_points import time_in_turns


def test_rivals_take_turns_until_they_are_far_behind():
    now, order = [0.0], []
    seconds = {("a", "small"): 1, ("b", "small"): 1.25, ("c", "small"): 2, ("a", "large"): 64}
    seconds["d", "small"] = 16

    def call(key):
        order.append(key)
        now[0] += seconds[key]

    calls = {key: lambda key=key: call(key) for key in seconds}
    times = time_in_turns(calls, rounds=3, seconds=200, clock=lambda: now[0])
    counts = {"a": 6, "b": 6, "c": 2, "d": 1}
    assert times == {key: [each] * counts[key[0]] for key, each in seconds.items()}
    assert order[5:13] == [*seconds][:4] * 2
