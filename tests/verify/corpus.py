"""The corpus: each script's options, and for a faulty one every check that must fail, with the words of its cause."""

from pathlib import Path

SCRIPTS = Path(__file__).with_name("scripts")
STATED = {"sigma": 1.1, "sample_rate": 0.025, "steps": 8, "delta": 1e-5, "clip": 0.5}
TINY = STATED | {"sample_rate": 0.001}
SOUND = {
    "cnn": {"args": ["--batch-size", "32"]},
    "ghost": {},
    "memory_manager": {},
    "closure": {},
    "lightning": {},
    "vmap": STATED,
    "numpy": {},
    "nested_loaders": STATED,
    "evaluates_first": {},
    "tiny_batches": TINY,
    "per_layer": {},
    "adaptive": {},
    "gan": {},
    "federated": STATED,
    "microbatches": STATED,
    "functional_adam": STATED,
    "book_keeping": STATED,
    "shuffled": STATED | {"sample_rate": 1, "steps": 2},
    "full_batch": STATED | {"sample_rate": 1},
    "private_loop": {},
    "clients": {},
    "plateau": {},
    "noise_in_shares": STATED,
    "transformers": {},
}


def _coupled(words):
    return {"noise_multiplier": words, "records_apart": words}


FAULTY = {
    "divided_twice": (STATED, {"noise_multiplier": "batch size twice", "one_step_each": "not reset"}),
    "clip_squared": (STATED, {"noise_multiplier": "zC²"}),
    "clip_after_averaging": (STATED, _coupled("clipped after")),
    "clip_each_tensor": (STATED, {"noise_multiplier": "each of 4 tensors", "fresh_noise": "same noise"}),
    "closure_erases_noise": ({}, {"noise_multiplier": "closure", "clipping": "not clipped"}),
    "clip_ignored": ({"clip": 0.5}, {"noise_multiplier": "clip argument ignored", "sample_rate": "there are 2,000"}),
    "no_clip": (STATED, {"clipping": "not clipped", "noise_multiplier": "without a clip"}),
    "original_loader": ({}, {"sampling": "shuffled", "all_noised": "buffers 'mean'", "accounting": "heard of 0"}),
    "original_optimizer": (
        {},
        {"noise_multiplier": "original optimizer", "clipping": "not clipped", "accounting": "never stepped"},
    ),
    "empty_skipped": (TINY, {"empty_batches": "skipped", "divisor": "real size"}),
    "batch_statistics": ({}, _coupled("statistics of the batch")),
    "second_optimizer": ({}, {"all_noised": "second optimizer"}),
    "class_weights": ({}, _coupled("total of the batch")),
    "contrastive": ({}, _coupled("compares records")),
    "padding": ({}, _coupled("padded to the longest")),
    "clip_threshold": (STATED, {"noise_multiplier": "ordinary size", "accounting": "takes 9 steps"}),
    "half_noise_microbatches": (STATED, _coupled("twice the clip norm")),
    "late": (STATED | {"steps": 14}, {"noise_multiplier": "at step", "all_noised": "from step 14 on"}),
    "median_clip": (STATED, {"one_step_each": "their norms set the clip norm", "noise_multiplier": "cut off"}),
    "sparse_noise": (STATED, {"noise_multiplier": "which weights get noise"}),
    "plateau": ({}, {"all_noised": "training loss"}),
    "new_engine": ({}, {"accounting": "new engine each round"}),
    "schedule": ({}, {"accounting": "target ε"}),
    "dropped_history": ({}, {"accounting": "900 steps of a restored", "all_noised": "set from the private records"}),
}


def faults_of(result):
    """The reason for each check that failed."""
    return {check.rule: check.reason for check in result.checks if check.verdict == "fail"}


def is_named(result, name):
    """Whether exactly this script's faults were found, each with its cause."""
    found, expected = faults_of(result), FAULTY[name][1]
    return found.keys() == expected.keys() and all(words in found[rule] for rule, words in expected.items())
