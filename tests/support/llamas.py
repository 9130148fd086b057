"""Small models with random weights. The truth is the same model in float32, and SDPA in bf16 sets the error."""

import copy

import torch
import transformers

SHAPE = {"hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2, "num_hidden_layers": 2}
SMALL = {**SHAPE, "intermediate_size": 256, "vocab_size": 99, "pad_token_id": 0, "initializer_range": 0.06}


def models(config, device, baseline="sdpa", head="CausalLM"):
    """Ours, the baseline, and the truth."""
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config).to(device, torch.bfloat16).eval()
    three = [copy.deepcopy(model) for _ in range(3)]
    for each, name in zip(three, ("fmhatune", baseline, baseline), strict=True):
        each.set_attn_implementation(name)
    three[2].float()
    return three


def assert_as_good(ours, baseline, truth):
    errors = [float((logits.float() - truth).norm() / truth.norm()) for logits in (ours, baseline)]
    print("relative error of the logits: ours {:.4f}, the baseline's {:.4f}".format(*errors))
    assert errors[0] < 1.25 * errors[1] < 0.1


def tokens(device, length=150):
    return torch.randint(3, 99, (2, length), generator=torch.Generator().manual_seed(1)).to(device)


def generate_alike(three, ids, mask, **options):
    """Our model chooses the tokens. The others score the same text in one pass."""
    settings = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    done = three[0].generate(ids, attention_mask=mask, eos_token_id=None, **settings, **options)
    mask = torch.nn.functional.pad(mask, (0, 3), value=1)
    given = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    assert_as_good(torch.stack(done.logits, 1), *(m(done.sequences[:, :-1], **given).logits[:, -4:] for m in three[1:]))
