"""Seeded random stores, with a dense in-memory copy of their activations to test against."""

from dataclasses import dataclass
from unittest.mock import patch

import numpy as np

import saeml

WIDTH = 40
ALWAYS_ACTIVE_FEATURE, DEAD_FEATURE, SPECIAL_ONLY_FEATURE = 0, 1, 2
CONTINUOUS_FEATURE, NEGATIVE_FEATURE, INSTRUCTION_FEATURE = 3, 4, 5


@dataclass
class ReferenceStore:
    store: saeml.Store
    rows: list  # the column values of each sentence
    segments: list  # for each sentence, the segment of each token
    activations: dict  # by layer: a [tokens, width] array for each sentence

    def find_ids(self, **filters):
        return [index for index, row in enumerate(self.rows) if filters.items() <= row.items()]

    def get_token_activations(self, sentence_id, layer=1, segments=None):
        """Return the activations on the tokens of `segments`, or on all non-special tokens."""
        names = self.segments[sentence_id]
        mask = np.isin(names, segments) if segments else names != "special"
        return self.activations[layer][sentence_id][mask]

    def pool_activations(self, sentence_id, pool, threshold=0.1, layer=1, segments=None):
        tokens = self.get_token_activations(sentence_id, layer, segments)
        if not len(tokens):
            return np.zeros(WIDTH, np.float32)
        pooled = {"last": tokens[-1], "any": tokens.max(0), "mean": tokens.mean(0, np.float64)}
        values = pooled[pool].astype(np.float32)
        return np.where(values > np.float32(threshold), values, 0)


def build_sentence(words, segments):
    """Return a row and its tokens: BOS, one token for each word, and EOS."""
    text, spans = "", []
    for word, segment in zip(words, segments, strict=True):
        if segment != "text":
            spans.append(
                {"segment": str(segment), "start": len(text), "stop": len(text) + len(word)}
            )
        text += word + " "
    tokens = [{"token": "<bos>", "special": True}, *words, {"token": "<eos>", "special": True}]
    return {"text": text.strip(), "segments": spans}, tokens


def create_random_store(path, seed=0, item_count=24, append_count=4):
    """Create SAEs L1 and L2, with one Latn and one Cyrl sentence for each item.

    Items 0 and 1 have language "xx" and no spans. Item 3 has no non-special activations.
    """
    rng = np.random.default_rng(seed)
    rows, tokens, segments, values = [], [], [], {1: [], 2: []}
    for index in rng.permutation(2 * item_count).tolist():
        item, script = index // 2, ("Latn", "Cyrl")[index % 2]
        word_count = int(rng.integers(1, 9))
        language = "xx" if item < 2 else ("en", "sr")[item % 2]
        names = rng.choice(
            ["text"] if language == "xx" else ["instruction", "heading", "text"], word_count
        )
        words = [f"w{word_id}" for word_id in rng.integers(20, size=word_count)]
        row, sentence_tokens = build_sentence(words, names)
        rows.append(row | {"item": item, "script": script, "language": language})
        tokens.append(sentence_tokens)
        segments.append(np.array(["special", *names, "special"]))
        for matrices in values.values():
            matrix = rng.choice([0.05, 0.1, 0.5, 1, 2.5, 7], (word_count + 2, WIDTH))
            matrix = matrix * (rng.random(matrix.shape) < 0.2)
            matrix[:, [ALWAYS_ACTIVE_FEATURE, DEAD_FEATURE, SPECIAL_ONLY_FEATURE]] = 1, 0, 0
            matrix[:, CONTINUOUS_FEATURE] *= rng.random(word_count + 2)
            matrix[:, NEGATIVE_FEATURE] *= -1
            matrix[:, INSTRUCTION_FEATURE] = segments[-1] == "instruction"
            matrix[(rng.random(word_count + 2) < 0.15) | (item == 3)] = 0
            matrix[-1, SPECIAL_ONLY_FEATURE] = 1000
            matrices.append(matrix.astype(np.float32))
    store = saeml.create(path)
    # The layers have different batch boundaries, so that shards and token parts are not aligned.
    for layer, batch_count in ((1, append_count), (2, append_count - 1)):
        for ids in np.array_split(np.arange(len(rows)), batch_count):
            batch = [[column[index] for index in ids] for column in (rows, values[layer], tokens)]
            store.append(*batch[:2], tokens=batch[2], sae=f"L{layer}", layer=layer, lossless=True)
    return ReferenceStore(store, rows, segments, values)


def dump_store(store):
    """Return a store's logical contents, independent of its file layout and sentence IDs."""
    store = saeml.open(getattr(store, "path", store))
    keys = "SELECT sentence, source, line, text FROM sentences"
    result = {
        name: store.sql(
            f"SELECT * EXCLUDE (sentence) FROM ({keys}) JOIN {name} USING (sentence) ORDER BY ALL"
        ).fetchall()
        for name in ("segments", "tokens", "activations")
    }
    result["sentences"] = store.sql(
        "SELECT * EXCLUDE (sentence) FROM sentences ORDER BY ALL"
    ).fetchall()
    result["labels"] = store.sql("FROM labels ORDER BY ALL").fetchall()
    result["statistics"] = store.sql(
        "SELECT * REPLACE (round(mean, 6) AS mean) FROM feature_stats ORDER BY ALL"
    ).fetchall()
    for (name,) in store.sql("SELECT sae FROM saes ORDER BY sae").fetchall():
        result[name] = sorted(
            map(tuple, store.matrix(sae=name, special=True).values.toarray().tolist())
        )
    return result


def create_large_store(path, sentence_count=600, width=2000):
    """Create one shard of about a million activations, with a summary and block checksums."""
    from scipy.sparse import random_array

    positions = range(30)
    shape = len(positions) * sentence_count, width
    values = random_array(shape, density=0.03, format="csr", rng=0, dtype="f4")
    texts = [" ".join(f"w{row}.{index}" for index in positions) for row in range(sentence_count)]
    store = saeml.create(path)
    with patch("saeml_schema.write.summary_builder.MIN_SUMMARY_ACTIVATIONS", 1):
        store.append(texts, values, tokens=[text.split() for text in texts], sae="s", layer=0)
    return store
