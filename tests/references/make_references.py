"""Records what transformers computes for the real models and two tiny ones. It needs PyTorch.

The ids are those of tokenizer.json, whose rules AutoTokenizer may replace.

python -m tests.references.make_references
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.references import tiny
from tests.references.experiments import Recorded, named
from tests.references.hooked import Live, tokens_for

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
NEW_TOKENS = 16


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


def record_inside(name, reference):
    """Of the experiments that there are for each edit, a sample in which every site and kind has its turn."""
    sample = {*named(reference, "edit")[::3], *named(reference, "gradient-through")[2::11]}
    names = [each for each in reference.names if each in sample or not each.startswith(("edit", "gradient-"))]
    Recorded.write(name, reference, names)


if __name__ == "__main__":
    for source, prompt in (PROMPTS | OTHERS).items():
        with torch.no_grad():
            record(source, prompt)
        # Pythia's scores are so large that float32's rounding shows in its later layers' attention.
        if "pythia" not in source:
            record_inside(source, Live(source, tokens_for(source)))
    for variant in tiny.RECORDED:
        with tempfile.TemporaryDirectory() as folder:
            record_inside(variant, Live(tiny.write(Path(folder), variant), tiny.TOKENS))
