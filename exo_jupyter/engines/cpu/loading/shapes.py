"""The shapes of a shard's tensors, and the parts of them that it keeps."""

from typing import NamedTuple

Shapes = dict[str, tuple[int, ...]]


class Kept(NamedTuple):
    """What is used of a tensor: these spans along one axis, end to end."""

    axis: int
    spans: tuple[range, ...]

    def shape(self, whole: tuple[int, ...]) -> tuple[int, ...]:
        return (*whole[: self.axis], sum(map(len, self.spans)), *whole[self.axis + 1 :])

    def scaled(self, size: int, whole: int) -> "Kept":
        """For a tensor that has `size` entries, such as packed words or scales, for `whole` of these."""
        if any(edge * size % whole for span in self.spans for edge in (span.start, span.stop)):
            raise ValueError(f"The slice {self.spans} cuts through a quantisation group.")
        return Kept(
            self.axis, tuple(range(s.start * size // whole, s.stop * size // whole) for s in self.spans)
        )
