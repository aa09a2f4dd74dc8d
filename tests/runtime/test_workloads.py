"""Sizes and values under a workload, on signatures that are written here."""

import numpy as np
import pytest

from hoistcheck import Input, InputError, RunOptions, Workload
from hoistcheck.artifacts.records import Function, Port
from hoistcheck.runtime.inputs import prepare_call
from hoistcheck.runtime.workloads import describe_workload, list_workloads
from tests.runtime.support import with_functions


def port(name, element, *axes, **facts):
    """An axis is a size, the name of a dynamic one, or None."""
    shape = tuple(axis if isinstance(axis, int) else None for axis in axes)
    dims = tuple(axis if isinstance(axis, str) else None for axis in axes)
    return Port(name, "tensor", element, shape, dims, **facts)


def decoder(total="total", past="past", batch="batch", tokens="seq", max_context=None):
    ports = (
        port("input_ids", "i64", batch, tokens, limit=50),
        port("attention_mask", "i64", batch, total),
        port("position_ids", "i64", batch, tokens),
        port("past_key_values.0.key", "f32", batch, 2, past, 4),
        port("past_key_values.0.value", "f16", batch, 2, past, 4),
    )
    return with_functions(Function("main", ports, (), False, max_context))


DECODERS = {
    "genai": decoder(),
    "optimum": decoder("past_sequence_length + 1", "past_sequence_length"),
    "dynamo": decoder("s1 + s0", "s1", tokens="s0"),
    "one name for two lengths": decoder("seq"),
    "nameless": decoder(None, None, None, None),
}
IN_PLACE = decoder(past=32, max_context=32)
ENCODER = with_functions(
    Function(
        "main",
        (port("x", "f32", "n", "m"), port("y", "f32", "m", "n + 2"), port("z", "f32", None)),
        (),
        False,
    )
)


@pytest.mark.parametrize("kind", DECODERS)
@pytest.mark.parametrize(("step", "tokens", "context"), [("prompt", 9, 0), ("decode", 1, 9)])
def test_the_inputs_of_a_language_model_agree(kind, step, tokens, context):
    call = prepare_call(DECODERS[kind], Workload(**{step: 9}))
    ids, mask, positions, key, value = call.arrays
    assert ids.shape == (1, tokens) and 0 <= ids.min() <= ids.max() < 50
    assert mask.tolist() == [[1] * (context + tokens)]
    assert positions.tolist() == [list(range(context, context + tokens))]
    assert key.shape == value.shape == (1, 2, context, 4)
    assert (call.state_bytes, call.assumed_sizes) == (key.nbytes + value.nbytes, False)


@pytest.mark.parametrize(
    ("workload", "shapes"),
    [
        (Workload(dims={"batch": 3, "seq": 5, "past": 7}), [(3, 5), (3, 12), (3, 2, 7, 4)]),
        (Workload(dims={"batch": 3, "seq": 5, "total": 12}), [(3, 5), (3, 12), (3, 2, 7, 4)]),
        (Workload(dims={"batch": 3, "past": 7, "total": 12}), [(3, 5), (3, 12), (3, 2, 7, 4)]),
        (Workload(dims={"batch": 3}, decode=7), [(3, 1), (3, 8), (3, 2, 7, 4)]),
        (Workload(dynamic_size=6), [(6, 6), (6, 6), (6, 2, 0, 4)]),
        (Workload(inputs=[Input(np.ones((2, 5), int))]), [(2, 5), (2, 5), (2, 2, 0, 4)]),
    ],
)
def test_the_other_lengths_follow_from_those_given(workload, shapes):
    ids, mask, _, key, _ = prepare_call(decoder(), workload).arrays
    assert [ids.shape, mask.shape, key.shape] == shapes


def test_token_ids_cover_the_vocabulary():
    assert set(prepare_call(decoder(), Workload(prompt=2000)).arrays[0].ravel()) == set(range(50))


def test_a_cache_in_place_is_filled_up_to_the_context():
    _, mask, positions, key, _ = prepare_call(IN_PLACE, Workload(decode=31)).arrays
    assert (mask.shape, positions.tolist(), key.shape) == ((1, 32), [[31]], (1, 2, 32, 4))
    assert key[:, :, :31].all() and not key[:, :, 31:].any()
    assert not prepare_call(IN_PLACE, Workload(prompt=32)).arrays[3].any()


@pytest.mark.parametrize(("element", "seen", "hidden"), [("f32", 0, -1e4), ("i1", True, False)])
def test_a_square_mask_is_causal(element, seen, hidden):
    ids, _, _, key, _ = decoder().functions[0].inputs
    ports = (ids, port("attention_mask", element, "batch", 1, "seq", "total"), key)
    sizes = Workload(dims={"batch": 1, "seq": 2, "past": 1})
    mask = prepare_call(with_functions(Function("main", ports, (), False)), sizes).arrays[1]
    assert mask.tolist() == [[[[seen, seen, hidden], [seen, seen, seen]]]]


