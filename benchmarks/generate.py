"""A Llama-shaped model with random weights generates on our kernels and on SDPA: its logits, and its tokens a second.

    python benchmarks/generate.py --write-inputs work     # a config and a log of requests to tune with
    tune fmha --model work/config.json --requests work/requests.csv --batch 32 --page-size 256 --db work/results.db
    tune export --with-kernels --out work/table.json --db work/results.db
    python benchmarks/generate.py --table work/table.json   # needs no DSL

With `--emulate sm90` it runs a tiny model on the CPU, which shows that it works and measures nothing. Exits 1 if our
logits are much further from the float32 model's than SDPA's are.
"""

import argparse
import contextlib
import copy
import sys
import time
from pathlib import Path

import torch
import transformers

import fmhatune

_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
SHAPES = {"1b": (16, 2048, 8192, 32, 8), "8b": (32, 4096, 14336, 32, 8), "tiny": (2, 256, 256, 4, 2)}
PAGE_SIZE = 256  # Transformers' default
CHECKED_TOKENS, MARGIN = 4, 1.25


def config_of(shape):
    sizes = dict(zip(_SIZES, SHAPES[shape], strict=True))
    vocabulary = 99 if shape == "tiny" else 128_256
    return transformers.LlamaConfig(**sizes, vocab_size=vocabulary, max_position_embeddings=2**17, dtype="bfloat16")


def now(model):
    if model.device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def batched(model, prompts, new_tokens, **options):
    """Continuous batching over a paged cache. Gives the texts, and the seconds after its warm-up."""
    pages = (max(map(len, prompts)) + new_tokens) // PAGE_SIZE + 2
    sizes = {"num_blocks": 2 * len(prompts) * pages, "max_blocks_per_request": pages + pages % 2}
    sizes |= {"max_requests_per_batch": len(prompts), "max_batch_tokens": min(8192, sum(map(len, prompts)))}
    settings = {
        "generation_config": transformers.GenerationConfig(max_new_tokens=new_tokens, eos_token_id=-1),
        "continuous_batching_config": transformers.ContinuousBatchingConfig(**sizes, **options),
    }
    with model.continuous_batching_context_manager(**settings) as manager:
        start = now(model)
        for prompt in prompts:
            manager.add_request(prompt, max_new_tokens=new_tokens)
        results = [manager.get_result(timeout=60) for _ in prompts]
        seconds = time.perf_counter() - start
    if failed := [result for result in results if result is None or len(result.generated_tokens) != new_tokens]:
        raise SystemExit(f"continuous batching failed: {failed[0] and failed[0].error}")
    return [result.prompt_ids + result.generated_tokens for result in results], seconds


def logit_errors(model, prompts):
    """The relative errors of our decodes' logits, and of SDPA's on the same text, against the model in float32."""
    ours = {}

    def note(module, args, kwargs, output):
        if kwargs.get("max_length_q", kwargs.get("max_seqlen_q")) == 1:
            positions = kwargs["position_ids"][0].tolist()  # The prompts' lengths differ, so these are unique.
            ours.update(zip(positions, output.logits[0].float(), strict=True))

    with model.register_forward_hook(note, with_kwargs=True):
        texts, _ = batched(model, prompts, CHECKED_TOKENS, use_cuda_graph=False, use_async_batching=False)
    other = copy.deepcopy(model)
    other.set_attn_implementation("sdpa")
    decoded = [[at for at in range(len(text) - CHECKED_TOKENS, len(text) - 1) if at in ours] for text in texts]

    def scored():
        rows = (
            other(torch.tensor([text], device=model.device), logits_to_keep=torch.tensor(places, device=model.device))
            for text, places in zip(texts, decoded, strict=True)
            if places
        )
        return torch.cat([row.logits[0].float() for row in rows])

    sdpa = scored()
    other.float()
    truth = scored()
    paged = torch.stack([ours[at] for places in decoded for at in places])
    return [float((logits - truth).norm() / truth.norm()) for logits in (paged, sdpa)]


def generate_seconds(model, ids, new_tokens):
    """`generate` with its default cache, prompts included."""
    for count in (2, new_tokens):  # The first is a warm-up.
        start = now(model)
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, eos_token_id=None)
    return now(model) - start


def step_seconds(model, ids, new_tokens):
    """Decodes alone, over a static cache. On a GPU the step replays from a CUDA graph, at no cost to the host."""
    cache = transformers.StaticCache(model.config, max_cache_len=ids.shape[1] + new_tokens + 1)
    token = model(ids, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)

    def step():
        token.copy_(model(token, past_key_values=cache).logits.argmax(-1))

    step()
    graph = torch.cuda.CUDAGraph() if ids.is_cuda else None
    if graph:
        with torch.cuda.graph(graph):
            step()
    start = now(model)
    for _ in range(new_tokens):
        graph.replay() if graph else step()
    return now(model) - start


@torch.no_grad()
def run(options, device):
    fmhatune.register_transformers(options.table)
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config_of(options.shape), attn_implementation="fmhatune")
    model.eval()
    ids = torch.randint(3, model.config.vocab_size, (options.batch, options.context), device=device)
    prompts = ids.tolist()
    ours, sdpa = logit_errors(model, [prompt[: options.context // n] for n, prompt in enumerate(prompts[:3], 1)])
    print(f"Relative error of the logits against float32: ours through the paged cache {ours:.4f}, SDPA's {sdpa:.4f}")

    where = torch.cuda.get_device_name() if ids.is_cuda else "the emulator, which is no measurement"
    print(f"{options.shape}: {options.batch} prompts of {options.context} tokens, {options.new} new, on {where}")
    print(f"torch {torch.__version__}, Transformers {transformers.__version__}, DSL loaded: {'cutlass' in sys.modules}")

    def report(title, seconds):
        print(f"{options.batch * options.new / seconds:10,.0f} new tokens a second: {title}", flush=True)

    report(
        "fmhatune, continuous batching over a paged cache, prompts included", batched(model, prompts, options.new)[1]
    )
    for name in ("fmhatune", "sdpa"):
        model.set_attn_implementation(name)
        report(f"{name}, generate, prompts included", generate_seconds(model, ids, options.new))
        report(f"{name}, decodes over a static cache", step_seconds(model, ids, options.new))
    if options.sdpa_batching:
        report("sdpa, continuous batching, prompts included", batched(model, prompts, options.new)[1])
    return int(not ours < MARGIN * sdpa)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--table", type=Path, help="an export; without one, kernels are compiled on first use")
    parser.add_argument("--shape", choices=SHAPES, default="1b", help="the layers of Llama 3.2 1B, or of Llama 3 8B")
    for name, default in (("--batch", 32), ("--context", 4096), ("--new", 128)):
        parser.add_argument(name, type=int, default=default)
    parser.add_argument("--sdpa-batching", action="store_true", help="also SDPA's continuous batching, which is slow")
    parser.add_argument("--emulate", metavar="ARCH")
    parser.add_argument("--write-inputs", type=Path, metavar="DIR")
    options = parser.parse_args()
    if options.emulate:
        options.shape, options.batch, options.context, options.new = "tiny", 3, 36, 3
    if options.write_inputs:
        config_of(options.shape).save_pretrained(options.write_inputs)
        (options.write_inputs / "requests.csv").write_text(
            f"input_length,output_length\n{options.context},{options.new}\n"
        )
        return 0
    with fmhatune.emulating(options.emulate) if options.emulate else contextlib.nullcontext():
        return run(options, "cpu" if options.emulate else "cuda")


if __name__ == "__main__":
    sys.exit(main())
