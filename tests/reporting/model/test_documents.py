import json
import random

import pytest

from hoistcheck.reporting.model.documents import is_report, json_schema, read_report
from hoistcheck.reporting.model.settings import View
from hoistcheck.reporting.render.markdown import render_report
from hoistcheck.reporting.render.spreadsheet import render_csv
from hoistcheck.support.errors import InputError
from tests.reporting.support import AWKWARD, SCHEMA_FILE, saved, widening


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_report_comes_back_as_it_was_saved(tmp_path, encoding):
    report, path = widening(*AWKWARD, model="caf\udce9.onnx"), tmp_path / "no-suffix"
    path.write_text(json.dumps(report.to_json(), indent=1), encoding=encoding, newline="\r\n")
    assert is_report(path)
    assert read_report(path) == report


def test_mlir_that_opens_with_metadata_is_no_report(tmp_path):
    (tmp_path / "model").write_text("{-# dialect_resources: {} #-}\nmodule {}")
    assert not is_report(tmp_path / "model")


def test_the_published_schema_has_the_records_keys():
    def keys(schema):
        records = schema["$defs"] | {"": schema}
        return {
            name: set(each.get("properties", each.get("enum"))) for name, each in records.items()
        }

    assert keys(json.loads(SCHEMA_FILE.read_text())) == keys(json_schema())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"schema": 1', '"schema": 2', "format version 2.*Upgrade"),
        ('"builds"', '"other"', "is not a report"),
        ('"file_bytes": 5000', '"file_bytes": 5001', "do not add up to the file under stock"),
        ('"file_bytes": 5000', '"file_bytes": "big"', r"builds\.0\.rows\.2\.file_bytes"),
        ('"file_bytes": 5000', '"file_bytes": 1e999', "out of range"),
        ('"latency_seconds": 1.0,', '"latency_seconds": NaN,', "out of range"),
        ('"latency_seconds": 1.0,', '"latency_seconds": 0,', "took no time"),
        ('"inputs": [0]', '"inputs": [7]', "chain of a is broken"),
        ('"placement": "fold"', '"placement": "up"', "placement"),
    ],
)
def test_a_damaged_report_gets_a_short_error(tmp_path, old, new, message):
    path = saved(tmp_path / "r.json", widening("a", "b"))
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(InputError, match=message) as caught:
        read_report(path)
    assert str(caught.value).startswith(str(path)) and "\n" not in str(caught.value)


def test_a_report_that_is_cut_off_or_changed_is_refused_or_renders(tmp_path):
    path, rng = saved(tmp_path / "r.json", widening("a", "b")), random.Random(0)
    text = path.read_text()
    for end in (0, 1, *rng.sample(range(len(text)), 10)):
        path.write_text(text[:end])
        with pytest.raises(InputError, match=r"empty|cut off"):
            read_report(path)
    rendered = 0
    for _ in range(60):
        node = document = json.loads(text)
        while True:
            key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
            key = "builds" if node is document else key
            if not isinstance(node[key], dict | list) or not node[key] or rng.random() < 0.1:
                break
            node = node[key]
        node[key] = rng.choice((None, 0, -1, "", [], 2**62))
        path.write_text(json.dumps(document))
        try:
            report = read_report(path)
        except InputError:
            continue
        rendered += "hoisting" in render_report(report, View()) and bool(render_csv(report, View()))
    assert rendered > 5
