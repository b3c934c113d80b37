"""Which rows to read, and how. A checkpoint stores a `DataSpec`, so its field names are part of that format."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat


class _Spec(BaseModel):
    """`model_fields_set` holds what the user chose, as opposed to a default."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class SyntheticSpec(_Spec):
    """The patch data. Cells are ordered class 0 majority, class 0 minority, class 1 majority, class 1 minority."""

    records: int = Field(default=900, ge=1, le=10**6)
    test_records: int = Field(default=3600, ge=1, le=10**6)
    dimension: int = Field(default=100, ge=5, le=10**4)
    patch_noise: float = Field(default=0.2, ge=0)
    norms: tuple[PositiveFloat, PositiveFloat, PositiveFloat, PositiveFloat] = (4, 2, 1.5, 0.5)
    shares: tuple[PositiveFloat, PositiveFloat, PositiveFloat, PositiveFloat] = (4 / 9, 2 / 9, 2 / 9, 1 / 9)


class TableSpec(_Spec):
    """How a table is written, and which of its columns are the label and the groups."""

    label: str | None = None
    group: list[str] = []
    bin: dict[str, list[float]] = {}
    columns: list[str] = []  # For a file with no header.
    separator: str | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    sheet: str | None = None
    keep_case: bool = False


class DataSpec(TableSpec):
    """Everything that decides which rows a model is trained and tested on."""

    data: str = "synthetic"
    test_data: str | None = None
    synthetic: SyntheticSpec = SyntheticSpec()
    # Splitting.
    test_fraction: float = Field(default=0.2, gt=0, lt=1)
    split_seed: int = Field(default=0, ge=0)
    thin: dict[str, float] = {}
    by_position: bool = False  # Files up to format 3 were split by class and position, and find their rows that way.
    # What the user declares, so that it need not be read from the rows.
    classes: list[str] = []
    ranges: dict[str, tuple[float, float]] = {}
    categories: dict[str, list[str]] = {}
    categorical: list[str] = []
    drop: list[str] = []
    bounds: tuple[float, float] | None = None
    text: str | None = None
    input: list[str] = []  # The arrays of an .npz file that the model takes.
    # Images.
    channels: Literal["first", "last"] | None = None
    image_size: int | None = Field(default=None, ge=1, le=1024)
    metadata: str | None = None
    pad: int = Field(default=0, ge=0, le=256)
    pad_with: Literal["zeros", "noise"] = "zeros"
    # Users.
    user: str | None = None
    simulate_users: int | None = Field(default=None, ge=2, le=10**5)
    classes_per_user: int = Field(default=2, ge=1)
    personal_heads: bool = False  # Every user then needs rows in both splits.

    @property
    def has_users(self) -> bool:
        """Whether each row belongs to a user."""
        return bool(self.user or self.simulate_users)

    @property
    def user_column(self) -> str | None:
        """What says who a user is, in one spelling."""
        if self.simulate_users:
            return f"{self.simulate_users} simulated, {self.classes_per_user} classes each, seed {self.split_seed}"
        return self.user and "_".join(self.user.casefold().replace("-", " ").split())

    @property
    def names_data(self) -> bool:
        """Whether the user named the data."""
        return "data" in self.model_fields_set

    def replace(self, **changes: object) -> "DataSpec":
        """A copy in which these fields count as chosen."""
        return self.model_copy(update=changes)
