from hoistcheck.runtime.entry_points import time_in_turns


def test_rivals_take_turns_until_they_are_far_behind():
    now, order = [0.0], []
    seconds = {("a", "small"): 1, ("b", "small"): 1.25, ("c", "small"): 2, ("a", "large"): 64}

    def call(key):
        order.append(key)
        now[0] += seconds[key]

    calls = {key: lambda key=key: call(key) for key in seconds}
    times = time_in_turns(calls, rounds=3, seconds=200, clock=lambda: now[0])
    assert times == {key: [each] * (2 if key[0] == "c" else 6) for key, each in seconds.items()}
    assert order[:12] == [*seconds] * 3
