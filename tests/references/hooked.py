"""The inside of a model of transformers, by hooks and autograd. It needs PyTorch.

No part of a model is written again here: its own code runs, and is only interrupted at the sites. It runs
in float64, since in float32 PyTorch's own gradients of GPT-2's loss are off by twice the tolerance.
"""

import sys
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
import torch
import transformers
from torch.overrides import TorchFunctionMode

from tests.references.experiments import Edit, Facts, experiments

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def _part(module, *names):
    """The submodule with one of these names, which differ between the families."""
    return next((part for name, part in module.named_modules() if name in names), None)


def _attention(block):
    return _part(block, "self_attn", "attn", "attention")


def _mlp(block):
    return _part(block, "mlp", "block_sparse_moe")


def _projection(block):
    return _part(_attention(block), "o_proj", "c_proj", "dense")


def _down(block):
    return _part(_mlp(block), "down_proj", "c_proj", "dense_4h_to_h")


def _matrix(module):
    """[inputs, outputs]"""
    return module.weight.T if isinstance(module, torch.nn.Linear) else module.weight


class _Interrupted(TorchFunctionMode):
    """Shows `visit` the sites of one pass. Those that lie between modules are known by their operations."""

    def __init__(self, model, blocks, visit):
        super().__init__()
        self.model, self.blocks, self.visit = model, blocks, visit
        self.layer, self.stream, self.additions, self.attending = 0, None, [], False

    def logits(self, tokens):
        source = sys.modules[type(self.model).__module__]
        self.eager_attention = source.eager_attention_forward
        with ExitStack() as stack:
            stack.enter_context(patch.object(source, "eager_attention_forward", self._attend))
            for block in self.blocks:
                for hook in self._hooks(block):
                    stack.enter_context(hook)
            with self:
                logits = self.model(torch.tensor([tokens]), use_cache=False).logits[0]
        return self.visit("logits", -1, logits)

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = function.__name__, options or {}
        if name == "softmax" and self.attending:
            scores = arguments[0].masked_fill(arguments[0] < -1e30, -torch.inf)
            return self._at("attention", function(self._at("scores", scores), *arguments[1:], **options))
        if name == "add" and self.additions and any(each is self.stream for each in arguments):
            (term,) = (each for each in arguments if each is not self.stream)
            site = self.additions.pop(0)
            self.stream = self.stream + self._at(site, term)
            if site == "attention_output":
                self.stream = self._at("residual_mid", self.stream)
            return self.stream
        return function(*arguments, **options)

    def _at(self, site, batch):
        return self.visit(site, self.layer, batch[0])[None]

    def _hooks(self, block):
        yield block.register_forward_pre_hook(self._enter)
        yield block.register_forward_hook(lambda _, __, output: self._at("residual", output))
        if getattr(block, "use_parallel_residual", False):
            yield block.post_attention_dropout.register_forward_hook(
                lambda _, __, output: self._at("attention_output", output)
            )
            yield block.mlp.register_forward_hook(lambda _, __, output: self._at("mlp_output", output))
        if (experts := _part(_mlp(block), "experts")) is not None:
            yield experts.register_forward_pre_hook(self._route)
        else:
            yield _down(block).register_forward_pre_hook(lambda _, given: self._at("neurons", given[0]))

    def _enter(self, block, given):
        self.layer = list(self.blocks).index(block)
        self.stream = given[0] if self.layer else self._at("embedding", given[0])
        if not getattr(block, "use_parallel_residual", False):
            self.additions = ["attention_output", "mlp_output"]
        return self.stream, *given[1:]

    def _attend(self, module, queries, keys, values, *more, **options):
        given = {"queries": queries, "keys": keys, "values": values}
        edited = [self._at(site, each.transpose(1, 2)).transpose(1, 2) for site, each in given.items()]
        self.attending = True
        heads, weights = self.eager_attention(module, *edited, *more, **options)
        self.attending = False
        return self._at("heads", heads), weights

    def _route(self, experts, given):
        """Every expert runs on every token, those that were not chosen with a weight of 0."""
        hidden, chosen, weights = given
        every = torch.arange(experts.num_experts).expand(len(hidden), -1)
        return (
            hidden,
            every,
            self._at("router", weights.new_zeros(every.shape).scatter(1, chosen, weights)[None])[0],
        )


