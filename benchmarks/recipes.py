"""The tuned recipe beside the study's: both labels, both splits and every layer of a store."""

import argparse

from measuring import line, timed

import featstore

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("store")
parser.add_argument("--model", default="supervised")
parser.add_argument("--layer", type=int, action="append", help="repeatable")
asked = vars(parser.parse_args()) | {"label": ["content", "style"], "split": ["instance", "style"]}

errors = {}
for recipe in ("study", "tuned"):
    seconds, scores = timed(featstore.probe, **asked, recipe=recipe)
    scores = scores.dropna(subset="probe").set_index(["label", "split", "layer"])
    errors[recipe] = 1 - scores["map"]
    line(
        f"{recipe}: mean 1 − mAP of {len(scores)}", f"{errors[recipe].mean():.4f}, {seconds:.0f} s"
    )
table = scores[["conditioning", "stopped_at"]].assign(**errors)
loss = table["tuned"] - table["study"]
line("tuned ÷ study (target 0.5)", f"{table['tuned'].mean() / table['study'].mean():.3f}")
line("the most that tuned is below (target 0.02)", f"{loss.max():.4f} at {loss.idxmax()}")
print(
    table.groupby(["label", "split"])[list(errors)].mean().round(4),
    table.round(4).to_string(),
    sep="\n",
)
