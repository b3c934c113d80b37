"""The English of every warning, and of every caveat, which says what an ε does not cover.

Each is a format string. `{names:list4}` quotes up to four names, `{flags:and}` joins them all, and `{columns:counts}`
gives up to eight pairs of a name and its count.
"""

WARNINGS = {
    # Accounts.
    "account-opened": "{file} did not exist, so it was opened as a new account: it has no cap, and no earlier runs.",
    "report-not-charged": (
        "The model was trained under an account, but this report was not charged to it, so its total leaves the report "
        "out. Pass --account."
    ),
    "account-unused": "{command} charges nothing to the account {file}, and no total covers what it shows.",
    # Text and tables.
    "encoding-guessed": "{file} is not UTF-8, so it was read as {encoding}. Use --encoding if names look wrong.",
    "title-rows": "Skipped {rows} title row(s) above the header on line {line} of {file}.",
    "rows-skipped": "Skipped notes, totals or repeated headers in {file}, on line(s) {lines:list8}.",
    "rows-unexplained": (
        "Left out line(s) {lines:list8} of {file}, which may be notes or broken records. No gate on the rows passes "
        "until they are completed, removed or begun with #."
    ),
    "quotes-suspect": (
        "In {file}, the quoted text from line(s) {lines:list8} looks like swallowed rows. No gate on the rows passes "
        "until its quotes are mended, or the table is saved as Parquet or .xlsx."
    ),
    "dash-labels": (
        "In {file}, a dash in {column!r} was read as no label, but could be a class. No gate on the rows passes until "
        "--classes lists the classes."
    ),
    "dash-unclear": (
        "In {file}, a dash in {column!r} was read as no label, but could mean zero or no. No gate on the rows passes "
        "until it is written out or left blank."
    ),
    "header-like-data": (
        "Line {line} of {file} was read as the header, but looks like data. If there is no header, pass --columns."
    ),
    "column-repeated": "{file} holds the column {column!r} twice, with the same values. One was kept.",
    "option-repeated": "{flag} was given more than once ({values:list4}). Only the last counts.",
    "label-like-amount": (
        "The label {column!r} holds {distinct:,} different numbers, and each became a class. If it is an amount, "
        "pass --task regression; --task classification silences this."
    ),
    "identifier-repeats": (
        "Column {column!r} looks like an identifier, and repeats in up to {rows:,} rows. If it names people, "
        "pass it to --user: otherwise ε covers single rows, and no gate passes. If it is a code, pass --categorical."
    ),
    "feature-gives-label": (
        "Column {column!r} alone gives the label almost without error. If it was made from the label, --drop it."
    ),
    "scores-run-against": (
        "{column!r} was read as the score of {positive!r}, but runs against it: rows of {other!r} score higher. "
        "If it is their score, pass --positive {other!r}."
    ),
    "column-unnamed": "Column {position} of {file} has no name and was left out.",
    "column-nested": "Column {column!r} of {file} holds an index or nested values and was left out.",
    "keys-rare": "In {file}, only a few lines have these keys, which were left out: {keys:list8}.",
    "splits-unused": "In {data}, these splits were not used: {names:list8}.",
    "column-empty": "Column {column!r} is empty and was left out.",
    "column-sparse": (
        "Column {column!r} is empty, or filled in too few rows to learn from at this ε, and was left out. "
        "--categorical, or declaring it under `ranges`, keeps it; --drop silences this."
    ),
    "column-dates": "Column {column!r} holds dates and was left out. --categorical keeps it; --drop silences this.",
    "column-free-text": (
        "Column {column!r} has no common value, like an identifier or free text, and was left out. "
        "--categorical keeps it; --drop silences this."
    ),
    "column-identifier": (
        "Column {column!r} looks like a row number or identifier and was left out. "
        "Declaring it under `ranges` keeps it; --drop silences this."
    ),
    "column-like-identifier": (
        "Column {column!r} looks like a row number, an identifier or free text. That could not be told within ε, "
        "so the model takes it as an input. Pass it to --drop."
    ),
    "column-like-codes": (
        "Column {column!r} was read as an amount, but its numbers behave like codes. "
        "--categorical reads them as categories, from which the model can learn more."
    ),
    "rows-unseen": "{rows:,} of {total:,} rows have a rare or unseen category: {columns:counts}.",
    "rows-with-blanks": "{rows:,} of {total:,} rows have a blank: {columns:counts}.",
    "rows-far": (
        "{rows:,} of {total:,} rows have a number far outside the range that the model learnt: {columns:counts}. "
        "Check the units."
    ),
    "rows-all-blank": (
        "{rows:,} of {total:,} rows hold nothing that the model uses, so their prediction says nothing about them: "
        "line(s) {lines:list8}."
    ),
    "rows-empty": "Left out {rows:,} empty row(s) of {file}, on line(s) {lines:list8}.",
    "column-small": (
        "Nearly all of column {column!r} is {size:g} or less in size, where training had about {usual:g}. "
        "Check the units."
    ),
    "columns-by-position": (
        "The model was trained on an array, so the data frame's columns were taken in order, and not by name."
    ),
    "formulas-quoted": (
        "{cells:,} cell(s) that a spreadsheet would run as a formula now begin with a quote. "
        "An --out of .xlsx or .parquet keeps them as they were."
    ),
    "column-mixed": "Column {column!r} mixes numbers and text, so it was read as categories.",
    "values-unseen": "Column {column!r} has values that were rare or absent in training: {values:list4}.",
    "spellings-merged": (
        "In {where}, spellings that differ only in case, spaces or how a number is written were merged: "
        "{spellings:list6}. --keep-case keeps letter case and leading zeros apart."
    ),
    "group-missing": "{rows:,} rows have no {column!r} ({marks}); they form the group (missing).",
    "label-missing": "{rows:,} rows of {file} have no {column!r} and were left out (the first is on line {line}).",
    "amounts-outside-range": (
        "{share:.0%} of the training amounts lie outside the label's declared range, {low:g} to {high:g}, and no "
        "prediction can reach them. Check its units under `ranges`."
    ),
    "labels-numbered": "The numbered labels were read as positions in the classes {classes:list4}.",
    "predictions-unmatched": "These predictions match no label, and count as wrong: {values:list8}.",
    # Arrays and images.
    "labels-one-hot": "The labels are one-hot; each was read as the index of its 1.",
    "channels-last": "The images in {file} were read as height × width × channel.",
    "pixels-to-255": "The pixels run from 0 to 255, and attack radii are in those units.",
    "pixels-unbounded": "The images have no known range, so attacks on them are unbounded. Declare it with --bounds.",
    "folders-unused": "In {folder}, these folders were not used: {names:list8}.",
    "files-skipped": "Skipped in {folder}, as they are not images of a class: {names:list3}.",
    "images-resized": "{images:,} images were resized to {width}×{height} pixels.",
    "images-converted": "{images:,} images were converted to 8-bit {mode}.",
    "images-without-metadata": "{images:,} images are not in {file}; they form the group (missing).",
    "public-images-converted": "The public images were converted to the private ones' shape, {shape}.",
    # Which rows are scored.
    "users-without-head": "{rows:,} test rows were left out: their users have no training rows, and so no head.",
    "users-in-both-splits": (
        "These users are in both the training and the test rows, which flatters accuracy on new users: {users:list3}."
    ),
    "users-not-named": (
        "The model was trained by user, but these rows count as independent, so the intervals may be too narrow. "
        "Pass --user."
    ),
    "chance-duplicates": "{rows:,} test rows equal a training row, no more than in the held-out split.",
    "test-rows-in-training": (
        "{rows:,} of the {total:,} test rows are training rows too, which flatters the model. No gate on them passes."
    ),
    "training-rows-left-out": "{rows:,} of {total:,} rows were left out, because the model was trained on them.",
    "training-rows-unknown": (
        "Every row of {data} was scored, and this model file cannot tell which of them it was trained on. "
        "Training rows would flatter it, so no gate on them passes. Pass held-out rows as --test-data."
    ),
    "baseline-rows-unknown": (
        "The baseline {model} may have been trained on the test rows of {data}, which would overstate the cost of "
        "privacy. So no cost rule fails. Hold the same rows out from both models, and pass them as --test-data."
    ),
    # Other people's models.
    "columns-in-order": "{model} does not name its inputs, so it was given these, in this order: {columns:list20}.",
    "model-takes-label": "{model} takes the label {column!r} as an input. If it uses it, its figures mean nothing.",
    "classes-numbered": "The numbered classes of {model} were taken to mean {classes:list4}. --classes sets the order.",
    "classes-unknown": "{model} does not know the class(es) {classes:list4}, so it is wrong on all of their rows.",
    "label-order-guessed": "{model} does not name its labels, so they were taken to be {labels:list8}, in that order.",
    "scores-unused": (
        "The output {name!r} of {model} holds no probabilities, so only its classes were judged. "
        "If it holds logits, pass --outputs logits."
    ),
    "cause-against-twin": (
        "--explain splits the cost against a twin, and not against the baseline, which is another kind of model."
    ),
    "baseline-not-attacked": "The baseline gives only answers, and no gradients, so only the model was attacked.",
    "text-alone": (
        "A fine-tuned transformer reads only the text, so the model does not see {columns:list6}. "
        "--tune head uses other columns too, and --drop leaves one out without this warning."
    ),
    "input-reshaped": "The model is given inputs of shape {shape}.",
    "outputs-are-probabilities": (
        "The model's outputs were recognised as probabilities. --outputs logits overrides that."
    ),
    "pixels-unnormalised": "The model gets pixels from 0 to 1. If it was trained on others, declare --mean and --std.",
    "class-order-guessed": "The model's outputs were taken to mean {classes:list4}. --classes sets the order.",
    "model-from-hub": "{model} is no path here, so it is the model on the Hugging Face hub, at revision {revision}.",
    "export-changed": "In {model}, {files:list4} changed since dpaudit exported it, so its privacy record is void.",
    "export-names-base": "The adapter names its base by a path on this machine, {base}, and needs that model.",
    "export-needs-steps": "The folder holds the network alone, so whoever uses it must follow its README. {steps}",
    "backbone-exported": (
        "dpaudit trained {model}, but a --backbone is taken as public. Pass it as --init to add its ε to this run's."
    ),
    "delta-assumed": "Opacus does not store δ, so ε is given at δ = 1e-5. --delta sets another.",
    "recipe-guessed": (
        "The model's {parts:and} had to be guessed, so models trained like it may differ from it in more than privacy. "
        "State --loss (or --class-weight), --optimizer, --epochs and --batch-size."
    ),
    "rate-averaged": (
        "The loop's learning rate varied between steps or parameter groups. Private models trained like it use one "
        "rate, its first group's mean, so they may differ from it."
    ),
    "logits-found": "The model returns several tensors, and {name!r} was taken as its scores. --logits names another.",
    "output-random": (
        "The model's output is random, so every figure is one draw. Turn its dropout off in evaluation mode, "
        "and export it in that mode."
    ),
    "state-unused": "{file} also holds {keys:list4}, which is no part of the architecture and was left out.",
    "loss-couples-records": (
        "The loss of a batch is not the mean of its records' own, and private training applies it to each alone. "
        "Class weights in a mean then cancel: use reduction='sum', or --class-weight."
    ),
    "attack-holds-columns": "The attack leaves {what} as they are, and moves only the other numbers.",
    "preprocessing-unused": "--mean, --std and --outputs were not used: a dpaudit model holds its own preprocessing.",
    "options-unused": "{flags:and} had no effect, since the model is already trained.",
    "budget-keys-unused": "budget {kind} has no use for the config's {keys:and}, so its answer does not reflect them.",
    "epsilon-corrected": "{file} states ε = {stored:.3g}, which is too low. The ε shown was computed afresh.",
    # Training.
    "batch-capped": "The batch size was capped at the {units:,} training {unit}.",
    "delta-too-large": (
        "δ = {delta:g} is at least 1/N for N = {units:,}, so the guarantee would allow whole records to be "
        "published. Use --delta {advised:g} or less."
    ),
    "clipping-unused": "--clip, --clipping and --delta have no effect with --no-privacy.",
    "converted-to-float32": (
        "The model was converted to 32-bit floats, since a 16-bit sum would round past the clip norm."
    ),
    "float32-instead": "The model was trained in float32, since in bfloat16 {reason}.",
    "slower-engine": "The {refused} engine cannot clip this model: {reason}. The slower {used} engine was used.",
    "noise-on-host": (
        "The GPU's noise kernel cannot be used: {reason}. The noise was made on the host, which is as safe but slower."
    ),
    "graph-differs": "A CUDA graph of this model gave another gradient than the model itself, so none was used.",
    "gradient-not-finite": (
        "Some records had a gradient that is NaN or infinite, and added nothing to their step. Check the inputs and "
        "the loss, and that the learning rate is not too high. ε covers the model, but not this warning."
    ),
    "chunk-halved": "The device ran out of memory, so at most {chunk:,} record(s) were computed at once.",
    "columns-unaffordable": (
        "There are too few rows to learn {columns:list20} at this ε, so they got a rough encoding. Declaring them in a "
        "config is free, as in `ranges: {{age: [17, 90]}}` and `categories: {{sex: [F, M]}}`; for arrays, --bounds."
    ),
    "classes-unnamed": (
        "{rows:,} row(s) were left out, since their class is too rare to be named within ε: {classes:list4}. No gate "
        "on the rows passes until they are merged or removed, or the model is trained with --classes."
    ),
    "records-far-off": "--records says {declared:,}, but there are {units:,} training {unit}s. Check it.",
    "release-outside-epsilon": (
        "{file} holds facts that were read from the rows without noise ({codes:list8}), and can give people away. "
        "It is not fit to share: train again with the default --preprocessing."
    ),
    "release-withheld": "The gate did not pass, so {file} was not written.",
    "card-of-checkpoint": (
        "{file} is a checkpoint of format {version}, which shows who was trained on. Never share it; see the changelog."
    ),
    "private-file-stale": "{file} belongs to another model, and was not used.",
    "model-kept": "The model that was in {file} is now {previous}.",
    "resumed": "Resumed after step {step:,} of {steps:,}.",
    "nothing-to-resume": "There was no {file} to resume, so training started from the beginning.",
    "trained-before": (
        "An earlier loop trained these weights, and this loop's ε leaves that out. If both saw the same people, "
        "their ε add: plan all the steps as one loop, and go on with it by `resume=`."
    ),
    "rank-left": "Another rank left the loop, so it ended after step {step:,} of {steps:,}.",
    "ranks-unused": "Only private runs of `dpaudit train` are shared between ranks, so rank 0 worked alone.",
    "call-not-shared": (
        "This call trained a model in this process alone. If other ranks trained theirs too, each spends its own ε. "
        "To share one run, use `torchrun -m dpaudit train` or `PrivateLoop`."
    ),
    "release-not-private": "{file} was trained without privacy. Think twice before you share it.",
    "release-seeded": (
        "{file} was trained with --seed, which lets its holder remove the noise. Think twice before you share it."
    ),
    # Audits.
    "too-many-cells": "Class × {column!r} has over {limit:,} cells, the limit, and was left out.",
    "too-many-intersections": (
        "The group columns have {combinations:,} combinations, over the limit of {limit:,}, "
        "so intersections were left out. Name fewer columns, or bin them."
    ),
    "never-positive": (
        "At this threshold the model predicts {name!r} for {share:.1%} of the rows, as is usual for a rare outcome. "
        "To judge decisions, choose --threshold or --top-share."
    ),
    "predicts-one-class": (
        "The model predicts one class, {name!r}, for {share:.1%} of the rows. "
        "Small gaps between groups say nothing in its favour."
    ),
    "labels-one-answer": (
        "For the label(s) {labels:list8}, the model gives nearly every row the same answer. Their accuracy says "
        "little, and flatters the overall figure. Go by their AUC."
    ),
    "twin-unfit": (
        "The cost of privacy is understated, because {problem}. Set --twin-lr, or name a better model with --baseline."
    ),
    "baseline-unfit": "The cost of privacy is understated, because {problem}. Name a better one.",
    "baseline-private": (
        "The baseline is itself private (ε = {epsilon:.3g}), so the cost shown is only the difference between the two."
    ),
    "images-need-baseline": "--show-images needs --twin or --baseline, to tell which images privacy broke.",
    "features-from-test-rows": "The training rows are not at hand, so features and shares come from the test rows.",
    "ratios-what-if": "These ratios are for the options given, not for those that the model was trained by.",
    "radius-spans-range": "The radius {radius:g} spans the whole input range. Did you mean R/255?",
    "radius-spans-columns": (
        "The radius {radius:g} spans the whole input range. On a table it is a share of each column's range."
    ),
    "gradients-masked": (
        "The gradients look masked: {reason}. The true robust accuracy may be far lower, so no gate passes on it. "
        "Attack a version without rounding, a saturated softmax or randomness."
    ),
    "baseline-gradients-masked": "The baseline's gradients look masked ({reason}), so it may be less robust.",
    "references-not-private": (
        "The reference models are not private, which may weaken the attacks. To train them like the model, "
        "state its --sigma, --clip and --lr."
    ),
    "records-sampled": "A random {scored:,} of the {rows:,} training rows were scored. See --max-records.",
    "script-files-linked": (
        "This system allows no overlay, so the script ran in a copy of its project. {path} was too much to copy, "
        "so anything that the script wrote to it, or to other large files and folders, is changed."
    ),
    "script-seeded": "A fixed seed ({where}) gives every run the same noise, which whoever knows it can remove.",
    "steps-taken-as-public": (
        "The first {updates:,} updates have no noise. They use other records than the noised ones, which are taken to "
        "be public."
    ),
    "more-noise-than-claimed": (
        "The noise multiplier is {measured:.3g}, well above the {claimed:.3g} claimed. That costs accuracy, or else "
        "the probes fell short of the clip norm."
    ),
    "warnings-withheld": "--min-cell withheld warnings that quote the rows ({codes:list12}). Leave it out to see them.",
    "report-not-noisy": "{command} makes no noisy report, so the config's report_epsilon was not applied.",
    "cells-not-hidden": "{command} cannot hide small cells, so the config's min_cell was not applied.",
    # Studies.
    "attack-not-run": "No attack was run. {reason}",
    "robust-accuracy-too-high": "Some robust accuracies may be too high: {reason}.",
    "sweep-twin-unfit": "A twin is less accurate than a private model, so its cost of privacy is understated.",
    "search-ignores-group": (
        "The search could not go by the quantiles of {column!r}, which depend on all rows. Give --bin its edges."
    ),
    "before-trained-again": (
        "{file} was split as files up to format 3 were, so its recipe was trained again to compare on the same rows."
    ),
    "runs-failed": "{runs} run(s) failed, and are listed under failures.",
    "cache-unwritable": "Finished runs could not be kept in {folder}. Free space, or set DPAUDIT_CACHE.",
}

