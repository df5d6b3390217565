"""`callback.plot()`, and the summary in a notebook."""

import io
import sys
import warnings

import matplotlib
import numpy as np
import pytest
from markupsafe import Markup, escape
from matplotlib.figure import Figure
from PIL import Image

from interference_sb3 import ForgettingCallback, InterferenceCallback
from runs import Every, fingerprint, small


def lines(axis):
    return {line.get_label().strip(): line.get_xydata().T for line in axis.lines}


def image(figure):
    """As a notebook asks for it."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return Image.open(io.BytesIO(figure._repr_png_()))


def spoiled(change, **options):
    def spoil(model):
        if model.num_timesteps == 150:
            change(model.q_net.q_net[-1].bias.data)

    callback = InterferenceCallback(window=40, **options)
    greedy = ForgettingCallback("CartPole-v1", eval_freq=60, n_eval_episodes=1)
    small().learn(240, callback=[callback, greedy, Every(1, spoil)])
    return callback, greedy


def test_the_figure_shows_the_history_with_the_findings_marked():
    callback, greedy = spoiled(lambda bias: bias.add_(1e5))
    settings, figure = dict(matplotlib.rcParams.copy()), callback.plot()
    assert dict(matplotlib.rcParams.copy()) == settings
    assert isinstance(figure, Figure)
    assert image(figure).size == (900, 560)
    summary, windows = callback.summary(), callback.history.windows
    returns, interference, value, layers = figure.axes
    head = f"head: {summary.block_percentages['head']:.0f}% of the harm"
    for drawn, table, column in [
        (lines(returns)["training"], windows, "return"),
        (lines(returns)["greedy"], greedy.history.evaluations, "return"),
        (lines(interference)["worst tenth"], windows, "tail"),
        (value.lines[0].get_xydata().T, windows, "q"),
        (lines(layers)[head], windows, "block/head"),
    ]:
        known = np.isfinite(table[column])
        np.testing.assert_array_equal(drawn, [table["timestep"][known], table[column][known]])
    (band,) = value.collections
    assert band.get_label() == "rewards allow 0 to 100"
    assert value.get_ylim()[0] <= 0 < windows["q"].max() < value.get_ylim()[1]
    assert " ".join(figure.get_suptitle().split()) == summary.verdict
    assert "Divergence" in (titles := [finding.title for finding in summary.findings])
    assert [text.get_text() for text in returns.texts] == titles
    for axis in figure.axes:
        marks = [line.get_xdata()[0] for line in axis.lines if line.get_linestyle() == "--"]
        assert marks == [finding.timestep for finding in summary.findings]


@pytest.mark.parametrize("bias", [np.nan, -1e30])
def test_wild_values_and_names_are_drawn(bias):
    name = r"_$\no{formula$"
    callback, _ = spoiled(lambda data: data.fill_(bias), blocks={name: "q_net.0"})
    figure = callback.plot()
    assert image(figure)
    assert name in "".join(text.get_text() for text in figure.axes[3].get_legend().texts)


def test_before_training_and_in_a_given_figure():
    left, right = Figure().subfigures(1, 2)
    assert InterferenceCallback().plot(right) is right
    assert [[text.get_text() for text in axis.texts] for axis in right.axes] == [
        ["Not measured"]
    ] * 4
    assert not left.axes


def test_plotting_in_the_middle_of_a_run_changes_nothing():
    expected, callback = fingerprint(small().learn(70)), InterferenceCallback(window=20)
    model = small().learn(70, callback=[callback, Every(50, lambda _: image(callback.plot()))])
    assert fingerprint(model) == expected


def test_without_matplotlib_the_extra_is_named(monkeypatch):
    for module in ("run_plot", "drawing"):
        monkeypatch.delitem(sys.modules, f"interference_monitor.diagnosis.{module}", raising=False)
        monkeypatch.delattr(f"interference_monitor.diagnosis.{module}", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="`report` extra"):
        InterferenceCallback().plot()


def test_the_summary_in_a_notebook_needs_no_matplotlib(monkeypatch):
    callback, _ = spoiled(lambda bias: bias.add_(1e5))
    callback.history.note("<script>`a<b`")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    summary = callback.summary()
    card = Markup(summary._repr_html_())
    for text in (summary.verdict, *(text for _, text in summary.rows())):
        assert " ".join(text.replace("`", "").split()) in card.striptags()
    assert "&lt;script&gt;<code>a&lt;b</code>" in str(card)
    assert f">{escape(str(summary.findings[0].change))}</pre>" in str(card)
    assert "<polyline" in str(card)
    assert "not judged" in InterferenceCallback().summary()._repr_html_()
