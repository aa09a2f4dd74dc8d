import random
from dataclasses import replace

import pytest

from hoistcheck import InputError, load_policy
from hoistcheck.policy.model import BUILT_IN
from hoistcheck.policy.rules import BitExtension, Budget, Duplicate, Size
from hoistcheck.support.units import exact_size, parse_size
from tests.programs import policy_file

# Version 1 as released. It must open, with this meaning, in every later release.
VERSION_1 = """version = 1
extends = "compact"
description = "é"
flags = ["--iree-opt-level=O2"]
widen = "just-in-time"
scratch-limit = "2 MiB"

[costs]
scratch-ns = 0.5

[rules.budget]
allowance = "24MB"

[rules.size]
threshold = 1_000
max-growth = 2

[rules.bit-extension]
placement = "load"

[rules.duplicate]
tolerance = "1 KiB"
min-share = 0.5

[[override]]
name = "a*"
id = "0123456789"
type = ["i8"]
consumer = "matmul"
min-size = 1
max-size = "1 GB"
placement = "inline"
widen = "fused"
"""


def load(tmp_path, data):
    path = tmp_path / "my policy é.txt"
    path.write_bytes(data)
    return load_policy(path)


def test_version_1(tmp_path):
    policy = load(tmp_path, VERSION_1.encode())
    assert policy.rules == (
        Budget(24_000_000),
        Size(1000, 2),
        BitExtension("load"),
        Duplicate(1024, 0.5),
    )
    assert (policy.flags, policy.widen) == (("--iree-opt-level=O2",), "just-in-time")
    assert (policy.scratch_limit, policy.costs.scratch_ns) == (2 << 20, 0.5)
    (override,) = policy.overrides
    assert (override.name, override.id, override.type) == (("a*",), ("0123456789",), ("i8",))
    assert (override.consumer, override.min_size, override.max_size) == (("matmul",), 1, 10**9)
    assert (override.placement, override.widen) == ("inline", "fused")


@pytest.mark.parametrize(
    "data",
    [
        VERSION_1.encode("utf-8-sig"),
        VERSION_1.encode("utf-16"),
        VERSION_1.replace("\n", "\r\n").encode(),
        VERSION_1.replace("version", "Version").replace('"load"', '"LOAD"').encode(),
        VERSION_1.replace("min-size", "min_size").replace('"compact"', '"Compact"').encode(),
        VERSION_1.replace('"24MB"', '" 24 mb "').replace("1_000", '"1_000"').encode(),
    ],
    ids=["bom", "utf-16", "crlf", "case", "underscore", "sizes"],
)
def test_a_file_as_people_save_it(tmp_path, data):
    assert load(tmp_path, data) == load(tmp_path, VERSION_1.encode())


@pytest.mark.parametrize("name", BUILT_IN)
def test_extending_a_built_in_policy_changes_nothing_by_itself(tmp_path, name):
    child = load_policy(policy_file(tmp_path, "", name))
    assert replace(child, name=name, description="") == replace(load_policy(name), description="")


def test_a_child_refines_its_parent(tmp_path):
    (tmp_path / "sub").mkdir()
    parent = (
        'flags = ["--a=1", "--b"]\n[rules.size]\nthreshold = 5\n[[override]]\nplacement = "fold"'
    )
    policy_file(tmp_path, parent, name="parent.toml")
    child = """flags = ["--a=2"]
    rules.size.max-growth = 2
    rules.duplicate.enabled = false
    override = [{placement = "load"}]"""
    policy = load_policy(policy_file(tmp_path / "sub", child, "../parent.toml"))
    assert policy.rules == (Size(5, 2), BitExtension())
    assert [override.placement for override in policy.overrides] == ["load", "fold"]
    assert policy.flags == ("--b", "--a=2")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ('extends = "compact"', r"version is missing\. Put `version = 1` first"),
        ("version = 2", "format version 2.*Upgrade"),
        ("version = 1\nextends = ", "is not TOML"),
        ("version = 1\nx = " + "[" * 5000, "is not TOML"),
        ('version = 1\nextends = "compakt"', "Did you mean 'compact'"),
        ('version = 1\nextends = "my policy é.txt"', "extends itself"),
        (
            "version = 1\n[rules.size]\ntreshold = 1",
            "rules.size.treshold. Did you mean 'threshold'",
        ),
        ("version = 1\n[rules.bitextension]", "Did you mean 'bit-extension'"),
        ('version = 1\n[rules.size]\nthreshold = "1,5 MB"', "'1,5 MB' is not a size"),
        ("version = 1\n[rules.budget]", "needs a size"),
        ('version = 1\n[override]\nplacement = "fold"', "double brackets"),
        ('version = 1\n[[override]]\nname = "w"', "override 1: it sets nothing"),
        ('version = 1\n[[override]]\nname = []\nplacement = "fold"', "override 1.name"),
        ('version = 1\nwiden = "fused"', "no rule or override"),
        ('version = 1\nflags = ["-o x"]', "one word"),
        ('version = 1\nwidn = 1\n[[override]]\nplacement = "fodl"', "2 mistakes"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_mistake_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message) as caught:
        load(tmp_path, text.encode())
    assert "my policy é.txt" in str(caught.value)


def test_a_damaged_policy_loads_or_gets_an_input_error(tmp_path):
    rng, refused = random.Random(0), 0
    values = [
        "1",
        "-1",
        "nan",
        "true",
        "[]",
        "[[1]]",
        "{}",
        '""',
        '"\\u0000"',
        "2026-01-01",
        "1e99",
    ]
    for _ in range(300):
        lines = VERSION_1.splitlines()
        number = rng.randrange(len(lines))
        lines[number] = f"{lines[number].partition('=')[0].strip('[]')} = {rng.choice(values)}"
        try:
            load(tmp_path, "\n".join(lines).encode())
        except InputError:
            refused += 1
    assert 150 < refused < 300


def test_sizes_survive_printing():
    rng = random.Random(0)
    for _ in range(500):
        size = rng.randrange(5000) * rng.choice([1, 1000, 1024, 10**6, 1 << 20, 1 << 30])
        assert parse_size(exact_size(size).replace(",", "_")) == size


@pytest.mark.parametrize("text", ["", "-1", "1.5", "1e3", "24 M", "MB", "1 2", "١٢", "1__0", True])
def test_what_is_no_size(text):
    with pytest.raises(ValueError, match=r"size|whole number"):
        parse_size(text)
