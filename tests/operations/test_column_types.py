"""Column types in a store: `annotate`, `import_labels`, `append`, and errors in SQL."""

from datetime import date
from decimal import Decimal

import pyarrow as pa
import pytest

import saeml
from saeml import SaedbError, SaedbWarning


def create_store(directory, **columns):
    row_count = len(next(iter(columns.values())))
    store = saeml.create(directory / "store")
    table = pa.table({"text": [f"Text {index}." for index in range(row_count)], **columns})
    store.append(table, [[[1.0] * 2000]] * row_count, sae="s", layer=1)
    return store


def select_column(store, name):
    rows = store.sql(f"SELECT typeof({name}), {name} FROM sentences ORDER BY sentence").fetchall()
    return rows[0][0], [value for _, value in rows]


def write_file(directory, content):
    (path := directory / "sheet.csv").write_text(content)
    return path


def test_annotate_stored_column_keeps_its_type(tmp_path):
    store = create_store(tmp_path, item=[1, 2, 3], rating=[9, 2, 10])
    with pytest.warns(SaedbWarning, match=r"Replaced stored values: 1 in rating\.$"):
        store.annotate(write_file(tmp_path, "item,rating\n1,\n2,n/a\n3,10\n"), on="item")
    assert select_column(store, "rating") == ("BIGINT", [9, None, 10])
    store.annotate(write_file(tmp_path, "item,rating\n2,3.0\n"), on="item")
    assert select_column(store, "rating") == ("BIGINT", [9, 3, 10])
    sheet = write_file(tmp_path, "item,rating\n1,8\n3,superb\n")
    with pytest.raises(SaedbError, match="line 3: rating is stored as integer, but 'superb'"):
        store.annotate(sheet, on="item")
    with pytest.raises(SaedbError, match="row 1: rating is stored as integer"):
        store.annotate([{"item": 1, "rating": "superb"}], on="item")
    store.annotate(sheet, on="item", column_type={"rating": "text"})
    assert select_column(store, "rating") == ("VARCHAR", ["8", "3", "superb"])


def test_annotate_options_convert_new_columns_and_keys(tmp_path):
    store = create_store(tmp_path, day=[date(2026, 3, 9), date(2026, 4, 1)], score=["9.50", "NA"])
    sheet = write_file(tmp_path, "day;words;score\n09/03/2026;1.204;9,50\n01/04/2026;950;NA\n")
    store.annotate(
        sheet, on="day", decimal=",", date_format="%d/%m/%Y", column_type=["score=float"]
    )
    assert select_column(store, "words") == ("BIGINT", [1204, 950])
    assert select_column(store, "score") == ("DOUBLE", [9.5, None])


def test_import_labels_decimal_comma_and_label_column_are_read(tmp_path, run_cli):
    store = create_store(tmp_path, item=[1])
    sheet = write_file(tmp_path, "Feature;Short;score\n3;1e3;0,75\n1.204;NA;n/a\n4;Owls;high\n")
    assert "--label-column" in run_cli("import", "labels", store.path, sheet, fails=True)
    with pytest.warns(SaedbWarning, match="1 non-numeric score, such as 'high'"):
        store.import_labels(sheet, label_column="short")
    rows = store.sql("SELECT feature, label, score FROM labels ORDER BY feature").fetchall()
    assert rows == [(3, "1e3", 0.75), (4, "Owls", None), (1204, "NA", None)]


def test_import_labels_several_neuronpedia_layers_for_local_sae_raises(tmp_path):
    store = create_store(tmp_path, item=[1])
    rows = [
        {"modelId": "tiny", "layer": f"{layer}-res", "index": "3", "description": "Boats"}
        for layer in (0, 1, 2)
    ]
    with pytest.raises(SaedbError, match="tiny/0-res, tiny/1-res, tiny/2-res"):
        store.import_labels(rows, layer=1)
    assert store.import_labels(rows[1:2], layer=1) == 1


def test_append_decimal_ids_stay_exact(tmp_path):
    def build_array(scale, *texts):
        return pa.array(map(Decimal, texts), pa.decimal128(22, scale))

    store = create_store(
        tmp_path,
        id=build_array(0, "9007199254740993", "9007199254740992"),
        wide=build_array(0, "99999999999999999999", "1"),
        price=build_array(2, "9.50", "10.00"),
    )
    assert select_column(store, "id") == ("BIGINT", [9007199254740993, 9007199254740992])
    assert select_column(store, "wide") == ("VARCHAR", ["99999999999999999999", "1"])
    assert select_column(store, "price") == ("DOUBLE", [9.5, 10.0])


def test_query_text_column_as_number_names_cause(tmp_path):
    store = create_store(tmp_path, score=["9", "NA", "about 2"], topic=["a", "b", "c"])
    message = r"score is text: sentence 2 \(python, line 3\) has 'about 2'"
    for condition in ("topic <> 'z' AND score > 5", "score = 2", "score BETWEEN 1 AND 2.5"):
        with pytest.raises(SaedbError, match=message):
            store.features(where=condition)
        with pytest.raises(SaedbError, match=message):
            store.sql(f"FROM sentences WHERE {condition}").fetchall()
    with pytest.raises(SaedbError, match=message):
        store.confined().sql("SELECT avg(score) FROM sentences")
