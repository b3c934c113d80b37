"""A finished run, and its form in the cache. It holds per-record results, so twins and policies can be added later."""

from dataclasses import dataclass

import numpy as np

from dpaudit.audits.fnr.result import Fnr
from dpaudit.audits.membership.result import Membership
from dpaudit.data.dataset import Rows
from dpaudit.evaluation.examples import Examples
from dpaudit.notices import Notice
from dpaudit.privacy.statement import Privacy
from dpaudit.record import Record
from dpaudit.runs.cache import Entry


class AttackFacts(Record):
    """The attack at its largest radius."""

    norm: str
    radius: float
    masked_gradients: str | None
    broken_by: dict[str, int]


class Facts(Record):
    """All that is kept of a run beside its arrays."""

    privacy: Privacy
    classes: list[str]
    weight_norm: float
    warnings: list[Notice]
    fnr: Fnr | None = None
    attack: AttackFacts | None = None
    membership: Membership | None = None


@dataclass(frozen=True)
class Finished:
    """`arrays` holds the test labels, and the predictions and losses of the `clean` and `attacked` tables."""

    facts: Facts
    arrays: Entry

    @classmethod
    def from_entry(cls, entry: Entry) -> "Finished":
        """The run that a cache entry holds."""
        return cls(Facts.model_validate_json(str(entry["facts"])), entry)

    def to_entry(self) -> Entry:
        """The run as the cache holds it."""
        return self.arrays | {"facts": np.array(self.facts.model_dump_json())}

    def examples(self, table: str, test: Rows) -> Examples:
        """The `clean` or the `attacked` table, with the groups and users of the test rows."""
        rows = self.arrays.get(f"{table}_rows", np.arange(len(test)))
        return Examples(
            classes=self.facts.classes,
            label=self.arrays["label"][rows],
            groups={title: group.take(rows) for title, group in test.groups.items()},
            prediction=self.arrays[f"{table}_prediction"],
            loss=self.arrays.get(f"{table}_loss"),
            scores=self.arrays.get(f"{table}_scores"),
            users=test.users.take(rows) if test.users else None,
        )


def arrays_of(table: str, examples: Examples) -> Entry:
    """What is kept of one table."""
    arrays = {f"{table}_prediction": examples.prediction}
    if examples.loss is not None:
        arrays[f"{table}_loss"] = examples.loss
    if examples.scores is not None:
        arrays[f"{table}_scores"] = examples.scores
    return arrays