def _edited(edit, before):
    chosen = torch.zeros(before.shape, dtype=torch.bool)
    rows = torch.tensor(edit.positions)
    if edit.kind == "Mask":
        chosen[torch.tensor(edit.units)[:, None, None], rows[:, None], torch.tensor(edit.array)] = True
        return before.masked_fill(chosen, -torch.inf)
    by_token = chosen.transpose(0, 1) if edit.site == "scores" else chosen
    by_token[rows[:, None], torch.tensor(edit.units or range(by_token.shape[1]))] = True
    array = None if edit.array is None else torch.from_numpy(edit.array).double()
    match edit.kind:
        case "Steer":
            after = before + edit.amount * array
        case "Patch":
            after = array
        case "Ablate":
            after = torch.zeros(())
        case "Project" | "Clamp":
            unit = array / array.norm()
            after = before + (edit.amount - (before * unit).sum(-1, keepdim=True)) * unit
    return torch.where(chosen & (before > -torch.inf), after, before)


def _measured(metric, tokens, sites):
    logits = sites["logits", -1]
    match metric.kind, metric.arguments:
        case "LogitDiff", (first, second):
            return logits[metric.position, first] - logits[metric.position, second]
        case "LogProb", (token,):
            return logits[metric.position].log_softmax(-1)[token]
        case "Loss", ():
            return torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(tokens[1:]))
        case "Direction", (layer, vector):
            return sites["residual", layer][metric.position] @ torch.from_numpy(vector).double()


def _frozen(norm, whole):
    """The linear map that a norm applies to each part of the vector `whole`."""
    if norm is None:
        return lambda part: part
    centres = isinstance(norm, torch.nn.LayerNorm)
    epsilon = norm.eps if hasattr(norm, "eps") else norm.variance_epsilon
    gain = norm.weight + type(norm).__name__.startswith("Gemma")

    def centred(part):
        return part - centres * part.mean(-1, keepdim=True)

    return lambda part: gain * centred(part) / (centred(whole).square().mean() + epsilon).sqrt()


