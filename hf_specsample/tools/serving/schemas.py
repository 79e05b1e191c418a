"""JSON schemas as xgrammar enforces them. It passes over some keywords in silence, so those are refused here."""

import json
import re
from collections.abc import Iterator
from typing import Any

from .errors import ApiError

_LONGEST = 120_000  # characters; the time to compile a schema grows faster than its length
_LARGEST_MULTIPLE = 1024
_NOT_ENFORCED = {
    *("not", "if", "contains", "unevaluatedItems", "minProperties", "maxProperties", "$dynamicRef"),
    *("dependentRequired", "dependentSchemas", "dependencies"),
}
_BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}
_NESTED = {"items", "prefixItems", "additionalProperties", "propertyNames", "anyOf", "oneOf", "allOf"}
_LOCAL_REF = re.compile(rf"#(/({'|'.join(map(re.escape, _BY_NAME | _NESTED))})(/.*)?)?")
_LOOKAROUND = re.compile(r"\(\?<?[=!]")
_RANGE = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
# xgrammar reads these only beside their type.
_BOUNDS = dict(
    object={"properties", "required", "patternProperties", "propertyNames"},
    array={"items", "prefixItems", "minItems", "maxItems"},
    string={"pattern", "minLength", "maxLength"},
    number=_RANGE | {"multipleOf"},
)
_CHOOSING = {"$ref", "anyOf", "oneOf", "allOf", "enum", "const"}
# Of each group, xgrammar reads only one set of keywords.
_RIVALS = (
    [*({keyword} for keyword in sorted(_CHOOSING)), set().union(*_BOUNDS.values())],
    [{"format"}, {"pattern"}, {"minLength", "maxLength"}],
    [{"multipleOf"}, _RANGE],
    [{"properties", "required"}, {"patternProperties"}, {"propertyNames"}],
)
_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


def enforceable(schema: Any, param: str) -> Any:
    """A copy that allows nothing more, and leaves less unsaid."""
    if len(json.dumps(schema)) > _LONGEST:
        raise ApiError(param, f"a schema may have {_LONGEST:,} characters")
    try:
        return _spelt_out(schema, param)
    except (AttributeError, TypeError, RecursionError):
        raise ApiError(param, "it is not a valid JSON schema") from None


def _spelt_out(schema: Any, param: str) -> Any:
    if isinstance(schema, list):
        return [_spelt_out(one, param) for one in schema]
    if isinstance(schema, bool):
        return schema
    for fault in _not_enforced(schema):
        raise ApiError(param, f"this server cannot enforce {fault}")
    own = _with_types(schema)
    for key in own.keys() & _NESTED:
        own[key] = _spelt_out(own[key], param)
    for key in own.keys() & _BY_NAME:
        own[key] = {name: _spelt_out(one, param) for name, one in own[key].items()}
    # xgrammar writes only the properties and items that are declared.
    for name in own.get("required", ()):
        own.setdefault("properties", {}).setdefault(name, own.get("additionalProperties", True))
    if "array" in own.get("type", ()) and "prefixItems" not in own:
        own.setdefault("items", {})
    return own


def _with_types(schema: dict[str, Any]) -> dict[str, Any]:
    """Bounds get the type that they are for. A type beside a choice goes into each option."""
    own = dict(schema)
    if "type" not in own:
        return own | next((dict(type=kind) for kind, bounds in _BOUNDS.items() if own.keys() & bounds), {})
    for key in own.keys() & {"anyOf", "oneOf", "allOf"}:
        own[key] = [dict(type=own["type"]) | option for option in own[key]]
    if "enum" in own:
        own["enum"] = [value for value in own["enum"] if _is_of(value, own)]
    return own


def _is_of(value: Any, schema: dict[str, Any]) -> bool:
    if isinstance(value, float) and not value.is_integer():
        return "number" in schema["type"]
    return _TYPES.get(type(value), "null") in _types_in(schema)


def _types_in(schema: dict[str, Any]) -> str:
    return str(schema["type"]).replace("integer", "number")


def _not_enforced(schema: dict[str, Any]) -> Iterator[str]:
    yield from schema.keys() & _NOT_ENFORCED
    for rivals in _RIVALS:
        if len(given := [min(both) for keywords in rivals if (both := schema.keys() & keywords)]) > 1:
            yield " beside ".join(given)
    if schema.get("uniqueItems"):
        yield "uniqueItems"
    if len(schema.get("allOf", ())) > 1:
        yield "allOf with several schemas"
    options = schema.get("oneOf", ())
    if len({_types_in(one) for one in options if "type" in one}) < len(options) and "discriminator" not in schema:
        yield "oneOf with schemas that may overlap; use anyOf"
    if "multipleOf" in schema and (schema.get("type") != "integer" or schema["multipleOf"] > _LARGEST_MULTIPLE):
        yield f"multipleOf, except on integers and up to {_LARGEST_MULTIPLE}"
    if _LOOKAROUND.search(schema.get("pattern", "")):
        yield "a pattern that looks ahead or behind"
    if not _LOCAL_REF.fullmatch(schema.get("$ref", "#")):
        yield "a $ref that is no path to a part of the schema"
