import warnings

import pandas as pd
import pytest

import saeml


def test_save_csv_reports_escaped_cell_count_and_lossless_formats(tmp_path):
    tokens = ["--", "=1+1", "-1", "word", None] * 1000
    result = saeml.Result.of(pd.DataFrame({"token": tokens, "=total": 1}))
    with pytest.warns(saeml.SaedbWarning, match=r"to 2,001 cells .* raw-csv, json or parquet"):
        result.save(tmp_path / "escaped.csv")
    assert list(pd.read_csv(tmp_path / "escaped.csv")["token"][:3]) == ["'--", "'=1+1", "-1"]
    with warnings.catch_warnings(action="error"):
        result.save(tmp_path / "raw.csv", "raw-csv")
        saeml.Result.of(pd.DataFrame({"token": ["-1", "word"]})).save(tmp_path / "plain.csv")
    assert list(pd.read_csv(tmp_path / "raw.csv")["token"][:2]) == ["--", "=1+1"]
