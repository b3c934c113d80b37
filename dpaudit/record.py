"""The base of every stored or reported record."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, SerializerFunctionWrapHandler, model_serializer

Interval = tuple[float, float]


class Record(BaseModel):
    """A frozen record of finite numbers.

    An optional field that was never set is left out of the JSON; one set to None is written as null.
    """

    # A class's validator is built on first use, since a command needs few of them.
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, populate_by_name=True, defer_build=True)

    @model_serializer(mode="wrap")
    def _leave_out_unset(self, serialize: SerializerFunctionWrapHandler) -> Any:
        values = serialize(self)
        for name, field in type(self).model_fields.items():
            if name not in self.model_fields_set and getattr(self, name) is None:
                values.pop(name, None)
                values.pop(field.serialization_alias, None)
        return values

    def fields(self) -> dict[str, Any]:
        """The fields that were set, for building a larger record from this one."""
        return {name: getattr(self, name) for name in self.model_fields_set}

    def replace(self, **changes: Any) -> Self:
        """A copy with these fields changed."""
        return self.model_copy(update=changes)

    def with_known(self, **changes: Any) -> Self:
        """A copy with those of these fields that are not None, so that the others stay out of the JSON."""
        return self.replace(**{name: value for name, value in changes.items() if value is not None})

    def with_optional(self, **changes: Any) -> Self:
        """A copy with these fields changed. One that becomes None is left out of the JSON again."""
        record = self.replace(**changes)
        record.model_fields_set.difference_update(name for name, value in changes.items() if value is None)
        return record

    def to_dict(self) -> dict[str, Any]:
        """The record as its JSON holds it."""
        return self.model_dump(mode="json", by_alias=True)
