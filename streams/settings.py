"""The base class of settings models.

A command's settings are composed of small models, called sections. Users see one flat namespace:
each field that is not a section is a flag, a `DRIFTBAND_*` variable and a configuration file key.
"""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict
from pydantic.fields import FieldInfo


class Settings(BaseModel):
    """An immutable settings model. A field's docstring is its help text."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, hide_input_in_errors=True
    )

    @classmethod
    def from_flat(cls, **values: Any) -> Self:
        """Validate flat `values`, passing each to every section that has a field of its name."""
        return cls.model_validate(cls._nest_values(values))

    @classmethod
    def get_sections(cls) -> dict[str, type[Settings]]:
        """Return the model of each field that is itself a settings model, by field name."""
        return {
            name: field.annotation
            for name, field in cls.model_fields.items()
            if isinstance(field.annotation, type) and issubclass(field.annotation, Settings)
        }

    @classmethod
    def get_flat_fields(cls) -> dict[str, FieldInfo]:
        """Return the fields by flat name. The last section that has a name describes it."""
        sections = cls.get_sections()
        fields: dict[str, FieldInfo] = {}
        for name, field in cls.model_fields.items():
            fields |= sections[name].get_flat_fields() if name in sections else {name: field}
        return fields

    @classmethod
    def _nest_values(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Group flat `values` by section. Unknown names stay at the top level, and are rejected."""
        nested: dict[str, Any] = {}
        remaining = dict(values)
        for section_name, section in cls.get_sections().items():
            names = section.get_flat_fields().keys() & values.keys()
            nested[section_name] = section._nest_values({name: values[name] for name in names})
            for name in names:
                remaining.pop(name, None)
        return nested | remaining
