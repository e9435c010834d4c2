"""Retrieval metrics against scikit-learn, pytorch-metric-learning and brute force."""

from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator
from sklearn.metrics import average_precision_score

from featstore import FeatstoreError
from featstore.retrieval import space
from featstore.retrieval.ranker import Ranker
from featstore.retrieval.ranks import Metrics, Ties
from featstore.retrieval.scoring import score_queries
from featstore.retrieval.task import Task, count_matches
from featstore.retrieval.untied import in_doubt, score_untied


def everything(features, classes, **metrics):
    rows = np.arange(len(classes))
    return score_queries(features, Task(classes, rows, rows), Metrics(**metrics))


def plain_scores(features, task, k):
    """Each query's metrics from a float64 ranking that has no ties."""
    x = features.astype(np.float64)
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    for query in task.queries:
        allowed = task.gallery != query
        for codes in task.exclude_same:
            allowed &= (codes[task.gallery] != codes[query]) | (codes[query] < 0)
        gallery = task.gallery[allowed]
        closeness = -np.linalg.norm(x[gallery] - x[query], axis=1)
        relevant = (task.classes[gallery] == task.classes[query]) & (task.classes[query] >= 0)
        if not (r := relevant.sum()):
            yield None
            continue
        hits = relevant[np.argsort(-closeness)]
        precision = hits * hits.cumsum() / np.arange(1, len(hits) + 1)
        yield {
            "map": average_precision_score(relevant, closeness),
            "recall_at_1": hits[0],
            f"recall_at_{k}": hits[:k].any(),
            f"map_at_{k}": precision[:k].sum() / min(r, k),
            "map_at_r": precision[:r].sum() / r,
            "chance": relevant.mean(),
        }


def assert_plain(features, task, k=3):
    expected = list(plain_scores(features, task, k))
    for full_map in (True, False):
        scores = score_queries(features, task, Metrics([k], full_map))
        assert ("map" in scores) == (full_map and any(expected))
        for name in scores.keys() - {"chance_map"}:
            wanted = [query[name] if query else np.nan for query in expected]
            np.testing.assert_allclose(scores[name], wanted, atol=2e-5, err_msg=name)


@given(st.integers(0, 10_000), st.integers(5, 60), st.integers(0, 2), st.integers(2, 70))
def test_any_selection_scores_as_the_plain_ranking_does(seed, n, n_excluded, k):
    random = np.random.default_rng(seed)
    classes, *excluded = random.integers(-1, 4, (1 + n_excluded, n))
    queries, gallery = (np.sort(random.permutation(n)[: random.integers(2, n + 1)]) for _ in "qg")
    assert_plain(random.normal(size=(n, 6)), Task(classes, queries, gallery, excluded), k)


@pytest.mark.parametrize(("clusters", "spread"), [(1, 1e-5), (3, 1e-3)])
@pytest.mark.parametrize("on_disk", [False, True])
def test_nearly_parallel_vectors_rank_as_in_float64(clusters, spread, on_disk, monkeypatch):
    monkeypatch.setattr(space, "_IN_MEMORY", 0 if on_disk else 2**30)
    random, rows = np.random.default_rng(0), np.arange(300)
    features = random.normal(size=(clusters, 64))[rows % clusters] + spread * random.normal(
        size=(300, 64)
    )
    assert_plain(features.astype(np.float32), Task(random.integers(0, 10, 300), rows, rows))


def test_pytorch_metric_learning_agrees():
    random = np.random.default_rng(0)
    classes = random.integers(0, 20, 1500)
    features = random.normal(size=(20, 16))[classes] + 1.5 * random.normal(size=(1500, 16))
    features = (features / np.linalg.norm(features, axis=1, keepdims=True)).astype(np.float32)
    names = {
        "precision_at_1": "recall_at_1",
        "mean_average_precision": "map",
        "mean_average_precision_at_r": "map_at_r",
    }
    theirs = AccuracyCalculator(include=tuple(names)).get_accuracy(features, classes)
    ours = everything(features, classes)
    for their_name, name in names.items():
        assert ours[name].mean() == pytest.approx(theirs[their_name], abs=1e-5)


