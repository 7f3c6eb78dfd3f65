"""Tiny Llama checkpoints with a byte-level tokenizer: real model folders that load in no time."""

import json
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

Piece = str | bytes  # the text of one token
Weights = dict[str, NDArray[Any]]

START, END, OTHER_END, THIRD_END = 256, 257, 258, 259
SPECIALS = ["<s>", "</s>", "<end>", "<eot>"]
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}[{{ message.role }}]{{ message.content }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def byte_tokenizer(pieces: Sequence[Piece] = ()) -> tuple[Tokenizer, list[str]]:
    """Ids 0 to 255 are the bytes, then come SPECIALS, then `pieces`. It adds a start token to plain text."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = iter(range(256, 512))
    symbols = [chr(byte if byte in printable else next(others)) for byte in range(256)]
    vocabulary = {symbol: byte for byte, symbol in enumerate([*symbols, *SPECIALS])}
    for piece in pieces:
        data = piece if isinstance(piece, bytes) else piece.encode()
        vocabulary.setdefault("".join(symbols[byte] for byte in data), len(vocabulary))
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(special, special=True) for special in SPECIALS])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", START)])
    return tokenizer, symbols


def write_tokenizer(folder: Path, pieces: Sequence[Piece] = (), template: str = TEMPLATE) -> list[int]:
    """Returns the id of each piece."""
    tokenizer, symbols = byte_tokenizer(pieces)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))
    encoded = [piece if isinstance(piece, bytes) else piece.encode() for piece in pieces]
    ids = tokenizer.get_vocab()
    return [ids["".join(symbols[byte] for byte in data)] for data in encoded]


def llama(
    layers: int = 4,
    hidden: int = 64,
    vocab: int = 320,
    context: int = 512,
    kv_heads: int = 2,
    **settings: Any,
) -> tuple[dict[str, Any], Weights]:
    """A config and seeded random float32 weights."""
    config = {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": 2 * hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": kv_heads,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "vocab_size": vocab,
        "max_position_embeddings": context,
        "tie_word_embeddings": False,
        "eos_token_id": END,
    } | settings
    queries, keys = (count * settings.get("head_dim", hidden // 4) for count in (4, kv_heads))
    shapes = {"model.embed_tokens": (vocab, hidden), "model.norm": (hidden,), "lm_head": (vocab, hidden)}
    for layer in range(layers):
        parts = {
            "input_layernorm": (hidden,),
            "post_attention_layernorm": (hidden,),
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
            "mlp.gate_proj": (2 * hidden, hidden),
            "mlp.up_proj": (2 * hidden, hidden),
            "mlp.down_proj": (hidden, 2 * hidden),
        }
        shapes |= {f"model.layers.{layer}.{part}": shape for part, shape in parts.items()}
    random = np.random.default_rng(0)
    weights = {
        f"{name}.weight": (
            random.normal(0, 1.5 / np.sqrt(shape[-1]), shape) if len(shape) == 2 else np.ones(shape)
        ).astype(np.float32)
        for name, shape in shapes.items()
    }
    return config, weights


def write(
    folder: Path, config: Mapping[str, Any], weights: Weights, file_of: Callable[[str], int] | None = None
) -> Path:
    """`file_of` maps a tensor's name to the number of its file; by default there is one."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    files = {
        name: f"model-{file_of(name):05}.safetensors" if file_of else "model.safetensors" for name in weights
    }
    for file in set(files.values()):
        save_file({name: weights[name] for name in weights if files[name] == file}, folder / file)
    if file_of:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    write_tokenizer(folder)
    return folder


def write_random(folder: Path, **settings: Any) -> Path:
    return write(folder, *llama(**settings))


def write_scripted(folder: Path, scripts: Mapping[str, Sequence[Piece | int]], **settings: Any) -> Path:
    """A model whose next token depends on the last alone, so that it says what a test needs.

    `scripts` maps the last character of a prompt to the pieces (text, bytes or a token id) that follow
    it, and then the end token does. A chat prompt ends in "]". No piece may come twice.
    """
    folder.mkdir(parents=True, exist_ok=True)
    pieces = [piece for script in scripts.values() for piece in script if not isinstance(piece, int)]
    ids = dict(zip(pieces, write_tokenizer(folder, pieces), strict=True))
    following: dict[int, int] = {}
    for cue, script in scripts.items():
        chain = [ord(cue), *(piece if isinstance(piece, int) else ids[piece] for piece in script), END]
        following |= dict(pairwise(chain))
    config, weights = llama(layers=2, hidden=128, vocab=260 + len(pieces), **settings)
    for name, weight in weights.items():
        if "norm" not in name:
            weight[:] = 0
    embedding, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    embedding[:, 0] = 1
    head[END, 0] = 2
    for slot, (token, successor) in enumerate(following.items(), 1):
        embedding[token] = np.eye(128)[slot]
        head[successor, slot] = 2
    write(folder, config, weights)
    write_tokenizer(folder, pieces)
    return folder