# What the reader of a noisy report must know.
REPORT_CAVEATS = {
    "noisy": (
        "Every count and figure has noise, so sums need not agree. The intervals and verdicts allow for it, and a "
        "figure that it would hide is not given."
    ),
    "private-model": (
        "That ε takes the model as given. Its training rows have the model's own ε, and whoever is among both the "
        "training and the test rows bears the two together."
    ),
    "other-model": (
        "That ε takes the model's answers as given, and the model has no known guarantee. So nothing here protects "
        "the people whom it was trained on, even if they are among the test rows."
    ),
    "users": "One row of each user was drawn. So n counts users, and each weighs the same, whatever their rows.",
    "groups": (
        "A group is named only if it was declared, is named by the model, or has enough rows. Any others are pooled, "
        "and if they are few they show in no slice or verdict."
    ),
    "capped": (
        "Each slice's errors or losses were capped, and what the cap cut off was estimated from their spread in all "
        "rows. A few that lie far beyond the rest cannot be seen through the noise, and the true figure is then higher."
    ),
    "large-delta": "δ is above one over the number of test rows, which is too large. Lower it with --delta.",
    "seeded": "The noise came from --seed. Whoever knows or guesses the seed can test guesses at the rows.",
    "left-out": (
        "Left out, as no ε covers them: the cost of privacy, which needs a non-private model; curves and examples; "
        "and warnings about the rows."
    ),
}

