import io

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text

import saeml
from saeml_query.render.figures import plot_result

SCRIPT_CONDITIONS = "script = 'Latn'", "script = 'Cyrl'"
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore::saeml.SaedbWarning")


def get_line(axes, label):
    return next(line for line in axes.lines if line.get_label() == label)


@pytest.mark.parametrize(
    ("query", "axes_count"),
    [
        (lambda store: store.jaccard(*SCRIPT_CONDITIONS, "item", by="language"), 2),
        (lambda store: store.jaccard(*SCRIPT_CONDITIONS, "item", per_pair=True), 2),
        (lambda store: store.jaccard(*SCRIPT_CONDITIONS, all_pairs=True, layer=1), 2),
        (lambda store: store.compare({"scripts": SCRIPT_CONDITIONS}, "item"), 1),
        (lambda store: store.features(by="script", layer=1), 2),
        (lambda store: store.features(dead=True, layer=1), 1),
        (lambda store: store.tf(layer=1), 1),
        (lambda store: store.tf(by="language", count=True), 2),
        (lambda store: store.diff(by="language", layer=1, limit=3), 3),
        (lambda store: store.shared(*SCRIPT_CONDITIONS, "item", layer=1), 1),
        (lambda store: store.cooccur(5, layer=1), 1),
        (lambda store: store.similar(0, layer=1), 1),
        (lambda store: store.top([5, 6], layer=1), 2),
        (lambda store: store.show(0, layer=1), 2),
        (lambda store: store.find("w3", layer=1), 1),
        (lambda store: store.token(0, layer=1), 2),
        (lambda store: store.token(0, 1, layer=1), 1),
        (lambda store: store.match(1, 2, feature=[1, 5]), 1),
    ],
)
def test_plot_any_measure_leaves_rc_params_unchanged(reference_store, query, axes_count):
    rc_params = dict(dict.items(matplotlib.rcParams))
    figure = query(reference_store.store).plot()
    figure.savefig(io.BytesIO(), format="svg")
    assert len(figure.axes) == axes_count  # a heatmap's colorbar is an extra axes
    assert dict(dict.items(matplotlib.rcParams)) == rc_params


def test_plot_jaccard_shows_interval_and_baseline(reference_store):
    rows = reference_store.store.jaccard(*SCRIPT_CONDITIONS, "item", pool="any").df()
    (axes,) = plot_result("jaccard", rows).axes
    assert list(get_line(axes, "matched pairs").get_xdata()) == list(rows["jaccard"])
    assert list(get_line(axes, "mismatched pairs").get_xdata()) == list(rows["baseline"])
    bounds = np.array(axes.collections[0].get_segments())[..., 0]
    assert bounds.tolist() == rows[["ci_low", "ci_high"]].to_numpy().tolist()

    four_layers = pd.concat([rows, rows.assign(sae=["L3", "L4"], layer=[3, 4])])
    (axes,) = plot_result("jaccard", four_layers).axes
    assert list(get_line(axes, "mismatched pairs").get_xdata()) == [1, 2, 3, 4]
    assert list(get_line(axes, "mismatched pairs").get_ydata()) == list(four_layers["baseline"])


@pytest.mark.parametrize("measure", ["features", "match"])
def test_plot_many_rows_draws_histogram_of_all(reference_store, measure):
    result = (
        reference_store.store.match(1, 2)
        if measure == "match"
        else reference_store.store.features(layer=1)
    )
    rows = pd.concat([result.df()] * 2)
    (axes,) = plot_result(measure, rows).axes
    assert sum(bar.get_height() for bar in axes.patches) == len(rows)


def test_plot_user_label_is_not_parsed_as_math(store_copy, run_cli, tmp_path):
    store_copy.label(5, "$\\frac{$ ћ\x1b\n", layer=1)
    figure = store_copy.features(feature=5, layer=1).plot()
    assert any("$\\frac{$ ћ" in artist.get_text() for artist in figure.findobj(Text))
    run_cli("query", "features", store_copy.path, "--feature", 5, "--plot", tmp_path / "five.pdf")
    assert b"/Type3" not in (tmp_path / "five.pdf").read_bytes()


def test_plot_empty_or_unsupported_result_raises(reference_store):
    with pytest.raises(saeml.SaedbError, match="no rows"):
        reference_store.store.token(0, threshold=1e6).plot()
    with pytest.raises(saeml.SaedbError, match="info has no figure"):
        plot_result("info", reference_store.store.info().df())
