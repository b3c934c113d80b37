"""The base of every stored or reported record."""

from typing import Any

from pydantic import BaseModel, ConfigDict, SerializerFunctionWrapHandler, model_serializer

Interval = tuple[float, float]


class Record(BaseModel):
    """A frozen record of finite numbers.

    An optional field that was never set is left out of the JSON; one set to None is written as null.
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, populate_by_name=True)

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

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True)
