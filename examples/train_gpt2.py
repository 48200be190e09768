"""Trains a small, unmodified GPT-2 three times from one seed: eager, with Inductor, and with fxfuse.

    python examples/train_gpt2.py

The text is the part of Python's manual that ships with `pydoc`, so nothing is downloaded. It needs `transformers`.
"""

from __future__ import annotations

import argparse
import copy
import re
import time
from collections import Counter
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from transformers import GPT2Config, GPT2LMHeadModel

from fxfuse.backend import backend  # once fxfuse is installed, backend="fxfuse" does the same with no import

VOCABULARY, LENGTH, WIDTH = 4099, 128, 256
REPORTS = 10


def tokens() -> Tensor:
    """A token is a word or a sign. The rarest share the number 0."""
    words = re.findall(r"\w+|\S", " ".join(topics[name] for name in sorted(topics)))
    numbers = {word: i for i, (word, _) in enumerate(Counter(words).most_common(VOCABULARY - 1), 1)}
    return torch.tensor([numbers.get(word, 0) for word in words])


def gpt2(layers: int) -> nn.Module:
    # With no dropout, the three runs differ only in their rounding.
    config = GPT2Config(
        vocab_size=VOCABULARY,
        n_positions=LENGTH,
        n_embd=WIDTH,
        n_head=WIDTH // 64,
        n_layer=layers,
        bos_token_id=0,
        eos_token_id=0,
        attn_pdrop=0.0,
        embd_pdrop=0.0,
        resid_pdrop=0.0,
        use_cache=False,
    )
    model = GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # otherwise it logs a warning, which breaks the graph before the loss
    return model


def loss_of(model: nn.Module, ids: Tensor) -> Tensor:
    """Returning only the loss spares the logits a copy, and lets memory="low" drop them."""
    with torch.autocast(ids.device.type, torch.bfloat16):
        return model(ids, labels=ids).loss


def train(model: nn.Module, batches: Tensor, loss_function: Callable[[nn.Module, Tensor], Tensor]) -> Tensor:
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.05, total_iters=len(batches) // REPORTS)
    losses = []
    for ids in batches:
        loss = loss_function(model, ids)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).cpu()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=32, help=f"sequences of {LENGTH} tokens in each step")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--memory", choices=["default", "low"], default="default")
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.batch, arguments.layers) < 1:
        parser.error("--steps, --batch and --layers must be positive")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    # A model this small would leave most matmuls to Inductor, and there would be little to compare.
    options = {"force": True, "memory": arguments.memory}
    if device == "cpu":
        options["executor"] = "reference"
        print("There is no GPU, so fxfuse's regions run on its reference executor, which is slow.")

    torch.manual_seed(0)
    text, model = tokens(), gpt2(arguments.layers).to(device)
    starts = torch.randint(len(text) - LENGTH, (arguments.steps, arguments.batch, 1))
    batches = text[starts + torch.arange(LENGTH)].to(device)
    functions = {
        "eager": loss_of,
        "inductor": torch.compile(loss_of, fullgraph=True),
        "fxfuse": torch.compile(loss_of, backend=backend, options=options, fullgraph=True),
    }
    curves = {}
    for name, function in functions.items():
        start = time.perf_counter()
        curves[name] = train(copy.deepcopy(model), batches, function)
        print(f"{name}: {time.perf_counter() - start:.1f} s, with any compiling", flush=True)

    print("\nMean loss over each run of steps\n" + "".join(f"{title:>10}" for title in ("to step", *curves)))
    for steps in torch.arange(arguments.steps).chunk(REPORTS):
        print(f"{int(steps[-1]) + 1:>10}" + "".join(f"{curve[steps].mean():>10.4f}" for curve in curves.values()))
    print("\nDistance from eager's loss, over all steps")
    for name in ("inductor", "fxfuse"):
        distance = (curves[name] - curves["eager"]).abs()
        print(f"{name:>10}: mean {distance.mean():.5f}, largest {distance.max():.5f}")


if __name__ == "__main__":
    main()
