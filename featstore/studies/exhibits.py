"""The study's figures, from whatever results a store has saved."""

from collections.abc import Callable, Iterator

import pandas as pd
from matplotlib.figure import Figure

from featstore.store.reader import Store
from featstore.studies import lines, tables
from featstore.studies.analyses import training
from featstore.studies.drawing import Exhibit, question_titles
from featstore.studies.error_figures import MEASURES, pick_pairs, plot_errors, plot_gallery

SECTIONS = {
    "curves": "Retrieval by layer",
    "errors": "Where the errors fall",
    "gallery": "Wrong neighbours",
    "prefixes": "Nested prefixes",
    "tokens": "CLS, patch mean and Gram",
    "losses": "Focal loss and InfoNCE",
    "spectrum": "From line drawing to photograph",
    "controls": "Controls",
    "splits": "Harder splits",
    "recipes": "Recipes",
    "training": "Training curves",
}
_CAPTIONS = {
    "curves": "of each probe width, and of the raw features.",
    "prefixes": "of the first dimensions of the {dim}probe's unit vectors: renormalised, or left "
    "as they are and ranked by inner product.",
    "tokens": "of each token, raw and through the {dim}probe.",
    "losses": "of the {dim}probe under each loss.",
    "controls": "of the {dim}probe, beside a random projection of that width and a probe trained "
    "on shuffled labels. Raw style retrieval without the query's own photograph is high where "
    "style is present but outweighed by content.",
    "splits": "of the {dim}probe on each split. Only instance+style scores it on contents and "
    "styles that are both unseen. Galleries differ in size, so each split has its own chance.",
    "recipes": "of the {dim}probe under each recipe.",
}
_ERRORS = {
    "within_category": "Of the wrong neighbours, the share with the query's content category.",
    "other_photograph": "Of the wrong neighbours, the share that are another photograph of the "
    "query's category. The rest of the within-category errors are the query's own photograph.",
    "total_incorrect": "The mean number of wrong neighbours per query.",
}
_ASKED = ["model", "token", "label", "split"]
_ACROSS = 4


def study_exhibits(store: Store, scores: pd.DataFrame) -> Iterator[Exhibit]:
    """`scores` is the store's tidied score table."""
    others = {
        kind: tables.tidy(store.saved.table(stale=False, kind=kind))
        for kind in ("errors", "examples", "prefixes")
    }
    for note, table in _variants(_with_gram(scores)):
        curves = tables.curves(table)
        for token, chosen in curves.groupby("token"):
            yield from _by_metric("curves", lines.plot_curves, chosen, note + _token(str(token)))
        for name in ("tokens", "losses", "controls", "splits"):
            plot = getattr(lines, f"plot_{name}")
            yield from _by_metric(name, plot, getattr(tables, name)(table), note)
        for part in _few_questions(training(store, tables.one_width(curves))):
            caption = f"The {_dim(part)}probes' loss, averaged over each hundredth of the run."
            figure = lines.plot_training(part)
            yield Exhibit(SECTIONS["training"], "training", caption + note, figure, part)
    for normed, table in scores.groupby("final_norm"):
        yield from _by_metric("recipes", lines.plot_recipes, tables.recipes(table), _norm(normed))
        yield from _spectrum(tables.spectrum(table), _norm(normed))
    for note, table in _variants(others["prefixes"]):
        yield from _by_metric("prefixes", lines.plot_prefixes, tables.one_width(table), note)
    for note, table in _variants(others["errors"]):
        for (model, _), part in table.groupby(["model", "k"], sort=False):
            for measure in MEASURES:
                caption = f"{_ERRORS[measure]} A dash means no errors.{note}{_rows(part)}"
                figure = plot_errors(part, measure)
                yield Exhibit(SECTIONS["errors"], f"{measure}-{model}", caption, figure, part)
    for note, table in _variants(others["examples"]):
        for (model, label), part in table.groupby(["model", "label"], sort=False):
            for column in ("layer", "dim"):
                part = part[part[column] == part[column].max()]
            part = pick_pairs(part)
            caption = f"The highest-ranked mistakes, spread over the classes.{note}"
            figure = plot_gallery(part, store)
            yield Exhibit(SECTIONS["gallery"], f"gallery-{model}-{label}", caption, figure, part)


