"""The options that decide which rows a model is trained and tested on."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from dpaudit.config.declaring import Options, option
from dpaudit.config.values import (
    CommaListed,
    Count,
    Mapped,
    Names,
    NonNegative,
    Numbers,
    OpenShare,
    PathText,
    Positive,
    Range,
    Seed,
    Share,
    Text,
)


class SyntheticOptions(Options):
    """The patch data. Cells are ordered class 0 majority, class 0 minority, class 1 majority, class 1 minority."""

    records: Annotated[Count, Field(le=10**6)] = 900
    test_records: Annotated[Count, Field(le=10**6)] = 3600
    dimension: Annotated[Count, Field(ge=5, le=10**4)] = 100
    patch_noise: NonNegative = 0.2
    norms: tuple[Positive, Positive, Positive, Positive] = (4, 2, 1.5, 0.5)
    shares: tuple[Positive, Positive, Positive, Positive] = (4 / 9, 2 / 9, 2 / 9, 1 / 9)


class ColumnOptions(Options):
    """Tables"""

    label: Text | None = option(None, "COL", "The column to predict.")
    group: Names = option([], "COL", "A column that defines groups. Repeats.")
    bin: Annotated[dict[Text, Numbers], Mapped] = option(
        {}, "COL=EDGES", "Bin a numeric group column at edges (age=25,45,65) or into quantiles (age=4)."
    )
    columns: Annotated[list[Annotated[Text, AfterValidator(str.strip)]], CommaListed] = option(
        [], "A,B,...", "The column names, in order, for a file with no header."
    )
    separator: Text | None = option(None, "CHAR", "The field separator, if detection fails.")
    decimal: Literal[".", ","] | None = option(None, ".|,", "The decimal mark, if numbers are ambiguous.")
    encoding: Text | None = option(None, "NAME", "The encoding of text that is not Unicode, such as shift_jis.")
    sheet: Text | None = option(None, "NAME", "The sheet of an .xlsx file.")
    keep_case: bool = option(False, "", "Treat names that differ only in letter case as different.")


class SourceOptions(Options):
    """Data"""

    data: PathText = option("synthetic", "SOURCE", "synthetic, digits, mnist, fashion-mnist, cifar10, or a path.")
    test_data: PathText | None = option(None, "SOURCE", "Test rows, in place of a held-out split.")
    drop: Names = option([], "COL", "A column that the model must not see. Repeats.")
    categorical: Names = option([], "COL", "A column to read as categories, whatever it holds. Repeats.")
    text: Text | None = option(None, "COL", "A column of free text, which a frozen encoder embeds.")
    input: Annotated[Names, CommaListed] = option([], "NAME", "An array of an .npz file that the model takes. Repeats.")
    test_fraction: OpenShare = option(0.2, "SHARE", "The share held out when the data has no test split.")
    split_seed: Seed = option(0, "N", "Seeds the split, thinning and synthetic data; never the noise.")
    thin: Annotated[dict[Text, Share], Mapped] = option(
        {}, "CLASS=SHARE", "Keep only this share of a class's training rows (8=0.09). Repeats."
    )
    classes: Annotated[Names, CommaListed] = option([], "A,B,...", "The class names, in the model's order.")
    bounds: Range | None = option(None, "LOW,HIGH", "The range of valid inputs, for arrays and deep images.")
    channels: Literal["first", "last"] | None = option(
        None, "first|last", "Where image arrays keep their channels, if ambiguous."
    )
    image_size: Annotated[Count, Field(le=1024)] | None = option(
        None, "PIXELS", "Resize a folder's images to this square."
    )
    metadata: PathText | None = option(None, "TABLE", "A table of image file names and --group columns.")
    pad: Annotated[int, Field(ge=0, le=256)] = option(0, "PIXELS", "Add a border to images, to study weak features.")
    pad_with: Literal["zeros", "noise"] = option("zeros", "zeros|noise", "What the border holds.")
    ranges: dict[Text, Range] = option({}, None, "The public [low, high] of each numeric column.")
    categories: dict[Text, Names] = option({}, None, "The public values of each categorical column.")
    synthetic: SyntheticOptions = option(
        SyntheticOptions(),
        None,
        "The synthetic data's records, test_records, dimension, patch_noise, norms and shares.",
    )


class UserOptions(Options):
    """Privacy for each user"""

    user: Text | None = option(None, "COL", "The column that says whose row it is. ε then protects whole users.")
    simulate_users: Annotated[Count, Field(ge=2, le=10**5)] | None = option(
        None, "N", "Deal the rows to this many simulated users."
    )
    classes_per_user: Count = option(2, "N", "The classes that each simulated user holds.")
    personal_heads: bool = option(False, "", "CENTAUR: share a private body, and give each user their own head.")

    @property
    def has_users(self) -> bool:
        """Whether each row belongs to a user."""
        return bool(self.user or self.simulate_users)


class DataOptions(SourceOptions, ColumnOptions, UserOptions):
    """Everything that decides which rows a model is trained and tested on."""
