"""Sizes prefill chunks. Pure."""

import math

_TARGET_SECONDS = 0.5  # bounds how long a cancel waits
_SMALLEST, _FIRST = 8, 16  # tokens


class ChunkSizer:
    """Sizes prefill chunks by time, since a token can cost anything from microseconds to seconds."""

    def __init__(self, largest: int) -> None:
        self._largest = largest
        self.tokens = _FIRST
        self._decode_seconds = 0.0

    def budget(self, streams_waiting: bool) -> int:
        """Prompt tokens for the next step: fewer while it holds up other requests' next tokens."""
        return max(_SMALLEST, self.tokens // 4) if streams_waiting else self.tokens

    def overlapping(self, prompt_tokens: int, ranks: int) -> int:
        """The chunk that gets one prompt through a pipeline soonest.

        Every rank is idle for `ranks - 1` chunks, while the pipeline fills and drains. Against that, every
        chunk has a fixed cost. That is not measured, so that a prompt is cut alike from run to run.
        """
        if ranks == 1:
            return prompt_tokens
        fixed = self._largest / 128  # in tokens: 4 on a CPU, and 16 on a GPU
        best = math.sqrt(prompt_tokens * fixed / (ranks - 1))
        return _SMALLEST * math.ceil(max(best, 8 * fixed) / _SMALLEST)

    def observe(self, prompt_tokens: int, seconds: float) -> None:
        """Learn from a step that took `seconds` on its slowest rank."""
        if not prompt_tokens:
            self._decode_seconds += (seconds - self._decode_seconds) / 2
            return
        # Every step reads all the weights. Where that alone is slow, small chunks would mostly pay for it.
        target = max(_TARGET_SECONDS, 4 * self._decode_seconds)
        fitting = prompt_tokens * target / max(seconds, 1e-6)
        if seconds <= target:
            # A short chunk overstates the cost of a token, so one that was in time never lowers the size.
            # Attention's cost is quadratic, so no measurement is trusted beyond twice its length.
            fitting = max(self.tokens, min(fitting, 2 * prompt_tokens))
        # Powers of two repeat from run to run, and so does 16-bit rounding, which can depend on the shape.
        self.tokens = 1 << (int(min(max(fitting, _SMALLEST), self._largest)).bit_length() - 1)
