"""Describes a function to the model: a JSON Schema from its signature, and words from its docstring."""

from __future__ import annotations

import enum
import inspect
import re
import types
import typing
from collections import abc
from collections.abc import Callable
from typing import Annotated, Any, Literal, Union

from ._events import JSON

# The parameters that a tool is given by us, and not by the model.
OURS = ("rollout", "task")

_PLAIN = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_UNIONS = (Union, getattr(types, "UnionType", Union))


def hints(function: Callable[..., Any]) -> dict[str, Any]:
    """The types of the parameters that the model fills in. Ours may name what is imported only for a type checker."""
    written = {
        name: Any if p.annotation is p.empty else p.annotation
        for name, p in inspect.signature(function).parameters.items()
        if name not in OURS and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    }
    scope = getattr(inspect.unwrap(getattr(function, "func", function)), "__globals__", {})
    return typing.get_type_hints(types.SimpleNamespace(__annotations__=written), scope, include_extras=True)


def parameters(function: Callable[..., Any], types_by_name: dict[str, Any]) -> JSON:
    signature, described = inspect.signature(function).parameters, docstring(function)[1]
    properties = {}
    for name, hint in types_by_name.items():
        try:
            properties[name] = _schema(hint)
        except TypeError as error:
            raise TypeError(f"the parameter {name}: {error}; give the schema, as in @tool(parameters=...)") from None
        if name in described:
            properties[name].setdefault("description", described[name])
    required = [name for name in properties if signature[name].default is inspect.Parameter.empty]
    is_open = any(p.kind is p.VAR_KEYWORD for p in signature.values())
    closed = {} if is_open else {"additionalProperties": False}
    return {"type": "object", "properties": properties, "required": required, **closed}


def _schema(hint: Any) -> JSON:
    origin, args = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hint is Any:
        return {}
    if origin is Annotated:
        words = " ".join(note for note in args[1:] if isinstance(note, str))
        return {**_schema(args[0]), "description": words} if words else _schema(args[0])
    if origin in _PLAIN:
        return {"type": _PLAIN[origin]}
    if origin is Literal or _is_enum(hint):
        values = list(args) or [member.value for member in hint]
        kinds = {_PLAIN.get(type(value)) for value in values}
        if None not in kinds:
            return {"type": kinds.pop(), "enum": values} if len(kinds) == 1 else {"enum": values}
    if origin in _UNIONS:
        return {"anyOf": [_schema(arg) for arg in args]}
    if origin in (list, abc.Sequence):
        return {"type": "array", "items": _schema(args[0]) if args else {}}
    if origin in (dict, abc.Mapping) and args[:1] in ((), (str,)):
        return {"type": "object", **({"additionalProperties": _schema(args[1])} if args else {})}
    raise TypeError(f"{hint!r} has no form in JSON")


def _is_enum(hint: Any) -> bool:
    return typing.get_origin(hint) is None and isinstance(hint, type) and issubclass(hint, enum.Enum)


def convert(hint: Any, value: Any) -> Any:
    """Make a value that fits the schema of a type into one of that type: JSON has no enums, and takes 2.0 for 2."""
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return convert(args[0], value)
    if origin in _UNIONS:
        return next((convert(arg, value) for arg in args if not problem(_schema(arg), value)), value)
    if origin in (list, abc.Sequence) and args:
        return [convert(args[0], item) for item in value]
    if origin in (dict, abc.Mapping) and args:
        return {key: convert(args[1], item) for key, item in value.items()}
    return hint(value) if hint in (int, float) or _is_enum(hint) else value


_FITS: dict[str, Callable[[Any], bool]] = {
    "string": lambda value: isinstance(value, str),
    "integer": lambda value: type(value) is int or (type(value) is float and value.is_integer()),
    "number": lambda value: type(value) in (int, float),
    "boolean": lambda value: isinstance(value, bool),
    "null": lambda value: value is None,
    "array": lambda value: isinstance(value, list),
    "object": lambda value: isinstance(value, dict),
}


def problem(schema: Any, value: Any) -> str:
    """What is wrong with a value, by the keywords that a signature can give. interpose itself knows them all."""
    if not isinstance(schema, dict):
        return "" if schema else f"{value!r} is not allowed"
    kinds = schema.get("type", list(_FITS))
    if not any(_FITS[kind](value) for kind in ([kinds] if isinstance(kinds, str) else kinds)):
        return f"{value!r} is not of the type {kinds}"
    if "enum" in schema and value not in schema["enum"]:
        return f"{value!r} is not one of {schema['enum']}"
    if "anyOf" in schema and all(problem(option, value) for option in schema["anyOf"]):
        return f"{value!r} is of none of the types"
    found = []
    if isinstance(value, list):
        found = [problem(schema.get("items", True), item) for item in value]
    if isinstance(value, dict):
        known, others = schema.get("properties", {}), schema.get("additionalProperties", True)
        found = [f"missing property {name!r}" for name in schema.get("required", ()) if name not in value]
        found += [f"{name}: {why}" for name in value if (why := problem(known.get(name, others), value[name]))]
    return next(filter(None, found), "")


def docstring(function: Callable[..., Any]) -> tuple[str, dict[str, str]]:
    """The docstring without its "Args:" section, and what that says of each parameter."""
    text = inspect.cleandoc(getattr(function, "func", function).__doc__ or "")
    section = re.search(r"(?m)^Args:\n((?:[ \t]+.*\n?|\n)*)", text)
    if not section:
        return text, {}
    entries = re.findall(r"(?ms)^(\w+)(?: \(.*?\))?:(.*?)(?=^\w|\Z)", inspect.cleandoc("\n" + section[1]))
    rest = text[: section.start()] + text[section.end() :]
    return rest.strip(), {name: " ".join(words.split()) for name, words in entries}
