import random
import zipfile
from dataclasses import replace

import numpy as np
import pytest

import hoistcheck
from hoistcheck.artifacts.container import open_container
from hoistcheck.artifacts.devices import DeviceChoice
from hoistcheck.artifacts.interface import Interface, PortInfo
from hoistcheck.artifacts.module import read_module
from hoistcheck.artifacts.parameters import ParameterUse, used_bytes
from hoistcheck.runtime.host import choose_driver, other_drivers, why_not_runnable
from hoistcheck.support.errors import InputError
from tests.calling.models import reflected
from tests.runtime.support import (
    CPU,
    LLVM,
    NOT_ZIP,
    PARAMETER_DIES,
    SCALED,
    TORCH,
    VMVX,
    WEIGHT,
    build,
    scaled_by,
)

pytestmark = pytest.mark.compiles

TARGETS = {
    "embedded-elf-": CPU,
    "vmvx-bytecode-fb": VMVX,
    "cuda-nvptx-fb": ("--iree-hal-target-device=cuda",),
    "rocm-hsaco-fb": ("--iree-hal-target-device=hip", "--iree-rocm-target=gfx942"),
    "vulkan-spirv-fb": ("--iree-hal-target-device=vulkan",),
}


def constants(module):
    data = module.path.read_bytes()
    return [data[segment.offset : segment.offset + segment.length] for segment in module.constants]


def with_other_bytecode_version(path):
    """Returns a copy of a module that claims to be from another release."""
    from flatbuffers.table import Table

    with open_container(path) as (_, container):
        data = bytearray(path.read_bytes())
    root = Table(data, Table(data, 0).Indirect(container.flatbuffer.offset + 4))
    data[root.Pos + root.Offset(4 + 2 * 13) + 2] += 1
    copy = path.with_name("other.vmfb")
    copy.write_bytes(data)
    return copy


@pytest.mark.parametrize("name", TARGETS)
def test_tells_code_from_constants(tmp_path, name):
    module = read_module(build(tmp_path, SCALED, *TARGETS[name]))
    assert constants(module) == [WEIGHT.astype(np.float32).tobytes()]
    assert [found[: len(name)] for found in module.formats] == [name]
    with zipfile.ZipFile(module.path) as archive, open_container(module.path) as (_, container):
        executable = archive.infolist()[-1].file_size
    assert module.code_bytes == executable + container.bytecode.length
    assert module.padding_bytes < 3 * 68
    assert 0 < module.metadata_bytes < 8000
    assert sum(row.file_bytes for row in module.rows()) == module.path.stat().st_size


@pytest.mark.parametrize("name", TARGETS)
def test_reads_a_module_of_another_release_by_content(tmp_path, name):
    module = read_module(build(tmp_path, SCALED, *TARGETS[name]))
    other = read_module(with_other_bytecode_version(module.path))
    assert "version" in why_not_runnable(other)
    assert (other.rows(), other.formats) == (module.rows(), module.formats)


def test_a_zip_and_a_plain_flatbuffer_hold_the_same(tmp_path):
    zipped = read_module(build(tmp_path, SCALED))
    plain = read_module(build(tmp_path, SCALED, *CPU, NOT_ZIP, name="plain.vmfb"))
    assert not zipfile.is_zipfile(plain.path)
    assert constants(plain) == constants(zipped)
    assert (plain.code_bytes, plain.functions) == (zipped.code_bytes, zipped.functions)


@pytest.mark.parametrize("start", [b"\x7fELF", b"text"])
def test_a_weight_that_looks_like_something_else_is_a_constant(tmp_path, start):
    data = start + b"abcdefgh" * 127 + b"1234"
    source = scaled_by(np.frombuffer(data, np.float32)).replace("64x64", "16x16")
    assert constants(read_module(build(tmp_path, source, *VMVX))) == [data]


def test_inline_execution_is_read_but_not_run(tmp_path):
    module = read_module(build(tmp_path, SCALED, *CPU, "--iree-execution-model=inline-dynamic"))
    assert module.formats[0].startswith("embedded-elf-")
    assert "needs the runtime module 'hal_" in why_not_runnable(module)


def test_parameter_tables_are_not_constants(tmp_path):
    module = read_module(build(tmp_path, PARAMETER_DIES))
    assert module.embedded_bytes == 0
    assert module.parameters == (ParameterUse("model", "w", 0, 4096, copied=False),)


def test_overlapping_ranges_of_a_parameter_count_once():
    ranges = [("a", 0, 100), ("a", 10, 20), ("a", 90, 20), ("a", 200, 5), ("b", 0, 7)]
    assert used_bytes(ParameterUse("", *fields, False) for fields in ranges) == 122


