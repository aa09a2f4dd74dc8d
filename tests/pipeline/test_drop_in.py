"""hoistcheck-compile in iree-compile's place."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import hoistcheck
from hoistcheck.artifacts.module import read_module
from hoistcheck.cli import compile_main
from hoistcheck.toolchain.compiler import Compiler
from hoistcheck.toolchain.flags import PHASES
from tests.programs import HOST, command, layers, measured, policy_file

pytestmark = pytest.mark.compiles

STOCK = Compiler.find().path
WRAPPER = Path(sys.executable).with_name("hoistcheck-compile")
NARROW, WIDE = 64 * 64 + 64 * 4, 64 * 64 * 4
LLVM = " ".join(HOST[:2])
CPU = " ".join(HOST)

# A command line, and what its output holds under the default policy.
TABLE = [
    (f"model.mlir {CPU} -o out", "module"),
    (f"{CPU} -o=out -- model.mlir", "module"),
    ("@flags.rsp", "module"),
    (f"- {CPU}", "module"),
    (f"model.mlir -o - {CPU.replace('--', '-').replace('=', ' ')} -iree-opt-level O2", "module"),
    (f"model.mlir {CPU} -o out --iree-vm-emit-polyglot-zip=false --mlir-timing", "module"),
    (f"model.mlir {CPU} -o out --dump-compilation-phases-to=phases", "module"),
    (
        f"model.mlir {CPU} -o out --iree-scheduling-dump-statistics-format=csv "
        "--iree-scheduling-dump-statistics-file=statistics.csv",
        "module",
    ),
    (
        f"model.mlir {CPU} -o out --iree-llvmcpu-link-embedded=false --iree-llvmcpu-link-static "
        "--iree-llvmcpu-static-library-output-path=library.o",
        "module",
    ),
    (f"model.mlir {CPU} -output-format=vm-asm -o out", "vm text"),
    (f"model.mlir {CPU} --output-format vm-c --iree-vm-target-index-bits=32 -o out", "c"),
    (f"model.mlir {CPU} --compile-to=flow --mlir-elide-elementsattrs-if-larger=8", "ir"),
    (f"pieces.mlir {CPU} --split-input-file --compile-to=flow", "ir"),
    (f"model.mlir {CPU} --compile-mode=precompile -o out", "ir"),
    (f"model.mlir {CPU} --compile-from=flow -o out", "refused"),
    ("model.mlir -o out", "rejected"),
    (f"broken.mlir {CPU} -o out", "rejected"),
    (f"model.mlir {CPU} --no-such-flag -o out", "rejected"),
]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    text = layers(tmp_path).read_text()
    (tmp_path / "broken.mlir").write_text(text[: len(text) // 2])
    (tmp_path / "pieces.mlir").write_text(f"{text}// -----\n{text.replace('@main', '@other')}")
    (tmp_path / "flags.rsp").write_text(f'"model.mlir"\r\n{CPU}\n-o out')
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run(program, line, capture=None, **environment):
    """Returns the status, the output wherever it went, stderr, and the other files written.

    Given `capture`, the wrapper runs in this process, unless it must read stdin.
    """
    before = set(Path().iterdir())
    if capture and not line.removeprefix("--policy=stock ").startswith("- "):
        done = subprocess.CompletedProcess(
            line, *command(capture, *line.split(), entry=compile_main)
        )
    else:
        with Path("model.mlir").open("rb") as stdin:
            options = {"stdin": stdin, "capture_output": True, "env": os.environ | environment}
            done = subprocess.run([program, *line.split()], **options)
    made = {path.name for path in set(Path().iterdir()) - before}
    output = Path("out").read_bytes() if "out" in made else done.stdout
    subprocess.run(["rm", "-rf", "--", *made], check=True)
    return done.returncode, output, done.stderr.decode(), made - {"out"}


@pytest.mark.parametrize(("line", "kind"), TABLE, ids=lambda v: v.replace(CPU, "CPU")[:60])
def test_a_command_line_through_both_programs(folder, capfdbinary, line, kind):
    status, expected, _, files = run(STOCK, line)
    same_status, same, _, same_files = run(WRAPPER, f"--policy=stock {line}", capfdbinary)
    if kind == "c":
        # iree-compile itself numbers the C variables differently in each run.
        same, expected = (re.sub(rb"\bv\d+\b", b"v", text) for text in (same, expected))
    assert (same_status, same, same_files) == (status, expected, files)
    assert (status != 0) == (kind in ("rejected", "refused"))

    our_status, output, error, our_files = run(WRAPPER, line, capfdbinary)
    assert "Traceback" not in error
    assert our_files == files
    assert our_status == (2 if kind == "refused" else status)
    if kind == "refused":
        assert "cannot be enforced" in error
    elif kind == "rejected":
        assert "To reproduce: " in error
        assert len(error) < 4000
    elif kind == "module":
        Path("module.vmfb").write_bytes(output)
        assert read_module(Path("module.vmfb")).embedded_bytes == NARROW
    elif kind == "ir":
        assert (b"tensor<64x64xf32>" in expected, b"tensor<64x64xi8>" in expected) == (True, False)
        assert output.count(b"func public") == expected.count(b"func public")
        assert b"tensor<4096xi8>" in output
        stored_wide = re.compile(rb"dense(_resource)?<[^>]*> : tensor<64x64xf32>")
        assert stored_wide.search(expected)
        assert not stored_wide.search(output)
    elif kind == "c":
        arrays = (
            re.findall(rb"uint8_t \w+\[\d*\] = \{(.*?)\}", text) for text in (expected, output)
        )
        stock, ours = ({array.count(b",") + 1 for array in each} for each in arrays)
        assert (WIDE in stock, WIDE in ours, NARROW in ours) == (True, False, True)
    else:
        assert len(output) < len(expected) - (WIDE - NARROW)


@pytest.fixture
def three_layers(folder):
    """Returns the arguments that widen them just in time."""
    layers(folder, "a", "b", "c", size=160)
    return *HOST, f"--policy={policy_file(folder, 'widen = ' + repr('just-in-time'))}"


def assert_compact_and_in_order(*modules):
    for outcome in measured(*map(Path, modules)):
        assert outcome.measurement.constants_bytes == 3 * (160 * 160 + 160 * 4)
        assert outcome.measurement.scratch_bytes < 2 * 160 * 160 * 4


def test_stopping_and_resuming_at_each_phase(three_layers, capsys):
    """Each phase is both written and resumed from, on one way from the model to the module."""
    stages = ["model.mlir", *(f"{phase}.mlir" for phase in PHASES[1:-1]), "out"]
    for number in range(len(PHASES) - 1):
        words = f"--compile-from={PHASES[number]}", f"--compile-to={PHASES[number + 1]}"
        files = stages[number], "-o", stages[number + 1]
        status, _, error = command(capsys, *files, *words, *three_layers, entry=compile_main)
        assert status == 0, error
    for words in (
        ("global-optimization.mlir", "--compile-from=global-optimization", "-o", "resumed"),
        ("model.mlir", "--compile-to=dispatch-creation", "-o", "stage.mlir"),
        ("stage.mlir", "--compile-from=dispatch-creation", "-o", "stopped"),
    ):
        assert command(capsys, *words, *three_layers, entry=compile_main)[0] == 0
    assert_compact_and_in_order("out", "resumed", "stopped")


def test_iree_compile_resumes_from_our_dumps(three_layers, capsys):
    dump = "--dump-compilation-phases-to"
    subprocess.run([STOCK, "model.mlir", *HOST, f"{dump}=stock", "-o", "out"], check=True)
    words = "model.mlir", f"{dump}=ours", "-o", "out"
    assert command(capsys, *words, *three_layers, entry=compile_main)[0] == 0
    stock, ours = ({path.name for path in Path(name).iterdir()} for name in ("stock", "ours"))
    assert ours == stock
    assert not any("optimization_barrier" in path.read_text() for path in Path("ours").iterdir())
    for phase in ("global-optimization", "dispatch-creation"):
        (path,) = Path("ours").glob(f"*.{phase}.mlir")
        subprocess.run([STOCK, path, *HOST, f"--compile-from={phase}", "-o", phase], check=True)
    assert read_module(Path("dispatch-creation")).embedded_bytes == 3 * (160 * 160 + 160 * 4)


def test_a_preprocessing_pipeline_runs_once(folder, capsys):
    flags = "--iree-preprocessing-pass-pipeline=builtin.module(print-op-stats)", "-o", "out"
    status, _, error = command(capsys, "model.mlir", *HOST, *flags, entry=compile_main)
    assert (status, error.count("Operations encountered")) == (0, 1)


def test_a_warning_is_shown_once_and_nothing_else_is(folder):
    status, _, error, _ = run(WRAPPER, f"model.mlir {CPU} -o out")
    assert (status, error) == (0, "")
    expected = run(STOCK, f"model.mlir {LLVM} -o out")[2]
    assert "generic CPU" in expected
    assert run(WRAPPER, f"model.mlir {LLVM} -o out")[2].count("generic CPU") == expected.count(
        "generic CPU"
    )


def test_the_policy_can_come_from_the_environment(folder):
    line = f"model.mlir {CPU}"
    assert run(WRAPPER, line, HOISTCHECK_POLICY="stock")[1] == run(STOCK, line)[1]


def test_version_and_help(capsys):
    _, text, _ = command(capsys, "--version", entry=compile_main)
    assert text.startswith(Compiler.find().ask("--version"))
    assert "hoistcheck 0." in text
    status, text, _ = command(capsys, "-help", entry=compile_main)
    assert (status, "--policy" in text, "--iree-opt-level" in text) == (0, True, True)


def test_help_imports_nothing_heavy():
    code = "import sys; from hoistcheck import cli\ntry: cli.compile_main(['--help'])\n"
    code += "except SystemExit: print({'iree', 'numpy', 'pydantic', 'rich'} & set(sys.modules))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.endswith("set()\n")


def test_a_misspelt_flag_of_ours_is_suggested(folder, capsys):
    status, _, error = command(capsys, "compile", "model.mlir", "--polcy=stock")
    assert (status, "Did you mean --policy?" in error) == (2, True)


def test_save_temps_keeps_each_stage(folder, capsys):
    assert command(capsys, "compile", "--save-temps", "model.mlir", "-o", "out")[0] == 0
    stages = {path.name.partition("-")[0] for path in folder.glob("hoistcheck-temps/*/*")}
    assert stages >= {"converted", "lower", "rewritten", "hoist", "audited"}


def test_a_module_can_name_its_own_target(folder, capsys):
    target = '#hal.device.target<"local", [#hal.executable.target<"vmvx", "vmvx-bytecode-fb">]>'
    text = Path("model.mlir").read_text()
    Path("model.mlir").write_text(
        f"module attributes {{hal.device.targets = [{target}]}} {{{text}}}"
    )
    status, _, error = command(capsys, "compile", "model.mlir", "-o", "out")
    assert (status, "no target" in error) == (0, False)
    assert read_module(Path("out")).formats == ("vmvx-bytecode-fb",)


@pytest.mark.parametrize(
    ("flags", "method"),
    [
        (f"{LLVM} --iree-llvmcpu-target-triple=aarch64-linux-gnu", "packed"),
        (
            f"{LLVM} --iree-llvmcpu-target-triple=riscv64-linux-gnu "
            "--iree-llvmcpu-target-abi=lp64d "
            "--iree-llvmcpu-target-cpu-features=+m,+a,+f,+d,+c,+v,+zvl128b",
            "fused",
        ),
        ("--iree-hal-target-backends=vmvx", "just-in-time"),
        ("--iree-hal-target-device=cuda --iree-cuda-target=sm_80", "compiler"),
        ("--iree-hal-target-device=hip --iree-rocm-target=gfx1100", "compiler"),
        ("--iree-hal-target-device=vulkan --iree-vulkan-target=rdna3", "compiler"),
    ],
    ids=["aarch64", "riscv64", "vmvx", "cuda", "rocm", "vulkan"],
)
def test_each_target_keeps_weights_compact_and_waits_no_more(folder, flags, method):
    model = layers(folder, "a", "b")
    waits = []
    for policy, size in (("stock", WIDE), ("compact", NARROW)):
        dump = f"--dump-compilation-phases-to={policy}"
        build = hoistcheck.compile(model, "out", policy, flags=[*flags.split(), dump])
        assert read_module(Path("out")).embedded_bytes == 2 * size
        (stream,) = Path(policy).glob("*.stream.mlir")
        waits.append([stream.read_text().count(op) for op in ("timepoint.await", "cmd.execute")])
    assert waits[0] == waits[1]
    assert {each.storage for each in build.stored} == {"embedded"}
    assert {entry.decision.widening[0].method for entry in build.plan.entries} == {method}