def _with_gram(scores: pd.DataFrame) -> pd.DataFrame:
    """No norm applies to `gram`, so it stands beside the other tokens with theirs and without."""
    gram = scores["token"].eq("gram")
    norms = scores["final_norm"][~gram].unique()
    if not gram.any() or not len(norms):
        return scores
    copies = [scores[gram].assign(final_norm=normed) for normed in norms]
    return pd.concat([scores[~gram], *copies], ignore_index=True)


def _variants(table: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Each recipe's records with the raw ones that they are read against, and a note naming it."""
    for normed, records in table.groupby("final_norm"):
        real = records["probe"].notna() & records["control"].isna()
        recipes = sorted(records["training"][real].unique())
        for recipe in recipes:
            untuned = records["training"].eq(recipe.replace("tuned", "study"))
            own = records[real & records["training"].eq(recipe)]
            shuffled = untuned & records["control"].eq("shuffled")
            shared = records[records["probe"].isna() | records["control"].eq("random") | shuffled]
            if recipe != recipes[0]:
                shared = shared.merge(own[_ASKED].drop_duplicates())
            note = "" if recipe == "study" else f" Recipe: {recipe}."
            yield note + _norm(normed), pd.concat([own, shared], ignore_index=True)
        if not recipes:
            yield _norm(normed), records


def _by_metric(
    name: str, plot: Callable[[pd.DataFrame, str], Figure], table: pd.DataFrame, note: str
) -> Iterator[Exhibit]:
    for part in [table] if name == "splits" else _few_questions(table):
        for metric, title in lines.METRICS.items():
            if metric in part and part[metric].notna().any():
                caption = f"{title} {_CAPTIONS[name].format(dim=_dim(part))}{note}{_rows(part)}"
                yield Exhibit(SECTIONS[name], f"{name}-{metric}", caption, plot(part, metric), part)


def _spectrum(table: pd.DataFrame, note: str) -> Iterator[Exhibit]:
    for x, view in (("lam", "along λ"), ("layer", "by layer, at the lowest λ")):
        for metric, title in lines.METRICS.items():
            if metric in table and table[metric].notna().any():
                caption = f"{title} of photographs from their renders or drawings, {view}.{note}"
                figure, name = lines.plot_spectrum(table, metric, x), f"spectrum-{x}-{metric}"
                yield Exhibit(SECTIONS["spectrum"], name, caption + _rows(table), figure, table)


def _few_questions(table: pd.DataFrame) -> list[pd.DataFrame]:
    """The table in parts that each fit across a page."""
    if table.empty:
        return []
    pages = pd.factorize(question_titles(table), sort=True)[0] // _ACROSS
    return [part for _, part in table.groupby(pages)]


def _rows(table: pd.DataFrame) -> str:
    """What a reader must know about the rows behind a figure."""
    notes = []
    if (seeds := table["seed"].nunique()) > 1:
        notes.append(
            f" Each point is a mean over up to {seeds} seeds: those that it shares with all the "
            "points that it is compared with, or its own if there are none."
        )
    if table["sample"].notna().any():
        notes.append(" Some scores are from a sample of the queries.")
    galleries = table.groupby(["label", "split", "seed"], dropna=False)["n_gallery"].nunique()
    if table["n_left_out"].nunique() > 1 or galleries.max() > 1:
        notes.append(" These scores are not all from the same rows: see the CSV's counts.")
    return "".join(notes)


def _dim(table: pd.DataFrame) -> str:
    return f"{table['dim'].max()}-D " if table["dim"].notna().any() else ""


def _norm(normed: object) -> str:
    return " After the final norm." if normed else ""


def _token(token: str) -> str:
    return "" if token == "cls" else f" Token: {token}."
