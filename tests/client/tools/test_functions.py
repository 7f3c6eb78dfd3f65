"""Schemas from functions and classes, and the conversion of what a model writes."""

import enum
import functools
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import date, datetime, time
from pathlib import Path
from typing import Annotated, Literal, TypedDict

import jsonschema
import numpy as np
import pydantic
import pytest

from exo_jupyter import RequestError
from exo_jupyter.client.arguments import generate_request
from exo_jupyter.client.reply import assemble, with_parsed
from exo_jupyter.client.tools import docstrings
from exo_jupyter.client.tools.functions import Function
from exo_jupyter.client.tools.json_schema import answer_shape, shape_of
from exo_jupyter.protocol.llm.requests import Emitted, Finished

INTEGER = {"type": "integer"}


class Unit(enum.Enum):
    C = "celsius"
    F = "fahrenheit"


@dataclass
class Place:
    title: str
    height: int = 0

    def __post_init__(self):
        if self.height < 0:
            raise LookupError("below the sea")


@dataclass
class Tree:
    children: list["Tree"] = field(default_factory=list)


class Person(pydantic.BaseModel):
    age: int = pydantic.Field(ge=0)
    home: Place | None = None


@dataclass
class Team:
    members: list[Person]


def forecast(
    place: Place,
    /,
    days: "list[int]",
    unit: Unit = Unit.C,
    *,
    detail: Annotated[Literal["low", "high"], "How much to say."] = "low",
    start: date | None = None,
    limit: float = float("inf"),
    **rest,
) -> "NotImported":  # noqa: F821
    """Tell the weather.

    Args:
        days: Counted from today.
    """
    return place, days, unit, detail, start


def test_a_signature_and_its_docstring_make_the_schema():
    place = {"title": {"type": "string"}, "height": {"type": "integer", "default": 0}}
    assert Function(forecast).schema == {
        "name": "forecast",
        "description": "Tell the weather.",
        "parameters": {
            "type": "object",
            "required": ["place", "days"],
            "properties": {
                "place": {
                    "type": "object",
                    "properties": place,
                    "required": ["title"],
                    "additionalProperties": False,
                },
                "days": {"type": "array", "items": {"type": "integer"}, "description": "Counted from today."},
                "unit": {"type": "string", "enum": ["celsius", "fahrenheit"], "default": "celsius"},
                "detail": {
                    "type": "string",
                    "enum": ["high", "low"],
                    "default": "low",
                    "description": "How much to say.",
                },
                "start": {"type": "string", "format": "date"},
                "limit": {"type": "number"},
            },
        },
    }


def test_arguments_arrive_as_their_annotations_say():
    given = {"place": {"title": "Oslo"}, "days": [1, "2"], "unit": "fahrenheit", "start": "2024-02-29"}
    assert Function(forecast).bind(given)() == (Place("Oslo"), [1, 2], Unit.F, "low", date(2024, 2, 29))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"rest": 1}, "no argument 'rest'. Its arguments: place, days"),
        ({"days": [1.5]}, "'days' of forecast is wrong: Expected `int`"),
        ({"days": [True]}, "Expected `int`, got `bool`"),
        ({"detail": "all"}, "'detail'"),
        ({"unit": None}, "'unit'"),
        ({"place": {"title": "Baku", "height": -28}}, "below the sea"),
    ],
)
def test_wrong_arguments_are_named(change, complaint):
    with pytest.raises(ValueError, match=complaint):
        Function(forecast).bind({"place": {"title": "Oslo"}, "days": []} | change)


def test_what_a_partial_fixes_is_neither_shown_nor_open_to_the_model():
    def read(root: np.ndarray, path: Path, key: str):
        """Read a file."""
        return root, path, key

    tool = Function(functools.partial(read, "root", key="secret"))
    assert (tool.name, tool.schema["description"]) == ("read", "Read a file.")
    assert tool.schema["parameters"]["properties"] == {"path": {"type": "string"}}
    assert tool.bind({"path": "a"})() == ("root", Path("a"), "secret")
    with pytest.raises(ValueError, match="no argument 'key'"):
        tool.bind({"path": "a", "key": "mine"})
    with pytest.raises(ValueError, match="needs the argument 'path'"):
        tool.bind({})


def test_methods_decorated_functions_and_callable_objects_are_tools():
    class Counter:
        def add(self, unit: "Unit"):
            """Add."""
            return unit

        def __call__(self, unit: "Unit"):
            """Count."""
            return unit

    tools = [Function(each) for each in (Counter().add, functools.cache(Counter().add), Counter())]
    assert [(tool.name, tool.schema["description"]) for tool in tools] == [
        ("add", "Add."),
        ("add", "Add."),
        ("Counter", "Count."),
    ]
    assert [tool.bind({"unit": "celsius"})() for tool in tools] == [Unit.C] * 3