# These say that a file holds something which was read from the rows without noise.
EXACT_CAVEATS = (
    *(
        "count-from-data",
        "classes-from-data",
        "amounts-from-data",
        "columns-from-data",
        "scale-from-data",
        "shape-from-data",
    ),
    *("early-format", "chosen-on-private-data"),
)
USUAL_CAVEATS = ("one-run", "baseline", "public-facts", "floating-point")  # They say nothing of one model.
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
    "amounts-from-data": "The range and scale of the amounts were read from the data, outside ε.",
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
    "other-weights": (
        "These weights could not be matched to the loop's last. ε holds only if they come from its steps alone, as "
        "an earlier checkpoint or an average is."
    ),
    "noise-schedule": "The noise or sample rate changed during training; ε covers all of it, and the last is shown.",
    # An account's total.
    "account-scope": (
        "The total covers the private models and noisy reports that these runs gave out. It does not cover twins, the "
        "exact figures of audits and studies, choices that were made from them, or what a run read without noise."
    ),
    "account-uncapped": (
        "The account has no cap. Its total is a guarantee only for a limit that was settled before the first run."
    ),
    "account-seeded": "{runs:,} of its runs drew their noise from --seed, so whoever knows that can remove it.",
    "account-not-private": "It lists {runs:,} model(s) without privacy. No total holds if one of them is shared.",
    "account-lacks-model": "This model's training is not in the account, so the total leaves it out.",
    # Studies and budgets.
    "each-run": "ε is for each run. It covers neither the public data nor the choice of learning rates.",
    "chosen-on-private-data": (
        "The recipe was chosen by exact scores on validation rows, outside ε. Only files up to format 3 bear this."
    ),
    "named-pair": "This holds for the one named pair of data sets. It is not a guarantee for all neighbours.",
}
