"""Shows that a push after a small append sends only the new files, and compares it with peers.

The store has random activations, since only its files' number and sizes matter here. The Hub is the
mock on 127.0.0.1, which counts the bytes that it receives, and holds them in memory.
"""

import argparse
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import numpy as np
from huggingface_hub import HfApi
from scipy.sparse import csr_array

import saeml
from harness import print_header, print_row, time_call
from mock_services import HUB_URL, REPO_ID, serve_hub
from saeml_schema.format.manifest import read_manifest

WIDTH, L0, TEXT_LENGTH = 24_576, 64, 125
_TEXTS_PER_APPEND = 2_500  # 20 million activations


def append_random_texts(store, text_count, rng):
    token_count, stride = text_count * TEXT_LENGTH, WIDTH // L0
    indices = rng.integers(stride, size=(token_count, L0), dtype="i4") + np.arange(0, WIDTH, stride)
    arrays = rng.random(indices.size, "f4") + 0.1, indices.ravel(), np.arange(token_count + 1) * L0
    tokens = rng.integers(50_000, size=(text_count, TEXT_LENGTH)).astype(str).tolist()
    activations = csr_array(arrays, shape=(token_count, WIDTH))
    store.append(list(map(" ".join, tokens)), activations, tokens=tokens, sae="sae", layer=5)


def list_files(store):
    return set(read_manifest(store.path).list_files())


def benchmark_push(directory, millions):
    store, rng = saeml.create(directory / "store"), np.random.default_rng(0)
    text_count = round(millions * 1e6 / (L0 * TEXT_LENGTH))
    for start in range(0, text_count, _TEXTS_PER_APPEND):
        append_random_texts(store, min(_TEXTS_PER_APPEND, text_count - start), rng)
    print(store.headline)
    print_header("Push", "Destination", "New files", "Files sent", "MB sent", "Seconds")
    with serve_hub() as hub:
        old_files = set()
        for name in ("First", "After 10 more texts", "Unchanged"):
            if name.startswith("After"):
                append_random_texts(store, 10, rng)
            new_files, old_files = list_files(store) - old_files, list_files(store)
            for label, url in (("A directory", directory / "mirror"), ("The Hub", HUB_URL)):
                hub.uploaded_bytes = 0
                seconds, result = time_call(partial(store.push, url, say=lambda _: None))
                assert result.files_sent == len(new_files)
                assert result.bytes_sent == sum(file.size for file in new_files)
                assert saeml.open(url).top(7).rows() == store.top(7).rows()
                # The Hub's count includes the manifest, the catalog and the card.
                megabytes = (hub.uploaded_bytes if url == HUB_URL else result.bytes_sent) / 1e6
                row = len(new_files), result.files_sent, f"{megabytes:,.2f}", f"{seconds:.2f}"
                print_row(name, label, *row)

        append_random_texts(store, 10, rng)
        upload = partial(HfApi().upload_folder, repo_id=REPO_ID, repo_type="dataset")
        upload = partial(upload, folder_path=store.path, ignore_patterns=".staging/*")
        copy = partial(shutil.copytree, store.path, directory / "mirror", dirs_exist_ok=True)
        print_header("After 10 more texts, instead of a push", "Seconds")
        for name, send in (("shutil.copytree", copy), ("HfApi.upload_folder", upload)):
            print_row(name, f"{time_call(send)[0]:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=float, default=300, help="millions of activations")
    with tempfile.TemporaryDirectory() as temporary_directory:
        benchmark_push(Path(temporary_directory), parser.parse_args().millions)