def test_recovers_the_signature_of_a_torch_module(tmp_path):
    functions = {f.name: f for f in read_module(build(tmp_path, TORCH)).functions}
    assert {name: f.asynchronous for name, f in functions.items()} == {
        "forward": False,
        "forward$async": True,
    }
    for function in functions.values():
        assert [port.type for port in function.inputs] == ["?x8xi64", "tensor", "2xf16"]
        assert len(function.results) == 2


def test_knows_what_can_run_here(tmp_path):
    native = build(tmp_path, SCALED, *LLVM, "--iree-llvmcpu-target-cpu=host")
    assert why_not_runnable(read_module(native)) is None
    assert why_not_runnable(read_module(build(tmp_path, SCALED, *VMVX))) is None
    riscv = (*CPU, "--iree-llvmcpu-target-triple=riscv64", "--iree-llvmcpu-target-abi=lp64d")
    foreign = build(tmp_path, SCALED, *riscv, "--iree-llvmcpu-target-cpu-features=+m,+f,+d")
    assert "its code is embedded-elf-riscv_64" in why_not_runnable(read_module(foreign))


def test_a_cpu_without_a_feature_cannot_run_it(tmp_path, monkeypatch):
    flags = ("--iree-llvmcpu-target-triple=x86_64", "--iree-llvmcpu-target-cpu=cascadelake")
    module = read_module(build(tmp_path, SCALED, *LLVM, *flags))
    absent = {"avx512vnni", "amx-tile"}
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr("hoistcheck.calling.drivers.absent_features", lambda: absent)
    assert (
        why_not_runnable(module) == "it was compiled for AVX-512 (avx512vnni), which this CPU lacks"
    )
    absent.remove("avx512vnni")
    assert why_not_runnable(module) is None


def test_each_device_gets_a_driver(tmp_path):
    local, other = DeviceChoice("local"), DeviceChoice("cuda", 1)
    module = read_module(build(tmp_path, SCALED))
    assert (module.needs, other_drivers(module, "local-task")) == (((local,),), ())
    assert other_drivers(replace(module, needs=((other, local),)), "local-sync") == ()
    both = replace(module, needs=((other,), (local,)), devices=("local*", "cuda"))
    assert (choose_driver(both), other_drivers(both, "cuda")) == ("cuda", ("cuda", "local-sync"))


def test_the_driver_follows_the_target(tmp_path):
    cuda = read_module(build(tmp_path, SCALED, *TARGETS["cuda-nvptx-fb"]))
    assert choose_driver(cuda) == "cuda"
    assert choose_driver(cuda, "cuda://1") == "cuda://1"
    with pytest.raises(InputError, match="compiled for cuda, not local-task"):
        choose_driver(cuda, "local-task")
    with pytest.raises(InputError, match="not a driver"):
        choose_driver(cuda, "cpu")


@pytest.mark.parametrize("flags", [CPU, (*CPU, NOT_ZIP)], ids=["zip", "plain"])
def test_every_cut_is_an_error(tmp_path, flags):
    path = build(tmp_path, SCALED, *flags)
    data = path.read_bytes()
    for size in [*range(80), *range(80, len(data), 211), len(data) - 1]:
        path.write_bytes(data[:size])
        with pytest.raises(InputError, match=r"module\.vmfb is (empty|cut off|not a compiled)"):
            read_module(path)


@pytest.mark.parametrize("flags", [CPU, (*CPU, NOT_ZIP)], ids=["zip", "plain"])
def test_damage_gives_a_short_error_or_sound_rows(tmp_path, flags):
    path = build(tmp_path, PARAMETER_DIES, *flags)
    data, rng, rejected = path.read_bytes(), random.Random(0), 0
    for _ in range(120):
        path.write_bytes(damage(data, rng))
        try:
            rows = read_module(path).rows()
        except InputError as error:
            assert len(str(error)) < len(str(path)) + 300
            rejected += 1
        else:
            assert min(row.file_bytes for row in rows) >= 0
            assert sum(row.file_bytes for row in rows) == len(data)
    assert 20 < rejected < 120


def damage(data, rng):
    result = bytearray(data)
    for _ in range(rng.choice([1, 2, 8])):
        at = rng.randrange(*rng.choice([(0, 256), (0, len(data)), (len(data) - 256, len(data))]))
        result[at] = rng.choice([0, 255, rng.randrange(256)])
    return result


def test_an_input_takes_a_size_that_only_the_interface_knows(tmp_path):
    ports = (PortInfo("x", shape=(None, 3)),), (PortInfo("y"),)
    (tmp_path / "a.mlir").write_text(
        f"util.func public @main(%x: tensor<?x?xf32>) -> tensor<?x?xf32> "
        f"{reflected(Interface(*ports))} {{ util.return %x : tensor<?x?xf32> }}"
    )
    hoistcheck.compile(tmp_path / "a.mlir", tmp_path / "a.vmfb", "stock", flags=VMVX)
    assert hoistcheck.load(tmp_path / "a.vmfb").inputs[0].sizes == (None, 3)
