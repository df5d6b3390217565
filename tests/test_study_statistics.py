"""The intervals and correlations on a study's page."""

import numpy as np
import pytest
from scipy import stats

from interference_monitor.studies import mean, rank_correlation, read_spec
from interference_monitor.studies.folder import Result, open_folder
from interference_monitor.studies.report import read_results, write_page


def test_the_page_correlates_the_settings_means(study):
    study.write(1, "[grid]\nx = [1, 2, 3, 4, 5, 6]")
    spec, errors = read_spec(study.spec, ""), [3, 1, 2, 6, 4, 5]
    with open_folder(study.out, spec) as folder:
        for x, setting in enumerate(spec.settings, start=1):
            figures = {"interference": 10.0**x, "forgetting": -x, "squared_td_error": errors[x - 1]}
            folder.store(setting, 0, Result("finished", figures), {})
        page = write_page(spec, read_results(spec, folder), folder).read_text(encoding="utf-8")
    assert page.count(">-1.00 (-1.00 to -1.00)</td>") == 2
    assert "<svg" in page


def test_statistics_agree_with_plain_ones():
    generator = np.random.default_rng(0)
    cause = generator.normal(size=200)
    x, y = cause + generator.normal(size=(2, 200))
    plain = rank_correlation(x, y)
    assert plain.value == pytest.approx(stats.spearmanr(x, y).statistic)
    ranks = stats.rankdata([x, y, cause], axis=1)
    left = [part - np.polyval(np.polyfit(ranks[2], part, 1), ranks[2]) for part in ranks[:2]]
    partial = rank_correlation(x, y, given=cause)
    assert partial.value == pytest.approx(np.corrcoef(left)[0, 1])
    assert partial.low < 0 < partial.high < plain.low < plain.value < plain.high
    estimate = mean(x)
    assert estimate.high - estimate.low == pytest.approx(2 * 1.96 * stats.sem(x), rel=0.1)
