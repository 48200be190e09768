"""Runs one fxfuse region on the inputs on which it failed verification. Exits with 1 while it still fails."""

import sys
from pathlib import Path

import torch

from fxfuse.debug.verify import fault_in
from fxfuse.ir.program import parse

REGION = 'head'
PROGRAM = """
program native
  v0 = input 0 : bfloat16[M,K]
  v1 = input 1 : bfloat16[K,N]
  v2 = dot v0 v1 : float32[M,N]
  v3 = input 2 : bfloat16[1,N]
  v4 = add v2 v3 : float32[M,N]
  v5 = round v4 : bfloat16[M,N]
  v6 = max v5 : float32[1,N]
  v7 = sub v5 v6 : float32[M,N]
  v8 = exp v7 : float32[M,N]
  v9 = sumexp v5 : float32[1,N]
  v10 = div v8 v9 : bfloat16[M,N]
  return v10
"""
SIZES = [6, 16]

inputs = torch.load(Path(__file__).with_name("inputs.pt"), map_location='cpu')
outputs = torch.ops.fxfuse.reference(inputs, SIZES, PROGRAM)
if fault := fault_in(parse(PROGRAM), inputs, SIZES, outputs):
    sys.exit(f"{REGION}: {fault}")
print(f"{REGION}: the results are right")
