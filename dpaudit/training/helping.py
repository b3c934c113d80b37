"""`train` on several ranks. Rank 0 plans the run and trains as it would alone, and the others help with its steps.

Every rank reads the data for itself. The others repeat rank 0's survey under its key, so they get the same answers
and the same rows, and spend nothing. All later queries are rank 0's alone.
"""

import json
from dataclasses import replace

from dpaudit.config.run import RunConfig
from dpaudit.data.loading import load_source
from dpaudit.engine.ranks import Ranks
from dpaudit.models.classifier import ModelSpec, build_classifier
from dpaudit.privacy.randomness import keyed
from dpaudit.training.fit import loop_for
from dpaudit.training.mechanisms.base import Mechanism
from dpaudit.training.plan import FitSpec
from dpaudit.training.start import starting_point


def agreed_config(config: RunConfig, ranks: Ranks) -> RunConfig:
    """The config with rank 0's key for queries. Ranks may differ in their runtime, and in where the data lies."""
    sections = [each for each in json.loads(config.key()) if isinstance(each, dict)]
    options = {name: value for section in sections for name, value in section.items()}
    options |= {"seed": config.seed, "account": config.is_charged}
    ranks.require_same({"--" + name.replace("_", "-"): value for name, value in options.items()})
    return replace(config, query_key=ranks.from_leader(config.query_key))


def help_to_train(config: RunConfig, ranks: Ranks) -> None:
    """All that a rank other than 0 does. Each exchange has its counterpart in `train_subject` or `fit`."""
    source = load_source(config.data)
    config = agreed_config(config, ranks)
    if not config.is_private:  # It tries many learning rates, and may need whole batches.
        return
    start = starting_point(source, config)
    plan: tuple[ModelSpec, Mechanism] = ranks.from_leader()
    described, mechanism = plan
    model = build_classifier(described, None if described.is_builtin else start.model.net)
    seed = keyed(config.seed, "rank", ranks.rank)  # For dropout and augmentation.
    spec = FitSpec(model, start.dataset.train, mechanism, config.runtime, seed, code=config.code)
    loop = loop_for(spec, spec.inputs(), ranks)
    loop.share_with(ranks)
    for _ in loop:
        pass
