"""The `fxfuse` command. Handlers import what they need, because --help should not wait seconds for Inductor."""

from __future__ import annotations

import argparse
import importlib.metadata
import sys
from collections.abc import Sequence
from pathlib import Path

from fxfuse.failure import UsageError
from fxfuse.runtime import cache

DTYPES = ("float32", "bfloat16", "float16")
_CHECKED = "The exit status is 1 if a check fails."


def _check_variables() -> None:
    from fxfuse.passes.pipeline import parse_options

    try:
        parse_options(None)
    except ValueError as error:
        raise UsageError(str(error)) from error


def _demo(args: argparse.Namespace) -> int:
    _check_variables()
    from fxfuse.cli import demo

    return 0 if demo.run(args.dtype or DTYPES[:2], use_gpu=not args.cpu) else 1


def _on_file(args: argparse.Namespace) -> int:
    _check_variables()
    from fxfuse.cli import commands

    return {"explain": commands.explain, "bench": commands.bench, "export": commands.export}[args.command](args)


def _doctor(args: argparse.Namespace) -> int:
    from fxfuse.cli import doctor

    return 0 if doctor.run() else 1


def _cache(args: argparse.Namespace) -> int:
    try:
        entries = cache.entries()
        size = sum(entry.stat().st_size for entry in entries)
        for entry in entries if args.action == "clear" else ():
            entry.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"cannot {args.action} the cache in {cache.directory()}: {error.strerror}") from error
    summary = f"{len(entries)} kernel{'s' * (len(entries) != 1)}, {size / 2**20:.1f} MiB"
    print(f"{cache.directory()}: {'removed ' * (args.action == 'clear')}{summary}")
    return 0


def _file_arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("file", metavar="FILE", type=Path, help="defines Model, get_init_inputs() and get_inputs()")
    parser.add_argument("--dtype", choices=DTYPES, help="cast the model and its floating-point inputs")
    parser.add_argument("--eval", action="store_true", help="call model.eval() first")
    parser.add_argument("--force", action="store_true", help="fuse every legal region, even where it does not pay")
    parser.add_argument("--fp32", choices=("split", "native"), help="how float32 products are computed")
    parser.set_defaults(handler=_on_file)
    return parser


def _parser() -> argparse.ArgumentParser:
    about = importlib.metadata.metadata("fxfuse")
    parser = argparse.ArgumentParser(prog="fxfuse", description=about["Summary"])
    parser.add_argument("--version", action="version", version=f"fxfuse {about['Version']}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command", required=True)
    on_file = [_file_arguments()]

    summary = "compile four models, and show what is fused, its error and, on a GPU, its speed"
    demo = commands.add_parser("demo", help=summary, epilog=_CHECKED)
    demo.add_argument("--dtype", action="append", choices=DTYPES, help="repeatable (default: float32 and bfloat16)")
    demo.add_argument("--cpu", action="store_true", help="do not use the GPU, even if there is one")
    demo.set_defaults(handler=_demo)

    explain = commands.add_parser("explain", parents=on_file, help="say what is fused in a model, and why not the rest")
    explain.add_argument("--backward", action="store_true", help="report on training: forward and backward")
    explain.add_argument("--measure", action="store_true", help="also time the model under Inductor and fxfuse")
    explain.add_argument("--details", action="store_true", help="print each matmul, in place of the table")
    explain.add_argument("--json", action="store_true", help="print the whole report as JSON")

    summary = "compare a model's error, time and memory with eager's and Inductor's (needs a GPU)"
    bench = commands.add_parser("bench", parents=on_file, help=summary, epilog=_CHECKED)
    bench.add_argument("--export", action="store_true", help="also build and measure its export (needs nvcc and ninja)")

    summary = "write a model and its kernels as one Python file that needs only PyTorch, nvcc and ninja"
    export = commands.add_parser("export", parents=on_file, help=summary)
    export.add_argument("-o", "--output", type=Path, help="default: FILE's name with _fxfuse added, beside it")

    summary = "check the versions, the GPU, NVRTC, the cache and a test kernel, and say what to fix"
    commands.add_parser("doctor", help=summary, epilog=_CHECKED).set_defaults(handler=_doctor)

    kernels = commands.add_parser("cache", help="show or clear the cache of compiled kernels")
    kernels.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    kernels.set_defaults(handler=_cache)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        return int(args.handler(args))
    except KeyboardInterrupt:
        return 130  # as a shell reports it
    except (UsageError, OSError) as error:
        print(f"fxfuse {args.command}: {error}", file=sys.stderr)
        return 2
