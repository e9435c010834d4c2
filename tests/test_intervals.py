import numpy as np
import pytest

from featstore.retrieval import intervals
from featstore.retrieval.intervals import interval


def plain_interval(values, labels, times=4000):
    """Draw each label's values with replacement, and gather the rows of each combination."""
    random, means = np.random.default_rng(1), []
    for _ in range(times):
        weights = np.ones(len(values))
        for codes in labels:
            distinct = np.unique(codes)
            weights *= (random.choice(distinct, len(distinct))[:, None] == codes).sum(axis=0)
        means.append(np.average(values, weights=weights))
    return np.quantile(means, [0.025, 0.975])


@pytest.fixture
def crossed():
    random = np.random.default_rng(0)
    content, style = np.divmod(np.arange(240), 12)
    values = random.normal(size=20)[content] + random.normal(size=12)[style]
    return values + random.normal(size=240) / 10, content, style


@pytest.mark.parametrize("n_labels", [1, 2])
def test_it_is_the_bootstrap_over_classes(crossed, n_labels):
    values, *labels = crossed
    expected = plain_interval(values, labels[:n_labels])
    found = interval(values[:, None], labels[:n_labels])[:, 0]
    np.testing.assert_allclose(found, expected, atol=0.06 * np.ptp(expected))


def test_more_rows_of_the_same_classes_do_not_narrow_it(crossed):
    values, content, _ = crossed
    once = interval(values[:, None], [content])
    np.testing.assert_allclose(interval(np.tile(values, 9)[:, None], [np.tile(content, 9)]), once)


def test_it_covers_the_true_mean():
    random, classes, covered = np.random.default_rng(0), np.arange(400) // 10, 0
    for _ in range(200):
        low, high = interval(random.normal(size=(40, 1))[classes], [classes])[:, 0]
        covered += low < 0 < high
    assert 178 <= covered <= 198


def test_a_nested_label_is_resampled_with_its_parent(crossed):
    values, content, _ = crossed
    nested = interval(values[:, None], [content, content // 5])
    np.testing.assert_array_equal(nested, interval(values[:, None], [content // 5]))


def test_missing_queries_are_left_out_and_one_class_has_no_interval(crossed):
    values, content, _ = crossed
    holed = np.where(content < 5, np.nan, values)[:, None]
    kept = content >= 5
    np.testing.assert_array_equal(
        interval(holed, [content]), interval(holed[kept], [content[kept]])
    )
    assert np.isnan(interval(values[:, None], [content * 0])).all()
    assert np.isnan(interval(values[:0, None], [content[:0]])).all()


def test_a_table_too_large_to_be_dense_gives_the_same(crossed, monkeypatch):
    values, *labels = crossed
    dense = interval(values[:, None], labels)
    monkeypatch.setattr(intervals, "_BLOCK_VALUES", 400)
    np.testing.assert_allclose(interval(values[:, None], labels), dense, atol=0.06 * np.ptp(dense))