def test_recursive_and_pydantic_arguments_keep_their_rules():
    def plant(tree: Tree, team: Team, count: Annotated[int, pydantic.Field(gt=0)]):
        return tree, team

    tool = Function(plant)
    good = {"tree": {"children": [{"children": [{}]}]}, "team": {"members": [{"age": 3}]}, "count": 1}
    validator = jsonschema.Draft202012Validator(tool.schema["parameters"])
    assert validator.is_valid(good)
    assert tool.bind(good)() == (Tree([Tree([Tree()])]), Team([Person(age=3)]))
    for bad in (
        {"tree": {"children": [{"children": [1]}]}},
        {"team": {"members": [{"age": -1}]}},
        {"count": 0},
    ):
        assert not validator.is_valid(good | bad)
        with pytest.raises(ValueError, match="is wrong"):
            tool.bind(good | bad)


@pytest.mark.parametrize(
    "arguments",
    [
        "Args:\n    a (dict(str, int)): The first,\n        see: this.\n    b: Second.\nReturns:\n  a: No.",
        "Args:\n  a: The first, see: this.\n  b:\n    Second.\n\nb: is prose.",
        "Parameters\n----------\na : int\n    The first,\n    see: this.\nb\n    Second.\n\n"
        "Returns\n-------\na\n  No.",
        ":param int a: The first,\n    see: this.\n:type a: int\n:param b: Second.\n:returns: No.",
        ":param dict[str, int] a: The first, see: this.\n:param b: Second.\n:raises a b c: No.",
        "Args:\n  a: The first, see: this.\nKeyword Args:\n  b: Second.\nRaises:\n  whatever it likes",
    ],
)
def test_each_style_of_docstring_is_read(arguments):
    assert docstrings.read(f"Add.\n\nNote: exactly.\n\n{arguments}") == (
        "Add.\n\nNote: exactly.",
        {"a": "The first, see: this.", "b": "Second."},
    )


def plot(values: np.ndarray): ...
def lost(value: "Missing"): ...  # noqa: F821


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"tools": [lambda x: x]}, "Write the function with def"),
        ({"tools": forecast}, "tools must be a list"),
        ({"tools": ["forecast"]}, "Tool 0 must be"),
        ({"tools": [forecast, forecast]}, "Two tools are named"),
        ({"tools": [plot]}, "argument 'values' of the tool 'plot' has the type ndarray"),
        ({"tools": [lost]}, "name 'Missing' is not defined"),
        ({"tools": [max]}, "Wrap it in a def"),
        ({"schema": Place("Oslo")}, "not an instance of Place"),
        ({"schema": np.ndarray}, "JSON cannot describe"),
    ],
)
def test_what_cannot_be_described_is_refused(options, complaint):
    with pytest.raises(RequestError, match=complaint):
        generate_request([{"role": "user", "content": "Hi"}], **options)


def test_a_class_allows_no_fields_but_its_own():
    validator = jsonschema.Draft202012Validator(answer_shape(Person).schema)
    assert validator.is_valid({"age": 1, "home": {"title": "Oslo"}})
    assert not validator.is_valid({"age": 1, "home": {"title": "Oslo", "more": 1}})


@pytest.mark.parametrize(
    ("schema", "text", "reason", "parsed", "complaint"),
    [
        ({}, '{"a": [1]}', "stop", {"a": [1]}, None),
        (list[Place], '[{"title": "Oslo"}]', "length", [Place("Oslo")], None),
        (Person, '{"age": 3}', "stop", Person(age=3), None),
        (int, "12", "stop", 12, None),
        (int, "12", "length", None, "cut off at the token limit"),
        (Place, '{"title": "Os', "cancelled", None, "cancelled"),
        (Place, "", "tool_calls", None, "called a tool"),
        (Place, '{"title": "Baku", "height": -28}', "stop", None, "below the sea"),
    ],
)
def test_an_answer_is_parsed_or_says_why_not(schema, text, reason, parsed, complaint):
    reply = with_parsed(assemble([Emitted(text, "", None, 0.1), Finished(reason)], seed=0), schema)
    assert (reply.text, reply.parsed) == (text, parsed)
    assert complaint in reply.parse_error if complaint else reply.parse_error is None
    assert not complaint or complaint in reply._repr_html_()


class Size(TypedDict):
    width: int


