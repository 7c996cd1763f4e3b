"""The baseline for queries: NumPy and SciPy over memory-mapped files in Delphi's layout."""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from scipy.sparse import csr_array

TEXT_LENGTH = 128
_SPLIT_COUNT = 5
_SAFETENSORS_DTYPES = {"U16": np.uint16, "U32": np.uint32, "F16": np.float16}


def write_delphi_files(directory, matrix):
    """Save `matrix` as Delphi does: one file per feature range, each sorted by text."""
    directory.mkdir(parents=True)
    dtype = np.uint16 if matrix.shape[0] < TEXT_LENGTH * 2**16 else np.uint32
    for start, stop in pairwise(np.linspace(0, matrix.shape[1], _SPLIT_COUNT + 1).astype(int)):
        split = matrix[:, start:stop].tocoo()
        columns = *np.divmod(split.row, TEXT_LENGTH), split.col
        locations = np.stack([column.astype(dtype) for column in columns], axis=1)
        tensors = {"locations": locations, "activations": split.data.astype(np.float16)}
        save_file(tensors, directory / f"{start}_{stop - 1}.safetensors")


def _map_safetensors(path):
    data = np.memmap(path, np.uint8, "r")
    header_stop = 8 + int(data[:8].view(np.uint64)[0])  # the JSON header follows its uint64 size
    return {
        name: np.asarray(data[header_stop:][slice(*info["data_offsets"])])
        .view(_SAFETENSORS_DTYPES[info["dtype"]])
        .reshape(info["shape"])
        for name, info in json.loads(bytes(data[8:header_stop])).items()
    }


class NumpyBaseline:
    def __init__(self, directory, text_count, width):
        self.text_count, self.width = text_count, width
        paths = Path(directory).iterdir()
        self.splits = sorted((*map(int, path.stem.split("_")), path) for path in paths)

    def iter_splits(self, feature=None):
        """Yield `(first_feature, width, texts, positions, features, values)` for each file."""
        for first, last, path in self.splits:
            if feature is None or first <= feature <= last:
                tensors = _map_safetensors(path)
                yield first, last + 1 - first, *tensors["locations"].T, tensors["activations"]

    def count_sentence_activations(self, sentence_id):
        splits = self.iter_splits()
        return sum(len(values[texts == sentence_id]) for _, _, texts, _, _, values in splits)

    def find_top_examples(self, feature):
        ((first_feature, _, texts, _, features, values),) = self.iter_splits(feature)
        indices = np.flatnonzero(features == feature - first_feature)
        maxima = np.zeros(self.text_count, np.float32)
        np.maximum.at(maxima, texts[indices], values[indices].astype(np.float32))
        return np.argsort(-maxima, kind="stable")[:20]

    def compute_statistics(self):
        """Return three rows: each feature's token count, sum and maximum."""
        statistics = []
        for _, width, _, _, features, values in self.iter_splits():
            values, maxima = values.astype(np.float32), np.zeros(width, np.float32)
            np.maximum.at(maxima, features, values)
            counts = np.bincount(features, minlength=width)
            statistics.append([counts, np.bincount(features, values, width), maxima])
        return np.hstack(statistics)

    def _sum_by_text(self, width, texts, features, values):
        return csr_array((values, (texts, features)), shape=(self.text_count, width))

    def compute_focus(self, segment_mask):
        """Return each feature's mean fraction of activations at the positions in `segment_mask`."""
        ratios = []
        for _, width, texts, positions, features, _ in self.iter_splits():
            # One pass for both counts: all tokens in the low 16 bits, the segment's in the high 16.
            increments = 1 + (segment_mask.astype(np.int32) << 16)[positions]
            counts = self._sum_by_text(width, texts, features, increments)
            sums = np.bincount(counts.indices, (counts.data >> 16) / (counts.data & 0xFFFF), width)
            ratios.append(sums / np.maximum(np.bincount(counts.indices, minlength=width), 1))
        return np.concatenate(ratios)

    def _iter_side_matrices(self):
        """Yield boolean text-by-feature matrices of the even (left) and odd (right) texts."""
        for _, width, texts, _, features, values in self.iter_splits():
            mask = values.astype(np.float32) > 0.1  # saedb's default threshold
            is_active = self._sum_by_text(
                width, texts[mask], features[mask], np.ones(mask.sum(), bool)
            )
            yield is_active[0::2], is_active[1::2]

    def compute_diff(self):
        """Return the difference in firing rates, without a significance test."""
        sides = self._iter_side_matrices()
        differences = [(left.sum(0) - right.sum(0)) / left.shape[0] for left, right in sides]
        return np.concatenate(differences)

    def compute_jaccard(self):
        """Return the mean Jaccard index, without a confidence interval or a baseline."""
        intersections = set_sizes = 0
        for left, right in self._iter_side_matrices():
            intersections = intersections + np.diff(left.multiply(right).indptr)
            set_sizes = set_sizes + np.diff(left.indptr) + np.diff(right.indptr)
        return (intersections / (set_sizes - intersections)).mean()
