"""Schemas that are refused before they reach a model."""

import pytest

from exo_jupyter.config.validation import checked_generate
from exo_jupyter.protocol.errors import RequestError
from tests.support.schemas import chain_of, optional

ASKED = [{"role": "user", "content": "Hi"}]


def tool(parameters):
    return [{"name": "f", "parameters": parameters}]


@pytest.mark.parametrize(
    ("options", "refusal"),
    [
        ({"schema": chain_of(2000)}, 'chain of 2,000 "\\$ref"s.*limit is 1,000'),
        ({"schema": {"anyOf": [{"$id": "urn:tool:0", **chain_of(1001)}]}}, "chain of 1,001"),
        ({"tools": tool(chain_of(2000))}, "The tool 'f' has a chain of 2,000"),
        ({"schema": optional(10_000)}, '10,000 optional properties, and the limit is 2,000.*"required"'),
        ({"schema": {"prefixItems": [optional(2000)] * 11}}, "22,000 properties"),
        ({"tools": tool({"anyOf": [{}] * 10_001})}, "10,001 entries"),
    ],
)
def test_a_schema_beyond_a_limit_is_refused_with_a_remedy(options, refusal):
    with pytest.raises(RequestError, match=refusal):
        checked_generate(ASKED, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"schema": chain_of(1000)},
        {"schema": {"$defs": chain_of(2000)["$defs"]}},
        {"schema": {"$ref": "#/$defs/a", "$defs": {"a": {"items": {"$ref": "#/$defs/a"}}}}},
        {"schema": optional(5000) | {"required": [f"p{n}" for n in range(3000)]}},
        {"schema": {"const": optional(2001)}},
        {"schema": {"$ref": "#/a/x/0", "a": [], "properties": 3, "anyOf": 1, "required": [{}]}},
        {"tools": tool(optional(10_000))},
    ],
    ids=["at the limit", "unused", "recursive", "required", "data", "invalid", "not compiled"],
)
def test_only_what_would_be_costly_counts(options):
    checked_generate(ASKED, **options)
