import numpy as np
import pytest
import scipy.stats

from stepwiser_jax.method.metrics import Outcome, first_error_f1, rate


def outcomes(wrong, right):
    return [Outcome(hit, False) for hit in wrong] + [Outcome(hit, True) for hit in right]


def test_f1_is_zero_when_nothing_is_hit():
    assert first_error_f1({"a": outcomes([0], [0])})["f1"] == 0


def test_a_subset_that_lacks_a_group_has_no_f1_and_says_so():
    report = first_error_f1({"a": outcomes([1, 0], [1, 1]), "b": outcomes([1, 0], [])})
    assert report["f1"] == pytest.approx(66.6667, abs=1e-3)
    assert report["subsets"]["b"]["f1"] is None
    assert "no right solutions" in report["subsets"]["b"]["note"]
    assert first_error_f1({"b": outcomes([1, 0], [])})["f1"] is None


def test_intervals_match_scipys_bootstrap():
    random = np.random.default_rng(0)
    wrong, right = random.random(200) < 0.4, random.random(150) < 0.8

    def interval(statistic, *samples):
        return 100 * np.array(
            scipy.stats.bootstrap(samples, statistic, method="percentile", rng=1).confidence_interval
        )

    expected = interval(lambda a, b, axis: scipy.stats.hmean([a.mean(axis), b.mean(axis)]), wrong, right)
    assert first_error_f1({"a": outcomes(wrong, right)})["f1_interval"] == pytest.approx(expected, abs=0.7)
    assert rate("hits", wrong.tolist())["hits_interval"] == pytest.approx(interval(np.mean, wrong), abs=0.7)
