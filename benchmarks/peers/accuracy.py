"""How far each program's predictions are from those of transformers in float32, on English prose."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks.figures import LARGE, MEDIUM, Figure, divergences, size_of
from benchmarks.peers import programs
from benchmarks.peers.folders import kept
from benchmarks.peers.processor import instructions
from benchmarks.peers.programs import PEERS, WIDTHS, Program
from benchmarks.peers.results import faster_phases

# Paragraphs from this project's docs, which no model has seen. A copy keeps the figures comparable.
_TEXT = Path(__file__).with_name("passages.txt")
_PASSAGES, _PASSAGE_TOKENS = 4, 256
_UNIT = "millionths of a nat"


def against_float32(
    rounds: int, sources: Sequence[str] = (MEDIUM, LARGE), widths: Sequence[int] = (*WIDTHS,)
) -> Iterator[Figure]:
    """It is the same in every round."""
    if not programs.installed():
        return
    for source in sources:
        reference = _Reference(source)
        for bits in widths:
            with programs.ours(source, bits) as model:
                ours = reference.divergence(model)
            for name in PEERS:
                phases = " and ".join(faster_phases(source, bits, name))
                against = f"{name}, the faster peer in {phases}" if phases else name
                title = f"Mean KL from float32, {size_of(source)}, {WIDTHS[bits]}, {_UNIT}, against {against}"
                yield Figure(title, 1e6 * ours, 1e6 * reference.divergence_of_peer(name, bits), at_most=1.1)


class _Reference:
    """The logits of transformers for the passages, which are computed once."""

    def __init__(self, source: str) -> None:
        tokens = programs.tokenize(source, " ".join(_TEXT.read_text().split()))
        self._source = source
        self._passages = np.reshape(tokens[: _PASSAGES * _PASSAGE_TOKENS], (_PASSAGES, -1)).tolist()
        file = kept(source, f"reference-{_digest(self._passages)}.npy", self._compute)
        self._logits = np.load(file, mmap_mode="r")  # [passages, tokens, vocab]

    def divergence(self, program: Program) -> float:
        pairs = zip(self._logits, self._passages, strict=True)
        return float(np.mean([divergences(logits, program.logits(tokens)) for logits, tokens in pairs]))

    def divergence_of_peer(self, name: str, bits: int) -> float:
        """It is kept, since only a peer's version and the processor can change it."""
        with programs.peer(name, self._source, bits) as peer:
            key = _digest([self._passages, name, bits, peer.version(), instructions()])
            file = kept(
                self._source,
                f"divergence-{key}.json",
                lambda path: path.write_text(f"{self.divergence(peer)}"),
            )
        return float(file.read_text())

    def _compute(self, path: Path) -> None:
        with programs.transformers(self._source, "float32") as model, path.open("wb") as file:
            np.save(file, np.stack([model.logits(tokens) for tokens in self._passages]))


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
