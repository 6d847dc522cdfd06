"""Chi-square tests, each giving the chance of a statistic at least as far out, on either side."""

import numpy as np
from scipy.stats import chi2

# The tests are seeded. A sound generator would fail one of a thousand such checks with a chance of 1%.
PLAUSIBLE = 1e-5
REJECTED = 1e-12


def _both_tails(statistic, freedom):
    return 2 * min(chi2.sf(statistic, freedom), chi2.cdf(statistic, freedom))


def fit(values, chances):
    """Whether independent `values` follow `chances`, which need not be scaled."""
    chances = np.ravel(chances) / np.sum(chances)
    found, possible = np.bincount(np.ravel(values), minlength=len(chances)), chances > 0
    if len(found) > len(chances) or found[~possible].any():
        return 0.0
    expected = chances[possible] * found.sum()
    assert expected.min() >= 5, "too few values for a chi-square test"
    return _both_tails(((found[possible] - expected) ** 2 / expected).sum(), len(expected) - 1)


def independence(first, second, chances):
    """Whether aligned pairs follow the product of `chances` with itself."""
    return fit(first.astype(np.int64) * len(chances) + second, np.outer(chances, chances))


def even_positions(permutations, n_bins=32):
    """Whether each of [permutation, position] puts any range of values in any range of positions alike."""
    n_permutations, n = permutations.shape
    n_bins = min(n, n_bins)
    bins = np.arange(n) * n_bins // n
    found = np.bincount((bins * n_bins + bins[permutations]).ravel(), minlength=n_bins**2)
    expected = np.outer(np.bincount(bins), np.bincount(bins)).ravel() * n_permutations / n
    return _both_tails(((found - expected) ** 2 / expected).sum() * (n - 1) / n, (n_bins - 1) ** 2)
