"""Random masks, held to the matrices that Transformers builds for SDPA. No kernel runs."""

import random

import pytest
import torch

pytest.importorskip("transformers")
from transformers import masking_utils as masking

from fmhatune.runtime.hugging_face import masks
from fmhatune.runtime.hugging_face.layout import layout_of


def shown(layout, batch, queries, keys):
    """The (batch, queries, keys) matrix of what the kernels compute for a layout, by their documented rule."""
    left, right = layout.window or (keys, 0 if layout.causal else keys + queries)

    def band(rows, columns):
        offset = torch.arange(columns) - torch.arange(rows)[:, None] - (columns - rows)
        return (offset >= -left) & (offset <= right)

    seen = torch.zeros(batch, queries, keys, dtype=torch.bool)
    if layout.packed is None:
        seen[:, :, layout.keys] = band(queries, len(range(keys)[layout.keys]))
        return seen
    sides = [torch.stack(side.places).split(side.starts.diff().tolist(), 1) for side in layout.packed]
    for (entries, rows), (key_entries, columns) in zip(*sides, strict=False):
        assert len({*entries.tolist(), *key_entries.tolist()}) <= 1
        seen[entries[:, None], rows[:, None], columns] = band(len(rows), len(columns))
    return seen


def random_request(chance):
    """With whether the kernels can surely take it."""
    batch, queries, cached = chance.randint(1, 3), chance.randint(1, 12), chance.choice([0, 0, 5])
    tokens, size = cached + queries, chance.choice([None, 1, 3, 20])
    request = {"batch_size": batch, "q_length": queries, "q_offset": cached, "local_size": size, "device": "cpu"}
    if chance.random() < 0.6:
        function = masking.sliding_window_causal_mask_function(size) if size else masking.causal_mask_function
        request["kv_offset"] = chance.randint(0, max(cached - size + 1, 0)) if size else 0
        request["kv_length"] = tokens - request["kv_offset"] + chance.choice([0, 4])  # A static cache has spare room.
    else:
        function = (
            masking.sliding_window_bidirectional_mask_function(size) if size else masking.bidirectional_mask_function
        )
        request |= {"kv_length": tokens, "allow_is_bidirectional_skip": False}

    real, labels = torch.ones(batch, tokens, dtype=torch.bool), torch.zeros(batch, tokens + 4, dtype=torch.long)
    twist = chance.choice(["none", "left", "right", "holes", "documents", "blocks"])
    for entry in range(batch):
        cut = chance.randint(0, tokens)
        labels[entry, cut:] = 1
        real[
            entry, {"left": slice(cut), "right": slice(cut, None), "holes": slice(cut, cut + 2)}.get(twist, slice(0))
        ] = 0
    if twist == "documents":
        function = masking.and_masks(function, masking.packed_sequence_mask_function(labels))
    elif twist == "blocks":
        function = masking.or_masks(function, masking.blockwise_overlay(-labels))
    request |= {"mask_function": function, "attention_mask": real}
    return request, twist != "blocks" and not (twist == "holes" and size)


def test_a_layout_shows_every_real_query_just_its_keys(monkeypatch):
    monkeypatch.setattr(masks, "_PAIRS_AT_ONCE", 64)
    chance, refusals = random.Random(0), 0
    for _ in range(400):
        request, is_possible = random_request(chance)
        shape = (request["batch_size"], request["q_length"], request["kv_length"])
        try:
            layout = layout_of(masks.make_mask(**request).description, None, shape, torch.device("cpu"))
        except ValueError:
            assert not is_possible, request
            refusals += 1
            continue
        real_queries = request["attention_mask"][:, request["q_offset"] :]
        truth = masking.sdpa_mask(**request, allow_is_causal_skip=False)[:, 0]
        assert torch.equal(shown(layout, *shape)[real_queries], truth[real_queries]), request
    assert refusals


def causal_mask(**options):
    return masks.make_mask(2, 6, 6, masking.causal_mask_function, attention_mask=torch.ones(2, 6), **options)


def test_an_unpadded_batch_needs_no_packed_kernel():
    layout = layout_of(causal_mask().description, None, (2, 6, 6), torch.device("cpu"))
    assert layout == (True, None, slice(0, 6), None)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_mask_survives_copies_and_the_loss_of_its_first_queries(compiled):
    def trim(mask):
        assert mask.dim() == 4
        return mask.to("cpu", torch.bfloat16).contiguous()[..., : mask.size(3)][:, :, -2:, :]

    mask = torch.compile(trim, fullgraph=True, backend="eager", disable=not compiled)(causal_mask())
    assert mask.shape == (2, 1, 2, 6)
    layout = layout_of(mask.description, None, (2, 2, 6), torch.device("cpu"))
    assert torch.equal(shown(layout, 2, 2, 6)[0], torch.ones(6, 6).tril().bool()[-2:])


@pytest.mark.parametrize(
    "use",
    [
        lambda mask: torch.zeros(2, 1, 6, 6) + mask,
        lambda mask: torch.nn.functional.scaled_dot_product_attention(*[torch.zeros(2, 1, 6, 8)] * 3, attn_mask=mask),
        lambda mask: mask.to(torch.float32) == 0,
        lambda mask: mask[:, :, :2, :],
        lambda mask: mask[..., 1:],
        lambda mask: mask[:, 0],
        lambda mask: mask.tolist(),
        lambda mask: mask.data * 2,
    ],
)
def test_computing_with_a_mask_is_refused(use):
    with pytest.raises(ValueError, match=r"fmhatune.*the mask itself"):
        use(causal_mask())
