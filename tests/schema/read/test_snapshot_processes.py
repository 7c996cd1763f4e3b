"""Tests of using a store's snapshot from other processes: pickling, fork and spawn."""

import multiprocessing
import pickle
import subprocess
import sys

import pytest

import saeml

_POOL_SCRIPT = """
import gc, multiprocessing, sys, saeml
global_store = saeml.open(sys.argv[1])

def count_results(pickled_store=None):
    gc.collect()
    store = pickled_store or global_store
    return len(store.refresh().top(9)) + store.sentence(3, layer=1).nnz

if __name__ == "__main__":
    open_result, expected = global_store.features(where="item > 1"), count_results()
    for start_method in sys.argv[2:]:
        with multiprocessing.get_context(start_method).Pool(1) as pool:
            assert pool.map(count_results, [None, global_store]) == [expected] * 2
    assert len(open_result)
"""


def test_unpickle_after_later_commit_reads_original_commit(store_copy):
    data = pickle.dumps(store_copy)
    saeml.open(store_copy.path).append(["new"], [[[1]]], sae="other")
    assert len(pickle.loads(data).sql("FROM sentences")) == 48


def test_query_in_child_process_after_parent_query_matches_parent(reference_store, tmp_path):
    (script := tmp_path / "run_pool.py").write_text(_POOL_SCRIPT)
    start_methods = {"fork", "spawn"} & set(multiprocessing.get_all_start_methods())
    command = [sys.executable, script, reference_store.store.path, *start_methods]
    subprocess.run(command, check=True, timeout=120)


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_query_in_data_loader_worker_matches_parent(reference_store):
    from torch.utils.data import DataLoader

    def count_tokens(sentence_ids):
        sql = "FROM tokens WHERE sentence = ?"
        return [len(reference_store.store.sql(sql, [sentence_id])) for sentence_id in sentence_ids]

    expected = count_tokens(range(4))
    loader = DataLoader(range(4), 4, num_workers=1, collate_fn=count_tokens, timeout=60)
    assert list(loader) == [expected]
