"""Reads the shipped model cards and the user's own."""

import functools
import os
import re
import tomllib
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from exo_jupyter.protocol.build import PACKAGE
from exo_jupyter.protocol.cards import HUB_ID, CardProblem, ModelCard, card_fields
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.files import decode_text, own_config
from exo_jupyter.protocol.hosts import Hosts
from exo_jupyter.protocol.messages.client import FitCards

_LARGEST_FILE = 64 * 1024


@dataclass
class CardFiles:
    """The cards that could be read, and what is wrong with the others."""

    cards: list[ModelCard]  # the user's come first
    problems: list[CardProblem] = field(default_factory=list)

    def named(self, name: str) -> ModelCard | None:
        """The card with this short name.

        Raises LoadError if a bad file claims the name, since another card's model would be a wrong one.
        """
        for problem in self.problems:
            if problem.name == name.lower():
                raise LoadError(str(problem))
        return next((card for card in self.cards if card.name == name.lower()), None)

    def describing(self, source: str) -> ModelCard | None:
        return next((card for card in self.cards if _key(card.id) == _key(source)), None)

    def warn(self) -> None:
        for problem in self.problems:
            message = f"This model card is ignored. {problem.reason}"
            warnings.warn_explicit(message, UserWarning, str(problem.file), 0)


def cards_folder() -> Path:
    return own_config() / "cards"


def read_card_files() -> CardFiles:
    card_files, files = CardFiles([]), []
    try:
        files = _files_in(cards_folder())
    except FileNotFoundError:
        pass
    except OSError as error:
        reason = f"It must be a readable folder: {error.strerror}."
        card_files.problems.append(CardProblem(cards_folder(), reason, ""))
    for file in files:
        _add(card_files, file)
    taken = {card.name for card in card_files.cards}
    card_files.cards += [
        msgspec.structs.replace(card, name=card.id) if card.name in taken else card
        for card in _shipped().cards
        if not card_files.describing(card.id)
    ]
    return card_files


def catalog_request(hosts: Hosts | None, hub_settings: dict[str, str]) -> FitCards:
    card_files = read_card_files()
    return FitCards(tuple(card_files.cards), tuple(map(str, card_files.problems)), hosts, hub_settings)


def _files_in(folder: Path) -> list[Path]:
    visible = (path for path in folder.iterdir() if not path.name.startswith("."))
    return sorted(path for path in visible if path.name.lower().endswith(".toml"))


def _key(source: str) -> str:
    """One spelling of a source. The Hub ignores case."""
    return os.path.realpath(source) if os.path.isabs(source) else source.lower()


@functools.cache
def _shipped() -> CardFiles:
    return CardFiles([ModelCard(**card_fields(_table(file))) for file in _files_in(PACKAGE / "cards")])


def _add(card_files: CardFiles, file: Path) -> None:
    table: dict[str, Any] = {}
    try:
        table = _table(file)
        fields = card_fields(table)
        base = _shipped().describing(fields["id"]) or _bare(fields["id"], file)
        card = msgspec.structs.replace(base, **fields, file=str(file))
        for other in card_files.cards:
            if other.name == card.name or _key(other.id) == _key(card.id):
                shared = "name" if other.name == card.name else "id"
                raise LoadError(f"{other.file} has the same {shared}. Change or remove one of the two.")
        card_files.cards.append(card)
    except LoadError as error:
        card_files.problems.append(CardProblem(file, str(error), str(table.get("name", file.stem)).lower()))


def _bare(source: str, file: Path) -> ModelCard:
    return ModelCard(source, file.stem.lower() if HUB_ID.fullmatch(file.stem) else source)


def _table(file: Path) -> dict[str, Any]:
    try:
        if not file.is_file() or file.stat().st_size > _LARGEST_FILE:
            raise LoadError(f"It must be a file of at most {_LARGEST_FILE:,} bytes.")
        return _parsed(decode_text(file.read_bytes()).splitlines())
    except OSError as error:
        raise LoadError(f"It cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise LoadError(f"It is not UTF-8 text (at byte {error.start:,}). Save it as UTF-8.") from None


def _parsed(lines: list[str]) -> dict[str, Any]:
    try:
        return tomllib.loads("\n".join(lines))
    except (ValueError, RecursionError) as error:
        place = re.search(r"at line (\d+), column \d+\)$|at end of document\)$", str(error))
        # With escapes, so that a no-break space or a curly quote shows.
        line = f" The line is {lines[int(place[1] or 0) - 1][:80]!a}." if place else ""
        raise LoadError(f"It is not valid TOML: {error}.{line}") from None