def test_axes_with_one_name_have_one_size():
    given = Workload(inputs=[Input(np.ones((3, 5)), "x")], dynamic_size=9)
    for workload in (given, Workload(dims={"n": 3, "m": 5}, dynamic_size=9)):
        call = prepare_call(ENCODER, workload)
        assert (call.shapes, call.notes) == (((3, 5), (5, 5), (9,)), ())
    call = prepare_call(ENCODER, Workload(dims={"m": 5}))
    assert (call.shapes, call.assumed_sizes) == (((1, 5), (5, 3), (1,)), True)


def test_an_axis_without_a_name_goes_by_its_place():
    ports = (port("input0", "f32", None, None), port("image", "f32", None, 3, None))
    dims = {"batch": 2, "0.1": 5, "image.2": 7, "1.0": 4}
    call = prepare_call(with_functions(Function("main", ports, (), False)), Workload(dims=dims))
    assert call.shapes == ((2, 5), (4, 3, 7))


@pytest.mark.parametrize(
    ("subject", "workload", "message"),
    [
        (ENCODER, Workload(dims={"k": 2}), "no dimension 'k'. Choose from n, m"),
        (ENCODER, Workload(dims={"n": 2}, shapes={"x": (3, 1)}), "n=2 needs .* is given 3"),
        (ENCODER, Workload(prompt=4), "no input named input_ids"),
        (decoder(tokens=8), Workload(decode=4), "decode=4 needs a size of 1 .* compiled with 8"),
        (decoder(), Workload(dims={"seq": 1, "past": 4, "total": 9}), "needs a size of 5"),
        (IN_PLACE, Workload(decode=32), "cache for 32 tokens, and this workload needs 33"),
        (IN_PLACE, Workload(dims={"seq": 1, "total": 40}), "needs 40"),
    ],
)
def test_sizes_that_cannot_be(subject, workload, message):
    with pytest.raises(InputError, match=message):
        prepare_call(subject, workload)


def listed(subject, **options):
    options = RunOptions(**options)
    return [
        describe_workload(options, each, prepare_call(subject, each))
        for each in list_workloads(subject, options)
    ]


def test_a_language_model_with_no_lengths_gets_a_prompt_and_a_next_token():
    found = [(w.name, w.kind, w.assumed_sizes) for w in listed(decoder(), dims={"batch": 2})]
    assert found == [("prompt=16", "prompt", True), ("decode=16", "decode", True)]
    assert [w.name for w in listed(decoder(past=8, max_context=8))] == ["prompt=8", "decode=7"]
    [asked] = listed(decoder(), prompt=16)
    assert not asked.assumed_sizes


def test_a_merged_decoder_reads_the_encoders_cache_only_after_its_first_call():
    ports = (
        port("input_ids", "i64", "batch", "tokens"),
        port("encoder_hidden_states", "f32", "batch", "encoder_sequence_length / 2", 8),
        port("encoder_attention_mask", "i64", "batch", "encoder_sequence_length"),
        port("past_key_values.0.decoder.key", "f32", "batch", 2, "past_decoder_length", 4),
        port("past_key_values.0.encoder.key", "f32", "batch", 2, "encoder_sequence_length_out", 4),
        port("use_cache_branch", "i1", 1),
    )
    module = with_functions(Function("main", ports, (), False))
    options = RunOptions(dims={"encoder_sequence_length": 30})
    prompt, decode = (prepare_call(module, w).arrays for w in list_workloads(module, options))
    for arrays, tokens, own, cross in ((prompt, 16, 0, 0), (decode, 1, 16, 30)):
        assert [array.shape for array in arrays[:-1]] == [
            *((1, tokens), (1, 30, 8), (1, 30)),
            *((1, 2, own, 4), (1, 2, cross, 4)),
        ]
        assert (arrays[2].all(), arrays[-1].tolist()) == (True, [bool(own)])


def test_each_entry_point_is_covered_unless_one_is_meant():
    names = ("other", "other$async", "main")
    several = with_functions(*(Function(n, (port("x", "f32", "n"),), (), "$" in n) for n in names))
    assert [w.name for w in listed(several)] == ["main", "other"]
    assert [w.name for w in listed(several, function="other")] == ["other"]
    assert [w.name for w in listed(several, shapes={"x": (2,)})] == ["main"]
    workloads = [Workload(dims={"n": 2}), Workload(function="other", name="long")]
    found = [(w.name, w.inputs) for w in listed(several, workloads=workloads, dims={"n": 7})]
    assert found == [("main n=2", ("2xf32",)), ("other n=2", ("2xf32",)), ("long", ("7xf32",))]
