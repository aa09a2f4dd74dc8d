"""One model, and the runs of iree-compile on it. A stage runs once for each set of flags."""

import hashlib
import logging
import mmap
import os
import re
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from hoistcheck.frontend.base import Source
from hoistcheck.frontend.options import OnnxOptions
from hoistcheck.frontend.source import open_source
from hoistcheck.ir import set_aside
from hoistcheck.ir.bytecode import make_mappable
from hoistcheck.policy.loading import load_policy
from hoistcheck.policy.model import Policy
from hoistcheck.support.errors import InputError
from hoistcheck.support.files import atomic_output, temporary_folder
from hoistcheck.support.processes import Finished
from hoistcheck.toolchain import targets
from hoistcheck.toolchain.command_line import name_of
from hoistcheck.toolchain.compiler import Compiler, CompilerError
from hoistcheck.toolchain.flags import CONST_EVAL, HOISTING, Flags, Stage
from hoistcheck.toolchain.side_files import without_outputs

if TYPE_CHECKING:
    from hoistcheck.ir.names import Names

LARGE_MODEL_BYTES = 1 << 26
"""From this size on, the weights of a model whose parameters are exported stay on disk."""

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Workspace:
    """A model, the user's flags, and a folder for the stages."""

    source: Source
    flags: Flags
    compiler: Compiler
    folder: Path
    rerun: tuple[str, ...] = ()
    """If the folder is temporary, our own arguments that give this model again."""
    adds_target: bool = True
    """Whether to compile for this host's CPU when nothing names a target."""
    guards: bool = True
    """Whether casts are guarded and large weights set aside. Stock IREE is judged without."""

    def converted(self, flags: Flags) -> Path:
        """Returns the model at the end of preprocessing."""
        start = flags.value("compile-from", "start")
        output = self.path_for("converted", start, self.guards, *flags.for_stage(Stage.CONVERT))
        if output.exists():
            return output
        # Guards are seldom needed, so looking for them waits until the bindings have loaded.
        plain = self.source.path if self._sets_aside else self._convert(self.source.path, flags)
        if self.guards and self._guarded:
            plain = self._convert(self._guarded, flags)
        from hoistcheck.ir import mlir_io, outlining, windows

        label = self.source.label if plain == self.source.path else ""
        with atomic_output(output) as draft, mlir_io.opened(plain, label) as module:
            outlining.outline_weights(module)
            windows.trim_images(module)
            mlir_io.save(module, draft)
        return output

    def _convert(self, ir: Path, flags: Flags) -> Path:
        start = flags.value("compile-from", "start")
        if start == "preprocessing":
            return ir
        with _importing("hoistcheck.pipeline.enforcing"):
            return self.stage(Stage.CONVERT, ir, flags, start, "preprocessing")

    def as_stock(self) -> "Workspace":
        """Returns the workspace whose stages are just what stock IREE would see."""
        return replace(self, guards=False) if self.guards and self._guarded else self

    @property
    def names(self) -> "Names":
        """The names that the weights have in the model."""
        return self._as_read[0]

    def weights_on_disk(self) -> AbstractContextManager[None]:
        """Within this context, the weights that were set aside can be read and added to."""
        made = self.folder / "weights"
        return set_aside.using(self.source.path, made) if self._sets_aside else nullcontext()

    @property
    def _sets_aside(self) -> bool:
        large = self.source.path.stat().st_size >= LARGE_MODEL_BYTES
        return self.guards and self.flags.owns_export and large

    @property
    def _guarded(self) -> Path | None:
        """The model as we hand it to IREE, if that differs. No front end writes a bare cast."""
        return None if self.source.imported and not self._sets_aside else self._as_read[1]

    @cached_property
    def _as_read(self) -> tuple["Names", Path | None]:
        from hoistcheck.ir import casts, mlir_io, names, stand_ins

        path, guarded = self.source.path, self.path_for("guarded")
        with mlir_io.opened(path, self.source.label) as module:
            if self._sets_aside:
                stand_ins.set_resources_aside(module, path)
            found = names.find_names(module)
            if not ((not self.source.imported and casts.guard_casts(module)) or self._sets_aside):
                return found, None
            mlir_io.save(module, guarded)
        del module
        mlir_io.release_memory()
        return found, guarded

    def lowered(self, flags: Flags) -> Path:
        """Returns the IR that IREE's first hoisting run would see."""
        unhoisted = flags.plus(f"--{HOISTING}=false", f"--{CONST_EVAL}=false")
        # IREE runs these in the middle of the phase, so what they look for may be on either side.
        passes = flags.passes_before_hoisting
        start = self._after(passes, self.converted(flags))
        end = self.stage(Stage.LOWER, start, unhoisted, "preprocessing", "global-optimization")
        return self._after(passes, end)

    def _after(self, passes: Sequence[str], ir: Path) -> Path:
        output = self.path_for("passes", ir.name, *passes) if passes else ir
        if not output.exists():
            from hoistcheck.ir import mlir_io

            with atomic_output(output) as draft, mlir_io.opened(ir) as module:
                mlir_io.run_passes(module, ",".join(passes))
                mlir_io.save(module, draft)
        return output

    def observed(self, flags: Flags) -> Path:
        """Returns stock's IR after its last hoisting run."""
        start = self.as_stock().converted(flags)
        return self.stage(Stage.OBSERVE, start, flags, "preprocessing", "dispatch-creation")

    def stage(self, stage: Stage, ir: Path, flags: Flags, start: str, end: str) -> Path:
        """Runs the phases after `start` up to `end`, and returns the result as bytecode."""
        words = [*flags.for_stage(stage), f"--compile-from={start}", f"--compile-to={end}"]
        if stage in (Stage.LOWER, Stage.OBSERVE) and "verify" not in flags:
            words.append("--verify=false")  # What they write is verified when it is read.
        output = self.path_for(str(stage.name).lower(), ir.name, *words)
        if not output.exists():
            shown = stage in (Stage.CONVERT, Stage.HOIST)
            with atomic_output(output) as draft:
                self.run(ir, [*words, "--emit-mlir-bytecode"], draft, show=shown)
                make_mappable(draft)
        return output

    def path_for(self, name: str, *inputs: object) -> Path:
        """Returns the place of the IR that some inputs determine."""
        digest = hashlib.sha256(ascii(inputs).encode()).hexdigest()[:12]
        return self.folder / f"{name}-{digest}.mlirbc"

    def discard(self, path: Path) -> None:
        """Frees the space of a stage that nothing will read again, unless the stages are kept."""
        if self.rerun:
            path.unlink()

    def run(
        self,
        ir: Path,
        words: Sequence[str],
        output: Path,
        *,
        show: bool = True,
        blames: bool = True,
    ) -> None:
        """Runs iree-compile. A failure says how to repeat it, and with `blames` names nodes."""
        piped = self.source.from_stdin and ir == self.source.path
        name = f"./{ir}" if str(ir).startswith(("-", "@")) else str(ir)
        try:
            with ExitStack() as files:
                stdin = files.enter_context(ir.open("rb")) if piped else None
                command = ["-" if piped else name, *words, "-o", str(output)]
                self.compiler.run(command, self.source.label, show=show, stdin=stdin)
        except CompilerError as error:
            from hoistcheck.frontend import blame

            stderr = error.ended.stderr.decode(errors="replace")
            searches = blames and not error.ended.killed
            cause = searches and blame.explain(self.source, stderr, self._attempt)
            message = f"{self.source.label}: {cause}" if cause else str(error)
            again = [str(self.compiler.path), name, *words]
            if self.rerun and ir.is_relative_to(self.folder):
                again = ["hoistcheck", "compile", *self.rerun, "--save-temps=temps", *self.flags]
            again_text = shlex.join([*again, "-o", os.devnull])
            explained = CompilerError(f"{message}\nTo reproduce: {again_text}", error.ended)
            explained.status = InputError.status if cause else explained.status
            raise explained from None

    def compiles(self, flags: Flags) -> bool:
        """Does the compiler alone succeed on the model? It writes nothing."""
        phases = (word for word in flags if name_of(word).startswith("compile-"))
        words = [*without_outputs(flags.for_stage(Stage.OBSERVE)), *phases]
        return not self.compiler.attempt([str(self.source.path), *words, "-o", os.devnull]).status

    def has_gpu(self, ir: Path) -> bool:
        """Is one of the devices of some IR a GPU?"""
        with ir.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return data.find(b"iree_gpu.target") >= 0

    def _attempt(self, module: Path, seconds: float) -> Finished:
        """Compiles a module with only the flags that say what it holds and where it will run."""
        words = [word for word in self.flags if re.search("^iree-input-|-target", name_of(word))]
        if not targets.flag_names_target(self.flags):
            words += targets.host_flags(self.flags)
        return self.compiler.attempt([str(module), *words, "-o", os.devnull], seconds=seconds)

    def reprint(self, ir: Path, flags: Flags, output: Path) -> None:
        """Writes some IR unchanged, in the form that the flags ask for."""
        words = [word for word in flags if name_of(word).startswith(("mlir-", "emit-mlir-"))]
        # iree-compile must run some phase to print IR. With no flags for it, this one is empty.
        self.run(ir, [*words, "--compile-from=abi", "--compile-to=preprocessing"], output)

    def with_target(self, flags: Flags) -> Flags:
        """Returns `flags`, with this host's CPU as the target if there is none."""
        if not self.adds_target or targets.flag_names_target(flags) or self._names_target:
            return flags
        added = targets.host_flags(flags)
        host = "this host's CPU" if added[-1].endswith("=host") else "a local device"
        _log.info("no target was given, so compiling for %s: %s", host, " ".join(added))
        return flags.plus(*added)

    def target(self, flags: Flags) -> targets.Target:
        """Returns the device that the module itself names, or else the flags."""
        target = targets.resolve_target(self.compiler, flags)
        if not self._names_target and (target.architecture or not target.is_cpu):
            return target
        from hoistcheck.ir import mlir_io

        with mlir_io.opened(self.converted(flags)) as module:
            return targets.target_of(mlir_io.printed_devices(module), flags)

    @cached_property
    def _names_target(self) -> bool:
        source = self.source
        return not source.imported and targets.module_names_target(source.path, source.label)


