"""One denoising step of two diffusers transformers, with and without `register_torch`. It needs a GPU and diffusers.

    python benchmarks/diffusers_gain.py [wan] [flux]

The models have their published sizes and random weights, and run eagerly in bf16. Each side runs alone in turns of
about a second, and a figure is the median of its steps.
"""

import statistics
import sys
import time

import torch
from diffusers import FluxTransformer2DModel, WanTransformer3DModel
from torch.nn.attention import activate_flash_attention_impl, restore_flash_attention_impl

import fmhatune

TURNS, TURN_SECONDS = 3, 1.0


def wan():
    model = WanTransformer3DModel(num_attention_heads=12, attention_head_dim=128, ffn_dim=8960, num_layers=30)
    inputs = (torch.randn(1, 16, 21, 60, 104), torch.tensor([500]), torch.randn(1, 512, 4096))
    return "Wan 2.1 1.3B, 81 frames of 832 x 480", lambda: model(*inputs).sample


def flux():
    model = FluxTransformer2DModel()
    inputs = (torch.randn(1, 4096, 64), torch.randn(1, 512, 4096), torch.randn(1, 768), torch.tensor([0.5]))
    places = torch.cartesian_prod(torch.arange(1), torch.arange(64), torch.arange(64))
    ids = {"img_ids": places, "txt_ids": torch.zeros(512, 3)}
    return "FLUX.1 12B, 1024 x 1024", lambda: model(*inputs, **ids).sample


def turn(step):
    times = []
    while sum(times) < TURN_SECONDS:
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return times


def on_ours(work, *arguments):
    activate_flash_attention_impl("fmhatune")
    try:
        return work(*arguments)
    finally:
        restore_flash_attention_impl()


@torch.inference_mode()
def report(make):
    torch.manual_seed(0)
    with torch.device("cuda"):
        name, step = make()
    calls = fmhatune.register_torch()
    theirs, ours = step().float(), on_ours(step).float()
    print(f"{name}: {calls}; the outputs differ by {(ours - theirs).norm() / theirs.norm():.2%}")
    turns = [(turn(step), on_ours(turn, step)) for _ in range(TURNS)]
    before, after = (statistics.median(each for times in side for each in times) for side in zip(*turns, strict=True))
    gains = ", ".join(f"{statistics.median(a) / statistics.median(b):.3f}" for a, b in turns)
    print(
        f"  {before * 1e3:.1f} ms a step on torch's, {after * 1e3:.1f} on ours: {before / after:.3f}x (turns: {gains})"
    )


if __name__ == "__main__":
    torch.set_default_dtype(torch.bfloat16)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}")
    for name in sys.argv[1:] or ("wan", "flux"):
        report({"wan": wan, "flux": flux}[name])
