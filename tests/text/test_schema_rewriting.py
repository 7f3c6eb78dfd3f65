"""Whatever way a model takes through the grammar of a class or a schema, its answer is accepted."""

import collections
import dataclasses
import datetime
import enum
import json
import pathlib
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Literal
from uuid import UUID

import jsonschema
import numpy as np
import pydantic
import pytest
from pydantic import BaseModel, Discriminator, Field, Tag

from exo_jupyter.client.tools.json_schema import answer_shape
from exo_jupyter.conformance.checkpoints import END
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.text.structured_output import Constraint, GrammarCompiler
from tests.text.chat_formats import template, vocabulary_of

STARS = {"type": "integer", "minimum": 1, "maximum": 5}


class Colour(enum.Enum):
    RED = "red"
    SKY = "sky (blue)"


class Level(enum.Enum):
    LOW = 1
    HIGH = 2


class Walk(BaseModel):
    how: Literal["walk"] = "walk"
    uphill: bool = False


class Ride(BaseModel):
    how: Literal["bike", "bus"] = "bus"


class Detour(BaseModel):
    how: Literal["detour"] = "detour"
    then: Annotated["Detour | Walk", Field(discriminator="how")]


@dataclasses.dataclass
class Entry:
    file: pathlib.Path
    colours: frozenset[Colour]


Leg = Annotated[Walk | Ride, Field(discriminator="how")]
# Their schemas also work as they are, which is how an HTTP client sends them.
PLAIN = {
    "tagged": Leg,
    "recursive": Detour,
    "nested tags": Annotated[Leg | Detour, Field(discriminator="how")],
    "path": pathlib.Path,
    "uuid4": pydantic.UUID4,
    "bytes": bytes,
    "base64": pydantic.Base64Bytes,
    "secret": pydantic.SecretStr,
    "address": pydantic.IPvAnyAddress,
    "enum keys": dict[Colour, bool],
    "literal key": dict[Literal["x"], bool],
    "uuid keys": dict[UUID, bool],
    "short keys": dict[Annotated[str, Field(max_length=2)], bool],
    "path keys": dict[pathlib.Path, bool],
}
CLASSES = PLAIN | {
    "dataclass": Entry,
    "set": set[int],
    "chosen by a function": Annotated[
        Annotated[Walk, Tag("a")] | Annotated[Ride, Tag("b")],
        Discriminator(lambda data: "a" if "uphill" in data or data.get("how") == "walk" else "b"),
    ],
    "numbered enum keys": dict[Level, bool],
    "counter": collections.Counter[Colour],
    "int keys": dict[pydantic.PositiveInt, bool],
    "bool keys": dict[bool, bool],
    "date keys": dict[datetime.date, bool],
    "pattern keys": dict[Annotated[str, Field(pattern="^a+$")], bool],
    "price": Annotated[Decimal, Field(gt=0, max_digits=4, decimal_places=2)],
    "decimal": Decimal,
    "fraction": Fraction,
    "complex": complex,
    "time": datetime.time,
    "naive": pydantic.NaiveDatetime,
    "own format": Annotated[str, Field(json_schema_extra={"format": "colour"})],
}


@pytest.fixture(scope="module")
def answers():
    """Gives the answers of a model that writes at random, and likes punctuation and dislikes exponents."""
    vocabulary = vocabulary_of(template())
    compiler, liking = GrammarCompiler(vocabulary, [END]), np.ones(len(vocabulary.tokenizer))
    liking[list(b'"}],')], liking[list(b"eE")], liking[128:] = 10, 1e-9, 1e-3

    def answer(grammar, random):
        matcher, tokens = compiler.matcher(grammar), []
        while not matcher.is_complete:
            allowed = np.flatnonzero(
                np.unpackbits(np.frombuffer(matcher.allowed, np.uint8), bitorder="little")
            )
            tokens.append(int(random.choice(allowed, p=liking[allowed] / liking[allowed].sum())))
            matcher.consume(tokens[-1])
        return json.loads(vocabulary.decode(tokens))

    def several(schema):
        grammar, random = (
            compiler.grammar(Constraint("schema", json.dumps(schema)), None),
            np.random.default_rng(0),
        )
        return [answer(grammar, random) for _ in range(12)]

    return several


def holding(kind):
    return pydantic.create_model("Holder", it=(kind, ...))


@pytest.mark.parametrize("name", CLASSES)
def test_every_answer_for_a_class_is_an_instance(answers, name):
    kind = holding(CLASSES[name])
    shape = answer_shape(kind)
    found = answers(shape.schema)
    assert all(isinstance(shape.convert(answer), kind) for answer in found)
    assert any(answer["it"] for answer in found)


@pytest.mark.parametrize("name", PLAIN)
def test_the_schema_that_pydantic_writes_works_as_a_dict(answers, name):
    kind = holding(PLAIN[name])
    schema = kind.model_json_schema()
    for answer in answers(schema):
        jsonschema.validate(answer, schema)
        kind.model_validate_json(json.dumps(answer))


def test_a_url_keeps_to_the_schemes_of_its_type(answers):
    assert {url.partition("://")[0] for url in answers(answer_shape(pydantic.HttpUrl).schema)} == {
        "http",
        "https",
    }


@pytest.mark.parametrize(
    ("schema", "keys"),
    [
        ({"properties": {"stars": STARS}, "patternProperties": {"^stars$": {"minimum": 5}}}, {"stars"}),
        ({"required": ["stars"], "patternProperties": {"^stars$": STARS}}, {"stars"}),
        ({"properties": {"a": STARS, 'é"': STARS}, "patternProperties": {'^(a|é")$': STARS}}, {"a", 'é"'}),
        ({"patternProperties": {"^a$": STARS}, "allOf": [{"required": ["a"]}]}, {"a"}),
        ({"properties": {"a": STARS}, "patternProperties": {"^a$": STARS}, "maxProperties": 1}, {"a"}),
        ({"properties": {"a": STARS}, "patternProperties": {"^[ab]$": STARS}}, {"a", "b"}),
        ({"required": ["a"], "propertyNames": {"enum": ["a"]}, "additionalProperties": STARS}, {"a"}),
    ],
)
def test_a_pattern_may_match_a_property_that_is_declared(answers, schema, keys):
    schema = {"type": "object", "additionalProperties": False} | schema
    found = answers(schema)
    for answer in found:
        jsonschema.validate(answer, schema)
    assert {key for answer in found for key in answer} == keys


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"oneOf": [Walk.model_json_schema()] * 2, "discriminator": {"propertyName": "how"}}, "oneOf"),
        ({"propertyNames": {"pattern": "^a", "maxLength": 2}}, "propertyNames"),
        ({"propertyNames": {"enum": ["a"]}, "properties": {"b": STARS}}, "propertyNames"),
        ({"type": "string", "format": "uri-reference"}, "format"),
    ],
)
def test_what_cannot_be_restated_is_refused_by_name(answers, schema, keyword):
    with pytest.raises(RequestError, match=keyword):
        answers(schema)
