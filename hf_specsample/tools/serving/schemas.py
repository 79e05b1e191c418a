"""JSON schemas as xgrammar enforces them. It passes over some keywords in silence, so those are refused here."""

from typing import Any

from .errors import ApiError

_NOT_ENFORCED = ("not", "if", "contains", "uniqueItems", "dependentRequired", "dependentSchemas", "dependencies")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_NESTED = ("items", "prefixItems", "additionalProperties", "propertyNames", "anyOf", "oneOf", "allOf")
# Beside one of the first, xgrammar reads none of the second.
_COMBINING = {"$ref", "anyOf", "oneOf", "allOf"}
_BOUNDING = {
    *("properties", "required", "items", "minItems", "maxItems", "pattern", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}


def enforceable(schema: Any, param: str) -> Any:
    """A copy that means the same, and leaves less unsaid."""
    try:
        return _spelt_out(schema, param)
    except (AttributeError, TypeError, RecursionError):
        raise ApiError(param, "it is not a valid JSON schema") from None


def _spelt_out(schema: Any, param: str) -> Any:
    if isinstance(schema, list):
        return [_spelt_out(one, param) for one in schema]
    if isinstance(schema, bool):
        return schema
    if fault := _not_enforced(schema):
        raise ApiError(param, f"this server cannot enforce {fault}")
    own = schema | {key: _spelt_out(schema[key], param) for key in _NESTED if key in schema}
    for key in schema.keys() & set(_BY_NAME):
        own[key] = {name: _spelt_out(one, param) for name, one in schema[key].items()}
    # xgrammar writes only the properties and items that are declared.
    for name in schema.get("required", ()):
        own.setdefault("properties", {}).setdefault(name, own.get("additionalProperties", True))
    if schema.get("type") == "array" and "prefixItems" not in schema:
        own.setdefault("items", {})
    return own


def _not_enforced(schema: dict[str, Any]) -> str | None:
    options = schema.get("oneOf", ())
    kinds = {str(option.get("type")).replace("integer", "number") for option in options if "type" in option}
    faults = {keyword: schema.get(keyword) not in (None, False) for keyword in _NOT_ENFORCED} | {
        "allOf with several schemas": len(schema.get("allOf", ())) > 1,
        "oneOf with schemas that may overlap; use anyOf": len(kinds) < len(options) and "discriminator" not in schema,
        "multipleOf, except on integers": "multipleOf" in schema and schema.get("type") != "integer",
        "a pattern together with a length": "pattern" in schema and bool(schema.keys() & {"minLength", "maxLength"}),
        "a $ref to another document": not schema.get("$ref", "#").startswith("#"),
    }
    for combining in schema.keys() & _COMBINING:
        faults |= {f"{keyword} beside {combining}": True for keyword in schema.keys() & _BOUNDING}
    return next((fault for fault, is_there in faults.items() if is_there), None)
