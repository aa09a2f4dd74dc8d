"""The files of `--dump-compilation-phases-to`, as one run of iree-compile would write them.

Each of our runs names its dumps after a temporary file, and two of them hold our barriers.
"""

import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hoistcheck.pipeline.configuration import Configuration
from hoistcheck.pipeline.workspace import Workspace
from hoistcheck.support import claims
from hoistcheck.support.errors import HoistcheckError, InputError
from hoistcheck.toolchain.flags import DUMP_PHASES, Flags
from hoistcheck.toolchain.side_files import DUMPS

_log = logging.getLogger(__name__)
_ENDING = re.compile(r"\.\d+\.([a-z-]+)\.mlir$")
_WITH_BARRIERS = ("global-optimization", "dispatch-creation")


@contextmanager
def drafted_dumps(workspace: Workspace, configuration: Configuration) -> Iterator[Configuration]:
    """Sends the dumps to a draft folder, and publishes them afterwards, after a failure too."""
    flags = configuration.ours
    if not (wanted := flags.value(DUMP_PHASES)):
        yield configuration
        return
    drafts = workspace.folder / "phases"
    word = f"--{DUMP_PHASES}={drafts}"
    try:
        yield Configuration(configuration.stock.plus(word), flags.plus(word))
    except HoistcheckError:
        with suppress(HoistcheckError):
            _publish(workspace, flags, drafts, Path(wanted))
        raise
    _publish(workspace, flags, drafts, Path(wanted))


def _publish(workspace: Workspace, flags: Flags, drafts: Path, folder: Path) -> None:
    from hoistcheck.pipeline.enforcing import without_barriers
    from hoistcheck.pipeline.gpu_finish import with_kernels

    oldest_first = sorted(drafts.glob("*.mlir"), key=lambda path: path.stat().st_mtime_ns)
    latest = {found.group(0, 1): p for p in oldest_first if (found := _ENDING.search(p.name))}
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot dump to {folder}: {error.strerror}. Name a folder.") from None
    stem = Path(workspace.source.label).stem
    for ending, _ in latest:
        claims.may_write(folder / f"{stem}{ending}", DUMPS)
    for (ending, phase), draft in latest.items():
        output = folder / f"{stem}{ending}"
        if phase not in _WITH_BARRIERS:
            shutil.copyfile(draft, output)
            continue
        formed = phase == "dispatch-creation"
        ir = without_barriers(workspace, draft, dispatches_formed=formed)
        ir = with_kernels(workspace, ir)[1] if formed and workspace.has_gpu(ir) else ir
        workspace.reprint(ir, flags.without("emit-mlir-bytecode"), output)
        if not formed:
            _log.warning(
                "if %s is resumed, IREE hoists as stock. Later dumps keep the plan.", output
            )
