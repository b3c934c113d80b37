"""The English of every caveat: what an ε does not cover."""

# These say that a file holds something which was read from the rows without noise.
EXACT_CAVEATS = (
    *("count-from-data", "classes-from-data", "columns-from-data", "scale-from-data", "shape-from-data"),
    *("early-format", "chosen-on-private-data"),
)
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
        "The --init model is said to have seen other people, so the larger ε is given and not their sum. "
        "Nobody may be in both."
    ),
    "users-unchecked": "The stages' ε were added, which holds only if --user meant the same people in each.",
    "public-facts": (
        "The columns' names, the shape of an array's records, whatever the options declare, and the size and classes "
        "of a built-in data set are taken as public."
    ),
    "floating-point": "The analysis assumes ideal Gaussian noise. Attacks on floating point or timing are not covered.",
    # What was read from the data without noise, as --preprocessing data asks.
    "count-from-data": "The number of training rows or users was read from the data, outside ε.",
    "classes-from-data": "The class names were read from the data, outside ε.",
    "columns-from-data": "The types or encoding of {columns} column(s) were read from the data, outside ε.",
    "scale-from-data": "The inputs' scaling was read from the data, outside ε.",
    "shape-from-data": "The images' shape was chosen from the data, outside ε.",
    "transformer-fitted": "The transformer before the model was fitted outside ε, and can leak the rows that it saw.",
    "rows-chosen": (
        "ε is about the training rows as chosen. Dealing them to simulated users, or splitting them as a file of "
        "format 1 to 3 did, looks at the whole data."
    ),
    "early-format": (
        "These weights come from a file of format 1 to 3. The number of rows, the columns' types, the class names and "
        "their spellings were read from the data, outside ε."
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
        "The recipe was chosen by exact scores on validation rows, outside ε. Only files up to format 3 bear this."
    ),
    "named-pair": "This holds for the one named pair of data sets. It is not a guarantee for all neighbours.",
}