class Hooked:
    """Answers the questions of `experiments.py`, as `Ours` there does."""

    def __init__(self, source):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            source, dtype=torch.float64, attn_implementation="eager", experts_implementation="eager"
        ).requires_grad_(False)
        self.config = self.model.config
        self.blocks = _part(self.model.base_model, "layers", "h")
        self.norm = _part(self.model.base_model, "norm", "ln_f", "final_layer_norm")

    def sites(self, tokens, edits=(), *, differentiable=False):
        """By site and layer, each after its edits."""
        found = {}

        def visit(site, layer, values):
            for edit in edits:
                if edit.site == site and layer in edit.layers:
                    values = _edited(edit, values)
            # A tensor of its own, since one layer's output is the very tensor that another site is.
            found[site, layer] = values + torch.zeros(values.shape, requires_grad=differentiable)
            return found[site, layer]

        _Interrupted(self.model, self.blocks, visit).logits(tokens)
        return found

    def trace(self, tokens, points, edits=()):
        sites = self.sites(tokens, edits)
        logprobs = sites["logits", -1].log_softmax(-1)
        return {f"{site} {layer}": sites[site, layer] for site, layer in points} | {"logprobs": logprobs}

    def gradients(self, tokens, points, metric, edits=()):
        sites = self.sites(tokens, edits, differentiable=True)
        value = _measured(metric, tokens, sites)
        found = torch.autograd.grad(value, [sites[point] for point in points], materialize_grads=True)
        names = [f"{site} {layer}" for site, layer in points]
        return dict(zip(names, found, strict=True)) | {"metric": value.detach()}

    def weights(self, layer):
        block, heads = self.blocks[layer], self.config.num_attention_heads
        attention, output = _attention(block), _matrix(_projection(block)).unflatten(0, (heads, -1))
        size = output.shape[1]
        if (interleaved := _part(attention, "query_key_value")) is not None:
            inputs = _matrix(interleaved).unflatten(1, (heads, 3, size)).unbind(2)
        elif (fused := _part(attention, "c_attn", "qkv_proj")) is not None:
            matrix = _matrix(fused).unflatten(1, (-1, size))
            inputs = matrix[:, :heads], *matrix[:, heads:].chunk(2, dim=1)
        else:
            inputs = [_matrix(_part(attention, f"{name}_proj")).unflatten(1, (-1, size)) for name in "qkv"]
        found = dict(zip(("query", "key", "value"), (each.transpose(0, 1) for each in inputs), strict=True))
        down = _down(block)
        return found | {"output": output} | ({} if down is None else {"mlp_output": _matrix(down)})

    def vocabulary(self):
        model = self.model
        return {"embedding": model.get_input_embeddings().weight, "unembedding": model.lm_head.weight}

    def attribution(self, tokens, token, minus, position):
        """Each norm on a part's way to the logits keeps the scale that it had in the whole pass."""
        sites = {point: values[position] for point, values in self.sites(tokens).items() if values.ndim < 3}
        results = {point[1]: each[position] for point, each in self.sites(tokens).items() if "heads" in point}
        head, final = self.model.lm_head.weight, _frozen(self.norm, sites["residual", len(self.blocks) - 1])
        direction = (head[token] - head[minus]) / getattr(self.config, "logits_scaling", 1)
        heads, mlps = [], []
        for layer, block in enumerate(self.blocks):
            projection, result = _projection(block), results[layer]
            parts = torch.einsum("hd,hdo->ho", result, _matrix(projection).unflatten(0, result.shape))
            follows = hasattr(block, "post_feedforward_layernorm")  # elsewhere that name is the MLP's norm
            parts = _frozen(
                block.post_attention_layernorm if follows else None, projection(result.flatten())
            )(parts)
            heads.append(final(parts * getattr(block, "residual_multiplier", 1)) @ direction)
            mlps.append(final(sites["mlp_output", layer]) @ direction)
        embedding = final(sites["embedding", 0]) @ direction
        total = sites["logits", -1][token] - sites["logits", -1][minus]
        rest = total - embedding - sum(mlps) - torch.stack(heads).sum()
        whole = torch.stack([embedding, rest, total])
        return {"heads": torch.stack(heads), "mlps": torch.stack(mlps), "embedding, rest and total": whole}

    def lens(self, tokens, layers):
        sites = self.sites(tokens)
        logits = self.model.lm_head(self.norm(torch.stack([sites["residual", layer] for layer in layers])))
        logits /= getattr(self.config, "logits_scaling", 1)
        if cap := getattr(self.config, "final_logit_softcapping", None):
            logits = cap * (logits / cap).tanh()
        top = logits.softmax(-1).topk(3)
        return {"probs": top.values, "tokens": top.indices}

    def cache(self, tokens, layers, held, evicted):
        """What a cache of `held` tokens has, and the logprobs of the others once it has lost some rows."""
        heads, later = range(self.config.num_attention_heads), range(held, len(tokens))
        sites = self.sites(tokens, [Edit("Mask", "scores", range(len(self.blocks)), later, heads, evicted)])
        return {
            f"{site} {layer}": sites[site, layer][:held] for site in ("keys", "values") for layer in layers
        } | {"logprobs": sites["logits", -1][held:].log_softmax(-1)}


def tokens_for(source):
    """Of a real model. The ids are those of tokenizer.json, whose rules AutoTokenizer may replace."""
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(source)
    return tokenizer("Mary gave John the red book, and John thanked")["input_ids"]


class Live:
    """What PyTorch gives in each experiment, in full."""

    reduce = staticmethod(np.asarray)

    def __init__(self, source, tokens):
        self._hooked, self._results = Hooked(source), {}
        sites = dict.fromkeys(("residual_mid", "neurons", "router"), ([], [], 0.0))
        found = self._hooked.sites(tokens)
        for site in dict.fromkeys(site for site, _ in found):
            layers = [layer for name, layer in found if name == site]
            middle = found[site, layers[len(layers) // 2]]
            usual = middle[1:][middle[1:].isfinite()].square().mean().sqrt()
            sites[site] = layers, list(middle.shape), float(f"{usual:.2g}")
        self.facts = Facts(tokens, len(self._hooked.blocks), sites)
        self._experiments = experiments(self.facts)
        self.names = list(self._experiments)

    def __getitem__(self, name):
        if name not in self._results:
            arrays = self._experiments[name](self._hooked)
            self._results[name] = {key: array.numpy() for key, array in arrays.items()}
        return self._results[name]
