"""The `fxfuse` command."""

from __future__ import annotations

import argparse
import importlib.metadata
from collections.abc import Sequence

DTYPES = ("float32", "bfloat16", "float16")


def _demo(args: argparse.Namespace) -> int:
    from fxfuse.debug import demo  # importing torch takes seconds, which --help should not

    return 0 if demo.run(args.dtype or DTYPES[:2], use_gpu=not args.cpu) else 1


def main(argv: Sequence[str] | None = None) -> int:
    about = importlib.metadata.metadata("fxfuse")
    parser = argparse.ArgumentParser(prog="fxfuse", description=about["Summary"])
    parser.add_argument("--version", action="version", version=f"fxfuse {about['Version']}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    summary = "compile four models, and show what is fused, its error and, on a GPU, its speed"
    demo = commands.add_parser("demo", help=summary, epilog="The exit status is 1 if a check fails.")
    demo.add_argument("--dtype", action="append", choices=DTYPES, help="repeatable (default: float32 and bfloat16)")
    demo.add_argument("--cpu", action="store_true", help="do not use the GPU, even if there is one")
    demo.set_defaults(handler=_demo)

    args = parser.parse_args(argv)
    return int(args.handler(args))
