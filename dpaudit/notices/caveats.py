"""The English of every caveat: what an ε does not cover."""

SCALING_CAVEATS = ("columns-from-data", "scale-from-data")  # Those that private preprocessing removes.
CAVEATS = {
    "one-run": "ε covers the weights of this one run. It does not cover audit figures or tuning across runs.",
    "seeded": "The noise came from --seed. Whoever knows or guesses the seed can regenerate and remove it.",
    "public-start": "The starting weights are taken as public: ε holds only if they never saw these records.",
    "baseline": "The baseline model is not covered by ε, and neither are figures derived from it.",
    "personal-heads": (
        "ε covers the shared body only. Each personal head is fitted without noise, and stays with its user."
    ),
    "last-iterate": "ε holds only because no iterate but the last was kept or shown.",
    "disjoint-stages": (
        "The --init model's rows differ from these, so the larger ε is given and not their sum. Nobody may be in both."
    ),
    "users-unchecked": "The stages' ε were added, which holds only if --user meant the same people in each.",
    "public-facts": (
        "The number of training rows or users, the columns' names and types, and the class names are taken as public. "
        "A name that is spelt in several ways is written in its commonest."
    ),
    "floating-point": "The analysis assumes ideal Gaussian noise. Attacks on floating point or timing are not covered.",
    # What was read from the data without noise.
    "classes-from-data": "The class names were read from the data, outside ε. Declare `classes` to avoid that.",
    "columns-from-data": (
        "The scaling and category lists of {columns} column(s) were derived from the data, outside ε. "
        "`--preprocessing private` avoids that."
    ),
    "scale-from-data": "The inputs' scaling was derived from the data, outside ε. Declare --bounds to avoid that.",
    "transformer-fitted": "The transformer before the model was fitted outside ε, and can leak the rows that it saw.",
    "shape-from-data": (
        "The images differ in size or mode, so the model's input shape was chosen from the data, outside ε."
    ),
    "rows-chosen": (
        "ε is about the training rows as chosen. Choosing them (the held-out split, --thin) looks at the whole file; "
        "--test-data avoids the split."
    ),
    # Other people's training.
    "foreign-history": (
        "ε was recomputed from the accountant's history. It holds only if the training script sampled by Poisson, "
        "clipped and added noise as that history says."
    ),
    "noise-schedule": "The noise or sample rate changed during training; ε covers all of it, and the last is shown.",
    # Studies and budgets.
    "each-run": "ε is for each run. It covers neither the public data nor the choice of learning rates.",
    "chosen-on-private-data": (
        "The recipe was chosen by exact scores on validation rows, outside ε. A search on --public-data avoids that."
    ),
    "named-pair": "This holds for the one named pair of data sets. It is not a guarantee for all neighbours.",
}
