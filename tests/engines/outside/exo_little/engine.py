"""The least that passes the conformance suite: a Llama with no options, and the core of the interface."""

import numpy as np

from exo_jupyter.engines.base import Engine
from exo_jupyter.engines.checkpoint.config_reader import ConfigReader, Unsupported
from exo_jupyter.engines.checkpoint.stored_tensor import plain_tensor
from exo_jupyter.protocol.arrays import Boundary, Tensor
from exo_jupyter.protocol.model_spec import CacheCost, EngineFacts, LayerFacts, Structure

SIZES = ("num_hidden_layers", "vocab_size", "hidden_size", "intermediate_size", "num_attention_heads")
MODULES = ["input_layernorm", "post_attention_layernorm", *(f"self_attn.{each}_proj" for each in "qkvo")]
MODULES += [f"mlp.{each}_proj" for each in ("gate", "up", "down")]


def tensor_names(layers, count):
    names = [f"model.layers.{layer}.{module}" for layer in layers for module in MODULES]
    names += ["model.embed_tokens"] * (0 in layers) + ["model.norm", "lm_head"] * (count - 1 in layers)
    return [f"{name}.weight" for name in names]


def read(info):
    return plain_tensor(info).read(range(np.prod(info.shape[:-1], dtype=int))).reshape(info.shape)


def survey(checkpoint, request):
    config, (rope, *_) = ConfigReader(checkpoint.description.settings), checkpoint.description.ropes or [None]
    if checkpoint.model_type != "llama" or any(checkpoint.description.windows) or rope.scaling:
        raise Unsupported("it is no plain Llama")
    if request.cache_bits or {each.dtype for each in checkpoint.tensors.values()} != {"F32"}:
        raise Unsupported("the little engine has only float32")
    count, vocab, *_ = [config.count(name) for name in SIZES]
    per_token = 2 * 4 * config.count("num_key_value_heads") * config.count("head_dim")
    config.positive("rms_norm_eps"), config.expect("hidden_act", "silu")
    config.decline_unread()
    if odd := set(checkpoint.names) ^ set(tensor_names(range(count), count)):
        raise Unsupported(f"it lacks the tensor {min(odd)}, or should not have it")
    cuts = tuple(range(1, count))
    return Structure(count, vocab, cuts, plain_cuts=cuts), EngineFacts(((CacheCost(per_token),),) * count)


class LittleEngine(Engine):
    name = "little"

    def __init__(self, checkpoint, shard, report):
        self.config, self.layers, self.rope = checkpoint.config, shard.layers, checkpoint.description.ropes[0]
        infos = map(checkpoint.require, tensor_names(shard.layers, self.config["num_hidden_layers"]))
        self.weights = {info.name.removesuffix(".weight"): read(info) for info in infos}
        self.weight_bytes = sum(each.nbytes for each in self.weights.values())
        self.caches = {}  # by sequence: [layers, tokens, 2, kv_heads, head_dim], never changed in place

    def forward(self, segments):
        results = []
        for segment in segments:
            try:
                results.append(self.run(segment))
            except Exception as error:
                results.append(error)
        return results

    def free(self, sequence):
        self.caches.pop(sequence, None)

    def fork(self, source, target, length):
        self.caches[target] = self.caches[source][:, :length]

    def rewind(self, sequence, length):
        self.caches[sequence] = self.caches[sequence][:, :length].copy()

    def layer_facts(self, layer):
        return LayerFacts("keys", "keys and values", self.config["hidden_size"])

    def cache_bytes(self, sequence=None):
        return sum(cache.nbytes for number, cache in self.caches.items() if sequence in (None, number))

    def run(self, segment):
        if 0 in self.layers:
            x = self.weights["model.embed_tokens"][list(segment.tokens)]
        else:
            x = segment.hidden.tensors[0].floats()[0]
        rows = []
        for index, layer in enumerate(self.layers):
            name, stored = f"model.layers.{layer}.", self.caches.get(segment.sequence)
            heads, all_rows = self.attend(name, x, segment, None if stored is None else stored[index])
            x = x + heads @ self.weights[name + "self_attn.o_proj"].T
            normed = self.norm(x, name + "post_attention_layernorm")
            gate, up = (normed @ self.weights[f"{name}mlp.{each}_proj"].T for each in ("gate", "up"))
            x = x + (gate / (1 + np.exp(-gate)) * up) @ self.weights[name + "mlp.down_proj"].T
            rows.append(all_rows)
        if not segment.reread:
            self.caches[segment.sequence] = np.stack(rows)
        if "lm_head" not in self.weights:
            return Boundary((Tensor.of(x[None]),))
        return self.norm(x[list(segment.rows)], "model.norm") @ self.weights["lm_head"].T

    def attend(self, name, x, segment, stored):
        """Each token sees the rows before it, and its own key and value as it now computes them."""
        x, size = self.norm(x, name + "input_layernorm"), self.config["head_dim"]
        q, k, v = ((x @ self.weights[f"{name}self_attn.{n}_proj"].T).reshape(len(x), -1, size) for n in "qkv")
        at = segment.start + np.arange(len(x))
        q, rows = self.rotate(q, at), (own := np.stack([self.rotate(k, at), v], axis=1))
        if stored is not None:
            rows = stored if segment.reread else np.concatenate([stored, own])
        keys, values = np.concatenate([rows, own]).repeat(q.shape[1] // k.shape[1], 2).transpose(1, 2, 0, 3)
        seen = np.hstack([np.arange(len(rows)) < at[:, None], np.eye(len(x), dtype=bool)])
        scores = np.where(seen, q.swapaxes(0, 1) @ keys.mT * size**-0.5, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return (weights / weights.sum(-1, keepdims=True) @ values).swapaxes(0, 1).reshape(len(x), -1), rows

    def rotate(self, heads, at):
        first, second = np.split(heads, 2, axis=-1)
        angles = at[:, None, None] * self.rope.base ** -np.linspace(0, 1, first.shape[-1], endpoint=False)
        cos, sin = np.cos(angles), np.sin(angles)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1, dtype=np.float32)

    def norm(self, x, name):
        return (
            x / np.sqrt(np.mean(x * x, -1, keepdims=True) + self.config["rms_norm_eps"]) * self.weights[name]
        )
