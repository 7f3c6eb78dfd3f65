"""Holds the arguments of a `strict` tool to its schema, once the model has written them."""

from exo_jupyter.text.chat_messages import Json

_LONGEST_REASON = 400


def breach(arguments: Json, parameters: Json) -> str:
    """What is wrong with the arguments, or else an empty string."""
    from jsonschema import Draft202012Validator as Validator  # type: ignore[import-untyped]
    from referencing import Registry

    try:
        # With a registry of its own, no reference is fetched.
        validator = Validator(parameters, registry=Registry(), format_checker=Validator.FORMAT_CHECKER)
        error = next(validator.iter_errors(arguments), None)
    except Exception as failure:  # a schema that is no schema can make it raise anything
        return f"The tool's parameters are no usable JSON Schema: {str(failure)[:_LONGEST_REASON]}"
    return (
        f"The arguments are wrong at {error.json_path}: {error.message[:_LONGEST_REASON]}." if error else ""
    )
