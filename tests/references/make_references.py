"""Records what transformers computes in float32 for the real models. It needs PyTorch.

The ids are those of tokenizer.json, whose rules AutoTokenizer may replace.

python tests/references/make_references.py
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

PROMPTS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": [{"role": "user", "content": "Why is the sky blue?"}],
    "openai-community/gpt2": (
        "The lighthouse keeper had not seen a ship for 40 days, and when one finally came,"
    ),
}
# Granite's own system message has today's date in it.
_ASKING = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why is the sky blue?"}]
OTHERS = {
    "ibm-granite/granite-3.1-1b-a400m-instruct": _ASKING,
    "allenai/OLMo-2-0425-1B-Instruct": _ASKING,
    "EleutherAI/pythia-70m": PROMPTS["openai-community/gpt2"],
}
INSIDE_PROMPT = "Mary gave John the red book, and John thanked"
NEW_TOKENS = 16


class _Modules(NamedTuple):
    layers: str
    norm: str
    attention: str  # the last module before an addition to the residual stream
    mlp: str  # likewise
    output: str  # the projection of the heads


_OLMO_NORMS = ("post_attention_layernorm", "post_feedforward_layernorm")
_MODULES = {
    "gpt2": _Modules("transformer.h", "transformer.ln_f", "attn", "mlp", "attn.c_proj"),
    "granitemoe": _Modules("model.layers", "model.norm", "self_attn", "block_sparse_moe", "self_attn.o_proj"),
    "llama": _Modules("model.layers", "model.norm", "self_attn", "mlp", "self_attn.o_proj"),
    "olmo2": _Modules("model.layers", "model.norm", *_OLMO_NORMS, "self_attn.o_proj"),
}


def record(source, prompt):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(source)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    if isinstance(prompt, str):
        ids = tokenizer(prompt, return_tensors="pt")["input_ids"]
    else:
        ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")[
            "input_ids"
        ]

    def greedy(**settings):
        return model.generate(ids, do_sample=False, max_new_tokens=NEW_TOKENS, **settings)[0, ids.shape[1] :]

    tokens = greedy()
    logits = model(torch.cat([ids[0], tokens])[None]).logits[0]
    logprobs = logits.log_softmax(-1)
    length = ids.shape[1]
    # To stay small: all logits at the last position; elsewhere the likeliest tokens and every 200th.
    columns = np.union1d(logits[:length].topk(5).indices.numpy(), np.arange(0, logits.shape[1], 200))
    np.savez_compressed(
        Path(__file__).with_name(f"{source.split('/')[1]}.npz"),
        prompt=ids[0],
        columns=columns,
        logits=logits[:length, columns],
        last_logits=logits[length - 1],
        scores=logprobs[torch.arange(length - 1), ids[0, 1:]],
        greedy=tokens,
        greedy_text=tokenizer.decode(tokens),
        greedy_logprobs=logprobs[torch.arange(len(tokens)) + length - 1, tokens],
        penalised=greedy(repetition_penalty=1.5),
    )


def record_inside(source):
    """Activations, caches and a masked pass, in the first, a middle and the last layer."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, attn_implementation="eager")
    ids = PreTrainedTokenizerFast.from_pretrained(source)(INSIDE_PROMPT, return_tensors="pt")["input_ids"]
    length, names = ids.shape[1], _MODULES[model.config.model_type]
    blocks, norm = model.get_submodule(names.layers), model.get_submodule(names.norm)
    layers = [0, len(blocks) // 2, len(blocks) - 1]
    sites, hooks = {name: [] for name in ("residual", "attention_output", "mlp_output", "heads")}, []

    def watch(name, module, given=False):
        def note(_, inputs, output):
            value = inputs if given else output
            sites[name].append((value[0] if isinstance(value, tuple) else value)[0])

        hooks.append(module.register_forward_hook(note))

    for block in (blocks[layer] for layer in layers):
        watch("residual", block)
        watch("attention_output", block.get_submodule(names.attention))
        watch("mlp_output", block.get_submodule(names.mlp))
        watch("heads", block.get_submodule(names.output), given=True)
    out = model(ids, output_attentions=True, output_hidden_states=True, use_cache=True)
    for hook in hooks:
        hook.remove()
    arrays = {name: torch.stack(each) for name, each in sites.items()}
    # Granite scales these outside the modules.
    for name in ("attention_output", "mlp_output"):
        arrays[name] *= getattr(model.config, "residual_multiplier", 1)
    lens = model.get_output_embeddings()(norm(arrays["residual"][:, [3, -1]]))
    lens = (lens / getattr(model.config, "logits_scaling", 1)).softmax(-1).topk(3)
    arrays["heads"] = arrays["heads"].unflatten(-1, (model.config.num_attention_heads, -1))
    for name in ("keys", "values"):
        arrays[name] = torch.stack([getattr(out.past_key_values.layers[n], name)[0] for n in layers])
    arrays["embedding"] = out.hidden_states[0][0]

    held, evicted = length - 3, [1, 2, 5]
    mask = torch.full((length, length), torch.finfo(torch.float32).min).triu(1)
    mask[held:, evicted] = torch.finfo(torch.float32).min
    masked = model(ids, attention_mask=mask[None, None]).logits[0, held:]
    assert (masked - out.logits[0, held:]).abs().max() > 1
    np.savez_compressed(
        Path(__file__).with_name(f"{source.split('/')[1]}-inside.npz"),
        **{name: array[..., ::8] for name, array in arrays.items()},
        attention=torch.stack([out.attentions[layer][0] for layer in layers]),
        tokens=ids[0],
        layers=layers,
        lens_tokens=lens.indices,
        lens_probs=lens.values,
        held=held,
        evicted=evicted,
        masked_logits=masked[:, ::200],
    )


if __name__ == "__main__":
    with torch.no_grad():
        for source, prompt in (PROMPTS | OTHERS).items():
            record(source, prompt)
        # Pythia's scores are so large that float32's rounding shows in its later layers' attention.
        for source in (PROMPTS | OTHERS).keys() - {"EleutherAI/pythia-70m"}:
            record_inside(source)
