"""What must hold of the matrices that any engine serves, for any architecture."""

import numpy as np
from safetensors.numpy import load_file

from exo_jupyter.engines.checkpoint.tensor_names import layer_of
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.weights import MATRIX_SITES
from tests.engines.mlx.test_probes import Recorder, served

QKV, ENDS = {"query", "key", "value"}, {"embedding", "unembedding"}


def matrices_of(model):
    """Those that are served, by role and layer, and the roles that are refused although their site is not."""
    last, found, refused = len(model.facts) - 1, {}, set()
    places = [(role, layer) for role in MATRIX_SITES for layer in range(last + 1)]
    for role, layer in [("embedding", 0), *places, ("unembedding", last)]:
        try:
            found[role, layer] = model.owner(layer).matrix(role, layer)
        except RequestError:
            if MATRIX_SITES.get(role) not in model.facts[layer].unserved:
                refused.add(role)
    return found, refused


def activations_of(model, tokens):
    """Each token runs alone, at position 0, where RoPE changes nothing: [tokens, n] for each site."""
    points = [point for point in served(model) if point[0] not in ("scores", "attention")]
    probes = [Recorder(points) for _ in tokens]
    logits = [model.run(0, [token], probe=probe) for token, probe in zip(tokens, probes, strict=True)]
    seen = {point: np.stack([probe.seen[point].ravel() for probe in probes]) for point in points}
    return seen | {"logits": np.concatenate(logits)}


def in_same_order(computed, seen):
    """Norms, biases and multipliers lie between them, so each column need only be much like its own."""
    likeness = np.abs(np.corrcoef(computed.T, seen.T))[: computed.shape[1], computed.shape[1] :]
    return (likeness.diagonal() > 0.9 * likeness.max(axis=0)).all()


def _spans(matrix, logits):
    """Whether the logits, less a bias, are products with a matrix that has more rows than columns."""
    wanted = (logits - logits.mean(axis=0)).T
    error = matrix @ np.linalg.lstsq(matrix, wanted)[0] - wanted
    return len(matrix) > matrix.shape[1] and np.abs(error).max() < 1e-3 * np.abs(wanted).max()


def not_in_the_files(found, folder):
    """The roles of the matrices that have a row which is no row or column of a tensor of their layer."""
    tensors = {key: each for key, each in load_file(folder / "model.safetensors").items() if each.ndim == 2}
    roles = set()
    for (role, layer), matrix in found.items():
        ours = [each for key, each in tensors.items() if role in ENDS or layer_of(key) in (layer, None)]
        rows = {row.tobytes() for each in ours for row in (*each, *each.T)}
        if not all(row.tobytes() in rows for row in matrix):
            roles.add(role)
    return roles


def unlike_their_sites(found, model):
    """The roles of the matrices whose product with their captured input is not their captured output."""
    tokens, roles = range(1, 41), set()
    seen = activations_of(model, tokens)
    for (role, layer), matrix in found.items():
        stream = seen.get(("residual", layer - 1) if layer else ("embedding", 0))
        inputs, product, site = {
            "embedding": (np.eye(41, len(matrix))[tokens], matrix, ("embedding", 0)),
            "unembedding": (seen.get(("residual", layer)), matrix.T, "logits"),
            "output": (seen.get(("heads", layer)), matrix, ("attention_output", layer)),
            "mlp_output": (seen.get(("neurons", layer)), matrix, ("mlp_output", layer)),
        }.get(role) or (stream, matrix.T, (MATRIX_SITES[role], layer))
        if inputs is not None and site in seen:
            centred = inputs - inputs.mean(axis=1, keepdims=True)  # as by a LayerNorm
            computed = [inputs @ product, centred @ product]
            if role in QKV:  # as by a LayerNorm of each head
                by_head = computed[-1].reshape(len(tokens), *model.facts[layer].shape(site[0]))
                computed.append((by_head - by_head.mean(axis=2, keepdims=True)).reshape(len(tokens), -1))
            is_alike = any(in_same_order(each, seen[site]) for each in computed)
            if not (is_alike or (role == "unembedding" and _spans(matrix, seen[site]))):
                roles.add(role)
    return roles
