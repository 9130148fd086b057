"""Holds every text model type in Transformers, as a tiny random model, to eager attention. It needs no GPU.

    python benchmarks/transformers_sweep.py [--arch sm100] [--configs-only] [MODEL_TYPE ...]

Each model runs on the real kernels in the emulator, and `--model` is held to what it passes to attention. The exit
status is 1 if any is wrong or crashes. docs/transformers.md has the method.
"""

import argparse
import contextlib
import gc
import multiprocessing
import os
import sys
import tempfile
import warnings
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"
sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import transformers

import fmhatune
from support.model_sweep import VERDICTS, Outcome, judge, judge_config, summary_of
from support.tiny_models import SUBJECTS

SECONDS_FOR_A_MODEL = 600  # The first model of a kind compiles its kernels.
Verdicts = tuple[Outcome, Outcome]  # On the model's logits, and on the problems from its config.


def examine(model_type: str, head: str, options: argparse.Namespace) -> Verdicts:
    with fmhatune.emulating(options.arch), contextlib.redirect_stdout(None):  # Some models print.
        logits = Outcome("skipped") if options.configs_only else summary_of(judge(model_type, head))
        with tempfile.TemporaryDirectory() as folder:
            return logits, judge_config(model_type, head, Path(folder))


def examine_in_a_fork(model_type: str, head: str, options: argparse.Namespace) -> Verdicts:
    """So that no model can take the sweep down, or leave its memory behind."""

    def child(sender: Connection) -> None:
        sender.send(examine(model_type, head, options))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=child, args=(sender,))
    process.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(SECONDS_FOR_A_MODEL) else (Outcome("crashed", "it timed out"),) * 2
    except EOFError:
        return (Outcome("crashed", "its process died"),) * 2
    finally:
        process.kill()
        process.join()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", metavar="MODEL_TYPE", help="all of them by default")
    parser.add_argument("--arch", default="sm90")
    parser.add_argument("--configs-only", action="store_true", help="check only --model, and run no kernel")
    options = parser.parse_args()
    if unknown := set(options.types) - {model_type for model_type, _ in SUBJECTS}:
        parser.error(f"Transformers has no text model of the type {min(unknown)}")

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    fmhatune.register_transformers()
    with tempfile.TemporaryDirectory() as folder:
        judge_config("llama", "CausalLM", Path(folder))  # It imports what every fork would otherwise import again.
    gc.freeze()  # Or else each fork's collector would touch, and so copy, all of the parent's memory.

    results: dict[tuple[str, str], Verdicts] = {}
    for model_type, head in SUBJECTS:
        if model_type in options.types or not options.types:
            logits, config = results[model_type, head] = examine_in_a_fork(model_type, head, options)
            details = [" ".join(outcome.detail.split())[:400] for outcome in (logits, config) if outcome.detail]
            verdicts = f"logits {logits.verdict:7} {logits.share_of_a_key:.3f}  config {config.verdict:7}"
            print(f"{model_type + ' ' + head:44} {verdicts}", *details, sep="  ", flush=True)
    gc.unfreeze()

    print(f"\nTransformers {transformers.__version__}, {options.arch} in the emulator, {len(results)} models and heads")
    for column, subject in enumerate(("logits", "config")):
        counts = Counter(verdicts[column].verdict for verdicts in results.values())
        print(f"{subject}:", ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS))
    right = {model_type for (model_type, _), (logits, _) in results.items() if logits.verdict == "right"}
    print(f"{len(right)} of {len({model_type for model_type, _ in results})} model types are right with some head")
    return any(outcome.verdict in ("wrong", "crashed") for verdicts in results.values() for outcome in verdicts)


if __name__ == "__main__":
    sys.exit(main())
