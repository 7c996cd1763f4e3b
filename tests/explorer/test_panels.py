"""Panels rendered in this process, without a server or a browser."""

import numpy as np
import pytest

import saeml
from explorer_pages import render_panel
from saeml.explorer.edits import apply_edit
from saeml.explorer.panels.request_context import RequestContext


def test_panels_handle_colliding_columns_long_lists_and_cyrillic(tmp_path):
    def render(name, **params):
        return render_panel(store, name, **params).html

    store = saeml.create(tmp_path / "s")
    segments = [{"segment": "head", "start": 0, "stop": 4}]
    row = {"text": "Риба рибар", "label": "x", "features": "y", "segments": segments}
    values = np.eye(2, 50) + np.outer([0, 1], np.arange(50))
    store.append([row], [values], tokens=[["Риба", " рибар"]], sae="s", model="m")
    store.label(1, "fisher")
    for column in ("label", "features"):  # these collide with result columns
        assert "feature=0&amp;" in (html := render("focus", segment="head", by=column))
        assert '<bdi class="label">x</bdi>' not in html
    for search, expected in [("риба", "Риба"), (r"/(?<= )\w+р\b/", "рибар")]:
        for name in ("feature_search", "sentences"):
            assert f">{expected}</mark>" in render(name, q=search)
    for name in ("feature_search", "sentences", "label_search"):
        assert render(name, q="риб").startswith('<p class="empty-message">No ')
    assert "between /slashes/" in render("feature_search", q="риб")
    assert "single quotes" in render("features", where="label = x")
    assert "1–15 of 49" in render("active_features", sentence=0, position=1)


def test_label_search_lists_all_matches(store_copy, tmp_path):
    lines = [f"{feature},fish {feature}" for feature in range(25)]
    (path := tmp_path / "labels.csv").write_text("\n".join(["feature,label", *lines]))
    store_copy.import_labels(path, sae="L2")
    assert "21–25 of 25" in render_panel(store_copy, "label_search", q="fish", table_page=3).html


def test_set_panels_for_partial_pack_omit_origin(store_copy, tmp_path):
    store_copy.save_set("my-set", [3], sae="L1")
    pack_path = store_copy.pack(tmp_path / "part.zip", where="item < 3")
    partial_store = saeml.pull(pack_path, tmp_path / "part")
    for name in ("sets", "set_chips"):
        html = render_panel(partial_store, name, sae="L1").html
        assert "my-set" in html and "None" not in html


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("statistics", {"feature": 9}),
        ("examples", {"feature": 9}),
        ("features", {"where": "item > 0"}),
        ("pairs", {"left": "script = 'Latn'", "right": "script = 'Cyrl'", "on": "item"}),
    ],
)
@pytest.mark.filterwarnings("ignore::saeml.SaedbWarning")
def test_panel_with_removal_between_queries_shows_one_commit(store_copy, monkeypatch, name, params):
    def call_and_remove(context, *args, **kwargs):
        monkeypatch.undo()
        result = context.call(*args, **kwargs)
        store_copy.remove(where="item % 2 = 0")
        return result

    before = render_panel(store_copy, name, **params)
    monkeypatch.setattr(RequestContext, "call", call_and_remove)
    during = render_panel(store_copy, name, **params)
    after = render_panel(store_copy, name, **params)
    assert during in (before, after) and before.html != after.html
    assert 'class="error"' not in during.html


@pytest.mark.filterwarnings("ignore:Also deleted the merged labels")
def test_label_edit_shows_and_reports_every_merged_label(store_copy, tmp_path):
    (other := saeml.pull(store_copy.path, tmp_path / "other")).label(5, "theirs", sae="L1")
    store_copy.label(5, "mine", sae="L1")
    store = saeml.pull(other.path, store_copy.path)
    html = render_panel(store, "label_editor", sae="L1", feature=5).html
    assert "mine" in html and "theirs" in html
    reply = apply_edit(b'{"sae": "L1", "feature": 5, "label": "new"}', store.path)
    assert "“mine”" in reply["message"] and "“theirs”" in reply["message"]