@contextmanager
def _importing(module: str) -> Iterator[None]:
    """Imports MLIR's bindings, which takes half a second, while the block waits for a process."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(import_module, module)
        yield


@contextmanager
def open_workspace(
    model: str | os.PathLike[str],
    flags: Sequence[str] = (),
    onnx: OnnxOptions | None = None,
    *,
    compiler: str | os.PathLike[str] | None = None,
    keep: str | os.PathLike[str] | None = None,
    adds_target: bool = True,
    policy: str | Policy | None = None,
) -> Iterator[Workspace]:
    """Reads a model. Its stages go to a temporary folder, or to a new one inside `keep`.

    It is imported for the target that the flags name, together with those of `policy`.
    """
    onnx = onnx or OnnxOptions()
    found = Compiler.find(compiler)
    with ExitStack() as stack:
        rerun: list[str] = []
        if keep is None:
            folder = stack.enter_context(temporary_folder())
            rerun = [os.fspath(model), *onnx.as_arguments()]
            rerun += [f"--policy={policy}"] if isinstance(policy, str) else []
            rerun += [f"--iree-compile={found.path}"] if compiler else []
        else:
            folder = _new_folder(Path(keep), Path(model))
        given = Flags.parse(flags, found.takes_value)
        complete = given.merge(load_policy(policy).flags if policy else ())[0]
        if adds_target and not targets.flag_names_target(complete):
            complete = complete.plus(*targets.host_flags(complete))
        options = replace(onnx, target=targets.resolve_target(found, complete))
        source = open_source(Path(model), options, folder)
        given = given.merge(source.flags)[0]
        yield Workspace(source, given, found, folder, tuple(rerun), adds_target)


def _new_folder(parent: Path, model: Path) -> Path:
    try:
        parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=f"{model.stem[:64].lstrip('-@')}-", dir=parent))
    except OSError as error:
        raise InputError(
            f"cannot keep files in {parent}: {error.strerror}. Name a folder."
        ) from None
    _log.warning("the stages are kept in %s", folder)
    return folder