@pytest.mark.parametrize("full_map", [True, False])
def test_identical_vectors_score_chance_in_any_order(full_map):
    features = np.random.default_rng(0).normal(size=37) * np.arange(1, 61)[:, None]
    for classes in (np.arange(60) // 20, np.arange(60) % 3):
        scores = everything(features, classes, full_map=full_map)
        for name in {"recall_at_1", "map", "chance"} & scores.keys():
            np.testing.assert_allclose(scores[name], 19 / 59)


@given(st.integers(0, 10_000))
def test_ties_score_as_scikit_learn_does_and_as_all_orders_average(seed):
    random = np.random.default_rng(seed)
    kinds, classes = random.integers(0, 3, 6), np.array([0, 0, *random.integers(0, 2, 4)])
    features = random.normal(size=(3, 5))[kinds].astype(np.float32)
    cosines = space.unit(features[1:]) @ space.unit(features[0])
    cosines, relevant = cosines.round(9), classes[1:] == 0
    orders = [o for o in map(list, permutations(range(5))) if (np.diff(cosines[o]) <= 0).all()]
    scores = everything(features, classes, k=[2])
    assert scores["map"][0] == pytest.approx(average_precision_score(relevant, cosines))
    for k in (1, 2):
        expected = np.mean([relevant[order[:k]].any() for order in orders])
        assert scores[f"recall_at_{k}"][0] == pytest.approx(expected)
    hits, r = relevant[np.array(orders)], relevant.sum()
    precision = (hits * hits.cumsum(axis=1) / np.arange(1, 6)).mean(axis=0)
    assert scores["map_at_2"][0] == pytest.approx(precision[:2].sum() / min(r, 2))
    assert scores["map_at_r"][0] == pytest.approx(precision[:r].sum() / r)


def test_chance_map_is_the_mean_over_all_rankings():
    scores = everything(np.eye(6), np.array([0, 0, 0, 1, 1, 1]))
    relevant = [True, True, False, False, False]
    expected = np.mean([average_precision_score(relevant, o) for o in permutations(range(5))])
    np.testing.assert_allclose(scores["chance_map"], expected)


def test_a_zero_vector_is_refused():
    with pytest.raises(FeatstoreError, match="zero or not finite"):
        everything(np.eye(4, 3), np.array([0, 0, 1, 1]))


@pytest.mark.parametrize("n_excluded", [0, 1])
def test_queries_with_very_many_relevant_rows(n_excluded):
    random, rows = np.random.default_rng(n_excluded), np.arange(900)
    classes = random.choice(4, 900, p=[0.04, 0.06, 0.4, 0.5]) - 1
    features = 0.3 * random.normal(size=(4, 8))[classes] + random.normal(size=(900, 8))
    excluded = [random.integers(-1, 9, 900)] * n_excluded
    assert_plain(features, Task(classes, rows[::9], rows[5:], excluded), k=7)


def test_ties_among_very_many_relevant_rows_score_as_scikit_learn_does():
    random = np.random.default_rng(0)
    features, classes = (
        random.normal(size=(300, 5))[np.arange(600) // 2],
        random.integers(0, 2, 600),
    )
    cosines = (space.unit(features) @ space.unit(features).T).round(12)
    scores = everything(features, classes)
    for query in range(0, 600, 50):
        others = np.arange(600) != query
        expected = average_precision_score(
            classes[others] == classes[query], cosines[query, others]
        )
        assert scores["map"][query] == pytest.approx(expected, abs=1e-9)


def with_near_twins(random, n, gap):
    """Rows in groups of three that float32 cannot order, and float64 can."""
    return random.normal(size=(n // 3, 12))[np.arange(n) // 3] + gap * random.normal(size=(n, 12))


@given(st.integers(0, 10_000), st.sampled_from([1e-6, 1e-8]), st.integers(0, 1))
def test_a_few_near_ties_are_settled_without_ranking_again(seed, gap, n_excluded):
    random, rows = np.random.default_rng(seed), np.arange(80)
    features = np.concatenate([with_near_twins(random, 6, gap), random.normal(size=(74, 12))])
    classes, excluded = random.integers(-1, 3, 80), [random.integers(-1, 9, 80)] * n_excluded
    task, metrics = Task(classes, rows[6:][classes[6:] >= 0], rows, excluded), Metrics([5])
    arguments = task.queries, count_matches(task)[0]
    ranker = Ranker(features, task, metrics)
    scores, doubtful = ranker.full(*arguments, np.float32)
    assert not doubtful.any()
    for name, values in scores.items():
        wanted = [query[name] for query in plain_scores(features, task, 5)]
        np.testing.assert_allclose(values, wanted, rtol=0, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("gap", [1e-5, 1e-7, 1e-9])
@pytest.mark.parametrize("n_classes", [2, 40])
def test_near_ties_throughout_rank_as_in_float64(gap, n_classes):
    random, rows = np.random.default_rng(0), np.arange(660)
    features = np.concatenate([with_near_twins(random, 600, gap), random.normal(size=(60, 12))])
    task = Task(random.integers(0, n_classes, 660), rows[600:], rows)
    assert_plain(features, task, k=20)


@given(st.integers(0, 10_000))
def test_no_order_of_ties_that_leave_no_doubt_moves_a_score(seed):
    random, metrics = np.random.default_rng(seed), Metrics([30, 2000])
    relevant = random.random(20_000) < random.choice([0.1, 0.9])
    starts = np.exp(random.uniform(0, np.log(19_000), random.integers(1, 4))).astype(int) - 1
    tied = np.unique([n for start in starts for n in range(start, start + random.integers(1, 5))])
    group = np.cumsum(~np.isin(np.arange(20_000) - 1, tied))
    orders = (relevant[np.lexsort([key, group])] for key in (relevant, ~relevant))
    worst, best = (score_untied(np.flatnonzero(each)[None] + 1.0, metrics) for each in orders)
    doubtful = in_doubt(np.zeros_like(tied), tied, relevant.sum(keepdims=True), metrics)
    assert doubtful[0] or max(abs(best[name] - worst[name]) for name in best) <= 1e-5


@pytest.mark.parametrize("full_map", [True, False])
@pytest.mark.parametrize(("n_classes", "noise"), [(10, 0.02), (10, 1e-7), (2, 1e-7)])
def test_tight_separate_classes_score_one(n_classes, noise, full_map):
    random, classes = np.random.default_rng(0), np.arange(600) % n_classes
    features = random.normal(size=(n_classes, 64))[classes] + noise * random.normal(size=(600, 64))
    scores = everything(features.astype(np.float32), classes, k=[2, 10], full_map=full_map)
    for name in scores.keys() - {"chance", "chance_map"}:
        np.testing.assert_allclose(scores[name], 1, rtol=0, atol=1e-9, err_msg=name)


@given(st.integers(0, 10_000))
def test_ties_never_overlap(seed):
    random = np.random.default_rng(seed)
    distances, hit = random.integers(0, 40, (3, 25)).astype(float), random.random((3, 25)) < 0.4
    ties = Ties.of(distances, np.sort(np.where(hit, distances, np.inf)), np.ones((3, 1)))
    for query, present in enumerate(ties.present):
        counts = (ties.before, ties.upto, ties.hits_before, ties.hits_upto)
        found = np.unique(np.column_stack([each[query, present] for each in counts]), axis=0)
        assert (found[1:, 0] >= found[:-1, 1]).all()
        hits = np.cumulative_sum(hit[query, distances[query].argsort()], include_initial=True)
        np.testing.assert_array_equal(hits[found[:, :2].astype(int)], found[:, 2:])
