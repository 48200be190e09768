"""Times eager PyTorch, Inductor, fxfuse and bare cuBLAS side by side."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from benchmarks import pool, report
from benchmarks.case import Case
from benchmarks.cases import select
from benchmarks.result import Result
from benchmarks.trial import Settings
from benchmarks.worker import Bench

_CORES = len(os.sched_getaffinity(0))
_SLOW = 3  # how much longer a whole model may take than a block, and max-autotune than the default


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "patterns",
        nargs="*",
        help="parts of names, such as founding, swiglu, 'family/*/bf16' or 'head-*' (default: all)",
    )
    add("--list", action="store_true", help="print the chosen cases and stop")
    add("--out", type=Path, default=Path("build/benchmarks"), help="the folder for results.json, .csv and .md")
    add("--profile", action="store_true", help="also show each contender's kernels and their times")
    add("--explain", action="store_true", help="also show fxfuse.explain's report")
    add("--max-autotune", action="store_true", help="add Inductor's max-autotune as a contender")
    add("--force", action="store_true", help="fuse every legal region, even where it does not pay")
    add("--no-eager", action="store_true", help="leave eager out")
    add("--no-masks", action="store_true", help="leave the masks contender out, which saves a compile of each model")
    add("--no-error", action="store_true", help="leave the float64 comparison out")
    add("--seconds", type=float, default=Settings.seconds, help="device timing for each case (default: %(default)s)")
    add("--workers", type=int, default=max(1, _CORES - 2), help="cases compiled at once (default: %(default)s)")
    add("--memory", type=float, default=70, help="GiB of GPU memory to plan for, at most (default: %(default)s)")
    add("--timeout", type=float, default=120, help="seconds until a block counts as hung (default: %(default)s)")
    add("--max-failures", type=int, metavar="N", help="stop once this many cases have failed (default: never)")
    return parser


def run(
    cases: Sequence[Case], settings: Settings, environment: Mapping[str, str], args: argparse.Namespace, gib: float
) -> list[report.Row]:
    """Measures the cases, and rewrites the files after each one."""
    began = time.monotonic()

    def log(message: str) -> None:
        print(f"[{time.monotonic() - began:4.0f} s] {message}", flush=True)

    workers = max(1, min(args.workers, len(cases)))
    for variable in ("TORCHINDUCTOR_COMPILE_THREADS", "OMP_NUM_THREADS"):  # the workers inherit them
        os.environ.setdefault(variable, str(max(1, _CORES // workers)))
    timeout = args.timeout * (_SLOW if settings.max_autotune else 1)
    jobs = [pool.Job(case.name, case.gib, timeout * (_SLOW if case.whole_model else 1)) for case in cases]
    by_name = {case.name: case for case in cases}
    results: dict[str, Result] = {}
    rows: list[report.Row] = []
    args.out.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        lock = stack.enter_context(tempfile.NamedTemporaryFile())
        handler = functools.partial(Bench, settings, Path(lock.name))
        answers = stack.enter_context(contextlib.closing(pool.run(pool.rounds(jobs, workers, gib), handler, log)))
        for name, answer in answers:
            results[name] = Result(failure=answer.reason) if isinstance(answer, pool.Failure) else answer
            rows = [(case, results[case.name]) for case in cases if case.name in results]
            (args.out / "results.json").write_text(report.to_json(environment, rows))
            (args.out / "results.csv").write_text(report.to_csv(environment, rows))
            (args.out / "results.md").write_text(report.to_markdown(environment, rows))
            log(f"{len(results)}/{len(cases)} {report.progress(by_name[name], results[name])}")
            if args.max_failures and sum(bool(result.failure) for result in results.values()) >= args.max_failures:
                log(f"stopping after {args.max_failures} failures")
                break
    return rows


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        cases = select(args.patterns)
    except ValueError as error:
        parser.error(str(error))
    if args.list:
        print("\n".join(f"{case.name:55} {case.shape}" for case in cases))
        return 0
    if not torch.cuda.is_available():
        parser.error("timing needs a CUDA GPU, and PyTorch sees none")
    gpu = torch.cuda.get_device_properties(0)
    environment = {"GPU": gpu.name, "torch": str(torch.__version__), "CUDA": str(torch.version.cuda)}
    if args.force:
        environment["options"] = "force=True"
    settings = Settings(
        eager=not args.no_eager,
        masks=not args.no_masks,
        error=not args.no_error,
        max_autotune=args.max_autotune,
        options={"force": True} if args.force else {},
        profile=args.profile,
        explain=args.explain,
        seconds=args.seconds,
    )
    rows = run(cases, settings, environment, args, min(args.memory, 0.9 * gpu.total_memory / 2**30))
    print(f"\n{report.to_markdown(environment, rows)}\nWritten to {args.out}")
    return int(any(result.failure for _, result in rows))


if __name__ == "__main__":
    sys.exit(main())