@pytest.mark.parametrize(
    ("kind", "schema", "written", "value"),
    [
        (list, {"type": "array"}, [1], [1]),
        (dict, {"type": "object"}, {"a": 1}, {"a": 1}),
        (set[int], {"type": "array", "items": INTEGER, "uniqueItems": True}, ["1"], {1}),
        (
            tuple[int],
            {"type": "array", "minItems": 1, "maxItems": 1, "prefixItems": [INTEGER], "items": False},
            [1],
            (1,),
        ),
        (int | None, {"anyOf": [INTEGER, {"type": "null"}]}, "null", None),
        (Literal["a"] | None, {"anyOf": [{"type": "string", "enum": ["a"]}, {"type": "null"}]}, "null", None),
        (Literal[1, None], {"enum": [None, 1]}, "1", 1),
        (Literal[2], INTEGER | {"enum": [2]}, "2", 2),
        (
            list[Size],
            {
                "type": "array",
                "items": {
                    "type": "object",
                    "properties": {"width": INTEGER},
                    "required": ["width"],
                    "additionalProperties": False,
                },
            },
            [{"width": "3"}],
            [{"width": 3}],
        ),
    ],
)
def test_each_kind_of_type_has_its_schema_and_its_conversion(kind, schema, written, value):
    shape = shape_of(kind, "it")
    assert json.dumps(shape.schema) == json.dumps(schema)  # the order of the keys shows in a prompt
    assert shape.convert(written) == value


def test_a_line_that_begins_with_a_cross_reference_is_no_section():
    assert docstrings.read("Add, as\n:func:`sum` does.") == ("Add, as\n:func:`sum` does.", {})


@pytest.mark.parametrize(
    "docstring",
    [
        "Args:\n    a: one\n    b: two",
        "Add.\n\nArgs:\n    a: one\n    a stray line\n    b (Literal['x:y']): two\n\nProse.",
        "Add.\n\nParameters\n---\na : int\n    one\nb\n    two",
    ],
)
def test_a_loosely_written_docstring_keeps_its_descriptions(docstring):
    assert docstrings.read(docstring)[1] == {"a": "one", "b": "two"}


@pytest.mark.parametrize("kind", [date, time, datetime, pydantic.AwareDatetime, time | None])
@pytest.mark.parametrize("written", [0, 7.5, "0", "0730", "86400"])
def test_a_number_is_no_date_or_time(kind, written):
    with pytest.raises(ValueError, match="valid date"):
        answer_shape(kind).convert(written)


@pytest.mark.parametrize(("kind", "written"), [(float, "1e999"), (int, 1e30)])
def test_a_number_that_would_not_arrive_exactly_is_refused(kind, written):
    with pytest.raises(ValueError, match=r"Out of range|Expected `int`|exceeded"):
        answer_shape(kind).convert(written)


@pytest.mark.parametrize(
    ("kind", "written"), [(time, "12:30:00"), (time, "12:30:00Z"), (datetime, "2024-01-02T10:00:00")]
)
def test_a_time_needs_no_zone_unless_its_type_does(kind, written):
    shape = answer_shape(kind)
    assert "format" not in shape.schema
    validator = jsonschema.Draft202012Validator(shape.schema)
    assert (validator.is_valid(written), validator.is_valid("noon")) == (True, False)
    assert shape.convert(written) == kind.fromisoformat(written)
    assert answer_shape(pydantic.AwareDatetime).schema["format"] == "date-time"


def test_a_converted_value_is_neither_used_up_nor_judged_again():
    @dataclass
    class Tally:
        counts: Iterable[int]
        signed: bool

        def __post_init__(self):
            self.signed = int(self.signed)

    tally = answer_shape(Tally).convert({"counts": [1, "2"], "signed": True})
    assert (list(tally.counts), tally.signed) == ([1, 2], 1)


def test_text_that_any_branch_takes_as_text_keeps_its_quotes():
    class Numbered(pydantic.BaseModel):
        kind: Literal["numbered"]
        id: int

    class Named(pydantic.BaseModel):
        kind: Literal["named"]
        id: str = pydantic.Field(pattern="^1")
        count: Literal[1, 2]

    convert = answer_shape(Numbered | Named).convert
    assert convert({"kind": "named", "id": "12", "count": "2"}) == Named(kind="named", id="12", count=2)
    assert convert({"kind": "named", "id": "12", "count": 2.0}).count == 2
    assert convert({"kind": "numbered", "id": "12"}).id == 12
    with pytest.raises(ValueError, match="should match pattern"):
        answer_shape(Named).convert({"kind": "named", "id": "2", "count": 1})


def test_quotes_are_dropped_only_where_the_type_wants_none():
    @dataclass
    class Order:
        size: Literal[1, 2]
        limit: int | None
        note: str

    written = {"size": "2", "limit": "null", "note": "2"}
    assert answer_shape(list[Order]).convert([written]) == [Order(2, None, "2")]


def test_a_malformed_section_is_no_part_of_the_description():
    assert docstrings.read("Add.\n\nArgs:\n    a is the first") == ("Add.", {})


@pytest.mark.parametrize(
    ("kind", "written"),
    [
        (Literal[1, 2], True),
        (Literal[1, 2, None], True),
        (enum.IntEnum("Level", "LOW"), True),
        (list[bool], ["yes"]),
        (dict[str, list[Literal[1, 2]]], {"a": [2, True]}),
    ],
)
def test_true_is_no_number_and_yes_is_no_bool(kind, written):
    with pytest.raises(ValueError, match="Expected"):
        answer_shape(kind).convert(written)
