"""A Griffe extension that documents the fields of `Settings` and `TrainingConfig` from their metadata."""

import dataclasses
from typing import Any

import griffe

OPTION_CLASS_PATHS = "mmreg.Settings", "mmreg.training.config.TrainingConfig"


class OptionFields(griffe.Extension):
    """Describes each option as a field of its class, and as a keyword of the functions that take it."""

    def __init__(self) -> None:
        self.fields_by_class = {
            path: dataclasses.fields(griffe.dynamic_import(path)) for path in OPTION_CLASS_PATHS
        }
        self.fields_by_name = {x.name: x for fields in self.fields_by_class.values() for x in fields}

    def on_package(self, *, pkg: griffe.Module, **kwargs: Any) -> None:
        """Replace the `make_option(...)` call of each field with its default and a docstring."""
        if pkg.name != "mmreg":
            return
        for path, fields in self.fields_by_class.items():
            option_class = pkg.modules_collection[path]
            for field in fields:
                attribute = option_class[field.name]
                attribute.docstring = griffe.Docstring(describe_field(field))
                attribute.value = repr(field.default)
                option_class.parameters[field.name].default = repr(field.default)

    def on_function(self, *, func: griffe.Function, **kwargs: Any) -> None:
        """List the keys of `**options: Unpack[SomeTypedDict]`, inherited ones included."""
        annotation = next(
            (x.annotation for x in func.parameters if x.kind is griffe.ParameterKind.var_keyword), None
        )
        is_unpack = isinstance(annotation, griffe.ExprSubscript) and annotation.canonical_name == "Unpack"
        if not is_unpack or func.docstring is None:
            return
        typed_dict = func.modules_collection[annotation.slice.canonical_path]
        keywords = [
            griffe.DocstringParameter(
                name, annotation=key.annotation, description=describe_field(self.fields_by_name[name])
            )
            for name, key in typed_dict.attributes.items()
        ]
        sections = func.docstring.parsed
        index = next(
            (i + 1 for i, x in enumerate(sections) if x.kind is griffe.DocstringSectionKind.parameters),
            len(sections),
        )
        sections.insert(index, griffe.DocstringSectionOtherParameters(keywords))


def describe_field(field: dataclasses.Field) -> str:
    """Return the field's description as Markdown, followed by its choices if it has any."""
    description = field.metadata["description"]
    choices = field.metadata.get("choices") or field.metadata.get("listed_choices")
    if not choices:
        return description
    return f"{description} One of {', '.join(f'`{choice!r}`' for choice in choices)}."
