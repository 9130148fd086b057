"""A small Llama's gradients on our kernels, held to the same model's on SDPA."""

import pytest
import torch

import fmhatune

transformers = pytest.importorskip("transformers")
from support.llamas import SMALL, assert_as_good, models, tokens  # noqa: E402


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["eager", "compiled"])
def test_packed_documents(training_place, compiled):
    fmhatune.register_transformers(training_place.table)
    ids = tokens(training_place.device, 60)
    positions = torch.cat([torch.arange(length) for length in (10, 50, 37, 23)]).view(2, 60).to(ids.device)
    three = models(transformers.LlamaConfig(**SMALL), training_place.device)
    gradients = []
    for model in three:
        run = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled and model is three[0] else model
        run.train()(ids, position_ids=positions, labels=ids, use_cache=False).loss.backward()
        gradients.append(torch.cat([each.grad.flatten() for each in model.model.layers.parameters()]))
    assert_as_good(*gradients)
