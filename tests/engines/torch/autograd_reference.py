"""The gradient by every tensor that plain, unsplit transformers computes. A site is known by its values."""

import numpy as np
import torch
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from exo_jupyter.engines.torch.loading.skeleton import decoder_layers
from tests.engines.reference import oracle
from tests.engines.slopes import ROWS, TOKENS, weights_of


class Autograd(TorchFunctionMode):
    def __init__(self, folder):
        super().__init__()
        self._values, self._edges = [], []
        model = oracle.load(folder)
        # The site "embedding" is the first layer's input, and some models also use the embeddings elsewhere.
        decoder_layers(model)[0].register_forward_pre_hook(
            lambda _, given: (given[0].clone(), *given[1:]) if given else None
        )
        with self:
            logits = model(input_ids=torch.tensor([TOKENS]), use_cache=False).logits[0, ROWS]
        metric = (logits * torch.from_numpy(weights_of(logits))).sum()
        self._gradients = torch.autograd.grad(metric, self._edges, allow_unused=True)

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        for each in result if isinstance(result, tuple) else [result]:
            if torch.is_tensor(each) and each.grad_fn and each.is_floating_point():
                self._values.append(each.detach().clone())  # it may yet be changed in place
                self._edges.append(get_gradient_edge(each))
        return result

    def has(self, values, gradient, tolerance=1e-3):
        """Whether a tensor with these values has this gradient. None if no tensor has the values."""
        verdicts = [
            _near(gradient, lay_out(torch.zeros(theirs.shape) if slope is None else slope), tolerance)
            for theirs, slope in zip(self._values, self._gradients, strict=True)
            if theirs.numel() == values.size
            for lay_out in (torch.flatten, _by_token)
            if _near(values, lay_out(theirs), tolerance)
        ]
        return any(verdicts) if verdicts else None


def _by_token(by_head):
    return (by_head.flatten(0, -3).transpose(0, 1) if by_head.ndim > 2 else by_head).flatten()


def _near(ours, theirs, tolerance):
    """Within a share of the largest value. Masked places are passed over."""
    shown = np.isfinite(ours.ravel())
    ours, theirs = ours.ravel()[shown], theirs.numpy()[shown]
    return np.abs(ours - theirs).max() <= tolerance * np.abs(theirs).max() + 1e-7
