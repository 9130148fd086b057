"""Trains a small Llama on packed documents with our kernels, and holds its loss against SDPA's. It needs a GPU.

    python benchmarks/training_loss.py [--bundle FILE] [--steps 200]

The documents are the top-level definitions of Python's standard library, as bytes. Every run sees the same batches, and
the seed decides the first weights. Ours must stay nearer to SDPA's run from the same seed than SDPA's second seed does.
"""

import argparse
import random
import sysconfig
from contextlib import closing
from pathlib import Path

import torch
import transformers
from training import Untuned

from fmhatune.build.provider import open_provider
from fmhatune.runtime import sources
from fmhatune.runtime.hugging_face.registry import register
from fmhatune.runtime.operator import Attention

ROWS, LENGTH = 8, 1024  # of a batch
SHAPE = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 2}
WARM_UP, LAST = 20, 20  # steps


def packed_batches(steps, device):
    """Each step's tokens, and their positions in their documents. A row's first document may be the rest of one."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    documents = [part[:LENGTH] for file in files for part in file.read_bytes().split(b"\n\n\n") if part]
    random.Random(0).shuffle(documents)
    tokens = torch.frombuffer(bytearray(b"".join(documents)), dtype=torch.uint8).long()
    positions = torch.cat([torch.arange(len(each)) for each in documents])
    order = torch.arange(steps * ROWS * LENGTH).view(steps, ROWS, LENGTH) % len(tokens)
    return tokens[order].to(device), torch.minimum(positions[order], torch.arange(LENGTH)).to(device)


def losses(implementation, seed, tokens, positions):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(**SHAPE, num_hidden_layers=2, vocab_size=256, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation).to(tokens.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1 / WARM_UP, total_iters=WARM_UP)
    seen = []
    for ids, places in zip(tokens, positions, strict=True):
        with torch.autocast(tokens.device.type, torch.bfloat16):
            loss = model.train()(ids, position_ids=places, labels=ids.masked_fill(places == 0, -100)).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        seen.append(loss.detach())
    return torch.stack(seen).cpu()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bundle", type=Path)
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    tokens, positions = packed_batches(options.steps, "cuda")
    print(f"{float((positions == 0).sum(-1).float().mean()):.1f} documents in a row of {LENGTH} tokens")
    with closing(open_provider(options.bundle)) as provider:
        register("fmhatune", Attention(sources.register(Untuned(provider))))
        runs = {run: losses(*run, tokens, positions) for run in (("sdpa", 0), ("fmhatune", 0), ("sdpa", 1))}
    gaps = {run: float((curve - runs["sdpa", 0]).abs().mean()) for run, curve in runs.items()}
    for (name, seed), curve in runs.items():
        fall = f"from {curve[0]:.4f} to {curve[-LAST:].mean():.4f} over the last {LAST} steps"
        print(f"{name}, seed {seed}: the loss falls {fall}. Mean distance from the first run: {gaps[name, seed]:.4f}")
    if not gaps["fmhatune", 0] <= gaps["sdpa", 1]:
        raise SystemExit("our loss is further from SDPA's than another seed's is")


if __name__ == "__main__":
    main()
