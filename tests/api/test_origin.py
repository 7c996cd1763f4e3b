"""`Result.origin` records the call that a saved feature set is attributed to."""

import saeml


def test_match_by_layer_records_sae_names(reference_store):
    origin = reference_store.store.match(1, 2, limit=1).origin
    assert origin.call == "store.match(sae='L1', other='L2', limit=1)"


def test_info_of_empty_store_records_no_measure(tmp_path):
    assert saeml.create(tmp_path / "store").info().origin.measure is None
