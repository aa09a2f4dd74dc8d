"""Choosing the front end for a file."""

import numpy as np
import pytest

import hoistcheck
from hoistcheck.frontend import source
from hoistcheck.frontend.base import Frontend, Source
from tests.programs import Program, measured


class NpyFrontend(Frontend):
    """A toy format: a .npy file of i8 is one layer, whose weight is named after the file."""

    def recognises(self, head, path):
        return head.startswith(b"\x93NUMPY")

    def open(self, path, label, options, folder):
        weight, p = np.load(path), Program()
        wide = p.cast(p.constant(weight, name=path.stem), "sitofp", "f32")
        result = p.matmul(p.argument((1, len(weight))), wide)
        return Source(p.save(folder, result), label, self, imported=True)


@pytest.mark.compiles
def test_a_new_format_takes_one_class_and_one_line(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "FRONTENDS", [NpyFrontend(), *source.FRONTENDS])
    weight = np.random.default_rng(0).integers(-128, 128, (64, 64), np.int8)
    row = np.arange(64, dtype=np.float32)[None]
    np.save(tmp_path / "layer.npy", weight)

    build = hoistcheck.compile(tmp_path / "layer.npy", tmp_path / "layer.vmfb")

    (outcome,) = measured(build.output, inputs=[hoistcheck.Input(row)])
    np.testing.assert_array_equal(outcome.outputs[0], row @ weight)
    assert outcome.measurement.embedded_bytes == weight.nbytes
    assert [entry.candidate.name for entry in build.plan.entries] == ["layer"]
