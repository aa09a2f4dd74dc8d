"""The script that times an export on its device.

It needs a POSIX shell and iree-benchmark-module. It runs the modules in turns, and leaves their
timings, memory statistics and outputs in `results`.
"""

import shlex
from collections.abc import Mapping, Sequence

from hoistcheck.runtime.options import RunOptions
from hoistcheck.tuning.remote.manifest import Manifest, output_name

_LAYER_SHARE = 0.1
"""The part of a module's sample time that each of its layers gets."""
_ONCE = ("--benchmark_min_time=1x", "--benchmark_min_warmup_time=0", "--enable_output_processing")
"""The tool saves the outputs of its last call. Where a module has state, only the first call's are
the same in every build, so they come from a round 0 that makes just one."""
_SCRIPT = """\
#!/bin/sh
# Times these modules in turns. Run it on the idle device, copy `results` back into this folder
# on the host, and give the folder to `hoistcheck tune --results`.
# IREE_BENCHMARK_MODULE is the tool's path. Arguments go to the tool.
tool=${{IREE_BENCHMARK_MODULE:-iree-benchmark-module}}
case $tool in /*) ;; */*) tool=$PWD/$tool ;; esac
if ! command -v "$tool" >/dev/null; then
  echo "error: $tool was not found. Set IREE_BENCHMARK_MODULE to its path." >&2
  exit 2
fi
case $0 in */*) cd "${{0%/*}}" || exit 2 ;; esac
rm -rf results
mkdir results || exit 2
limit=
if timeout 10 sh -c : 2>/dev/null; then limit="timeout -s KILL {timeout}"; fi
trap 'exit 130' INT

run() {{
  name=$1 round=$2
  shift 2
  [ -e "results/$name.failed" ] && return
  [ "$round" = 0 ] || echo "round $round of {rounds}: $name" >&2
  $limit "$tool" --module_mode=mmap {device} \\
    --benchmark_min_time={seconds} --benchmark_min_warmup_time=0.000001 --print_statistics \\
    "--benchmark_out=results/$name.$round.json" --benchmark_out_format=json \\
    "$@" >"results/$name.$round.txt" 2>&1 || echo "$round $?" >"results/$name.failed"
}}

{calls}

{runs}
echo {stamp} >results/done
"""


def script(
    manifest: Manifest,
    driver: str,
    calls: Sequence[Sequence[str]],
    files: Mapping[str, Sequence[str]],
    options: RunOptions,
) -> str:
    """`calls` holds the flags of each workload, and `files` those of each module, by its stem."""
    lines, count, seconds = [], len(manifest.modules), options.sample_seconds
    for number in range(1, manifest.rounds + 1):
        for module in (manifest.modules[(number - 1 + step) % count] for step in range(count)):
            for turn, (stem, call) in enumerate(manifest.runs(module).items(), 1):
                if number == 1:
                    names = (output_name(stem, *pair) for pair in enumerate(call.outputs))
                    saved = [f"--output=@results/{name}" for name in names]
                    lines.append([f"call{turn}", stem, "0", *files[module.stem], *_ONCE, *saved])
                lines.append([f"call{turn}", stem, str(number), *files[module.stem]])
        # Given no function, the tool times each one of a module.
        briefly = f"--benchmark_min_time={_duration(seconds * _LAYER_SHARE)}"
        for layers in manifest.layer_modules:
            lines.append(["run", layers.stem, str(number), *files[layers.stem], briefly])
    return _SCRIPT.format(
        timeout=int(options.timeout + 3 * seconds) + 1,
        rounds=manifest.rounds,
        device=shlex.quote(f"--device={driver}"),
        seconds=_duration(seconds),
        calls="\n".join(
            f'call{turn}() {{ run "$@" {shlex.join(call)}; }}' for turn, call in enumerate(calls, 1)
        ),
        runs="\n".join(f'{shlex.join(words)} "$@"' for words in lines),
        stamp=manifest.stamp,
    )


def _duration(seconds: float) -> str:
    return f"{seconds:f}s" if seconds else "1x"
