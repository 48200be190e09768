"""The commands that take a model file. Each returns its exit status."""

from __future__ import annotations

import argparse
import contextlib
import copy
import os
import sys
from typing import Any

import torch
from torch import nn

from fxfuse.cli import bench as benchmark
from fxfuse.cli import exporter
from fxfuse.cli.console import say, why_no_gpu
from fxfuse.cli.model_file import ModelFile, copied
from fxfuse.explainer import explain as explain_model
from fxfuse.export.writer import foreign_imports
from fxfuse.failure import UsageError
from fxfuse.host import logs
from fxfuse.kernels.target import H100
from fxfuse.passes.pipeline import parse_options
from fxfuse.report.report import Report
from fxfuse.runtime import device


@logs.quiet_fake_tensors()
def explain(args: argparse.Namespace) -> int:
    with contextlib.redirect_stdout(sys.stderr):  # the file may print, and standard output may be JSON
        report = _report(args)
    say(report.to_json() if args.json else report.details() if args.details else str(report))
    return 0


def _report(args: argparse.Namespace) -> Report:
    options, file = _options(args), ModelFile(args.file)
    if (no_gpu := why_no_gpu()) and args.measure:
        raise UsageError(f"--measure needs a GPU. {no_gpu}")
    if no_gpu:
        _note(f"{no_gpu} Regions are judged as if on an H100, and the model runs once on the CPU.")
    model, inputs = _instantiate(file, args, "cpu" if no_gpu else "cuda")
    with torch.set_grad_enabled(args.backward), file.blamed("running Model"):
        try:
            return explain_model(model, options=options, gpu="H100" if no_gpu else None, measure=args.measure)(*inputs)
        except Exception:
            model(*inputs)  # if the fault is the model's own, this says so more plainly than Dynamo does
            raise


def bench(args: argparse.Namespace) -> int:
    options, file = _options(args), ModelFile(args.file)
    if no_gpu := why_no_gpu():
        raise UsageError(f"bench needs a GPU. {no_gpu} `fxfuse explain` and `fxfuse export` work without one.")
    model, inputs = _instantiate(file, args, "cuda")
    with torch.no_grad(), file.blamed("running Model"):
        copy.deepcopy(model)(*copied(inputs))
    gpu, exported = device.gpu_of(torch.cuda.current_device()), None
    say(f"{gpu.name}, torch {torch.__version__}. Errors are relative, against float64.")
    if args.export:
        text, _ = exporter.export(file, model, inputs, parse_options(options)[0], gpu)
        with file.blamed("building its export"):
            exported = exporter.instantiate(exporter.load(text), model, "cuda", _dtype(args))
    with file.blamed("measuring Model"):
        return 0 if benchmark.run(model, inputs, options, exported) else 1


@logs.quiet_fake_tensors()
def export(args: argparse.Namespace) -> int:
    options, file = _options(args), ModelFile(args.file)
    output = args.output or args.file.with_name(f"{args.file.stem}_fxfuse.py")
    if os.path.exists(output) and output.samefile(args.file):
        raise UsageError(f"{output} is the model file itself; choose another with --output")
    gpu = H100
    if no_gpu := why_no_gpu():
        _note(f"{no_gpu} The kernels are planned for an H100.")
    else:
        gpu = device.gpu_of(torch.cuda.current_device())
    text, report = exporter.export(file, *_instantiate(file, args, "cpu"), parse_options(options)[0], gpu)
    try:
        output.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {output}: {error.strerror}") from error
    if foreign := foreign_imports(file.source):
        _note(f"The model file imports {', '.join(foreign)}, so the exported file does too.")
    say(f"{report}\n\nWrote {output}, for {gpu.name} ({gpu.architecture}).")
    return 0


def _options(args: argparse.Namespace) -> dict[str, Any]:
    """Those given as flags. The others still come from their variables."""
    return {name: getattr(args, name) for name in ("force", "fp32") if getattr(args, name)}


def _dtype(args: argparse.Namespace) -> torch.dtype | None:
    return getattr(torch, args.dtype) if args.dtype else None


def _instantiate(file: ModelFile, args: argparse.Namespace, where: str) -> tuple[nn.Module, list[Any]]:
    return file.instantiate(where, _dtype(args), args.eval)


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
