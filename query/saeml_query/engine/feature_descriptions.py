"""Describes features by their top tokens and examples, and groups near-duplicate features.

Descriptions come from a seeded sample of the sentences, so their cost does not grow with the store.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import regex
from scipy.sparse import csc_array

from saeml_query.engine.query_context import load_sql_templates
from saeml_query.engine.scan import ScanChunk, TokenRoleAssigner, scan_shards
from saeml_query.engine.selection import Selection
from saeml_query.engine.span_contexts import query_token_contexts
from saeml_query.engine.text_search import WORD_CHARACTER
from saeml_query.engine.token_activations import create_feature_panel, query_token_activations
from saeml_query.render.findings import FeatureDescription, FeatureKey, TopToken
from saeml_query.render.token_heatmap import HeatmapLine, TokenActivation, extract_context_runs
from saeml_schema.format.id_ranges import sort_unique
from saeml_schema.format.manifest_schema import Sae

format_sql = load_sql_templates(__file__)
MAX_DESCRIBED = 6  # per request
MIN_DUPLICATE_CORRELATION = 0.7  # of two features' maxima, over sentences
_MAX_CANDIDATES = 40  # per request
_MAX_SAMPLED_TOKENS, _MIN_SAMPLED_SENTENCES = 2_000_000, 50  # in all, and per request
_MAX_PEAKS, _MAX_TOP_TOKENS = 300, 7  # per feature
_CONTEXT_CHARS, _CONTEXT_TOKENS = 45, 120  # on either side of an example's peak
_MAX_AFFIX_CHARS = 16
_MIN_WORD_SHARE = 1 / 3  # of a token's activation, for one word to stand for the token
_WORD = rf"{WORD_CHARACTER}+(?:['’]{WORD_CHARACTER}+)?"
_WORD_START, _WORD_END = (regex.compile(text, regex.V1) for text in (_WORD, rf"{_WORD}\Z"))
_PEAK_COLUMNS = ["sentence", "position", "key_index", "value"]


class DescriptionRequest(NamedTuple):
    sentence_ids: np.ndarray  # the sentences from which tokens and examples are taken
    features: Sequence[FeatureKey]  # by descending importance


def describe_features(
    selection: Selection,
    requests: Sequence[DescriptionRequest],
    format_caption: Callable[[int], str] = "#{}".format,
) -> list[list[FeatureDescription]]:
    """Describe each request's first distinct features. `format_caption` takes a sentence ID."""
    candidates = [list(request.features[:_MAX_CANDIDATES]) for request in requests]
    if not (keys := sorted({key for features in candidates for key in features})):
        return [[] for _ in requests]
    saes = {key.sae: selection.context.manifest.saes[key.sae] for key in keys}
    samples = [
        _sample_sentences(selection, saes[keys[0].sae], request.sentence_ids, len(requests))
        for request in requests
    ]
    ids = sort_unique(*samples)
    peaks = pd.concat([_read_peaks(selection, sae, ids, keys) for sae in saes.values()])
    peaks = peaks.sort_values(["value", "sentence"], ascending=[False, True])
    is_duplicate = _correlate_peaks(peaks, ids, len(keys)) >= MIN_DUPLICATE_CORRELATION
    duplicate_pairs = {(keys[first], keys[second]) for first, second in np.argwhere(is_duplicate)}
    peaks_by_key = {keys[index]: rows for index, rows in peaks.groupby("key_index")}
    descriptions: list[list[tuple[FeatureDescription, pd.DataFrame]]] = []
    for features, sample in zip(candidates, samples, strict=True):
        descriptions.append([])
        for key, duplicates in _group_near_duplicates(features, duplicate_pairs).items():
            rows = peaks_by_key.get(key, peaks[:0])
            panel = create_feature_panel(selection.context, saes[key.sae], key.feature)
            description = FeatureDescription(panel, [], duplicates)
            descriptions[-1].append((description, rows[rows["sentence"].isin(sample)]))
    for sae in saes.values():
        pairs = [pair for group in descriptions for pair in group if pair[0].key.sae == sae.name]
        if pairs := [(description, rows) for description, rows in pairs if len(rows)]:
            with selection.context.open_temp_scope():
                _add_top_tokens(selection, sae, pairs)
                _add_examples(selection, sae, pairs, format_caption)
    return [[description for description, _ in group] for group in descriptions]


def _sample_sentences(
    selection: Selection, sae: Sae, ids: np.ndarray, request_count: int
) -> np.ndarray:
    shards = selection.context.manifest.get_shards(sae.name)
    size = _MAX_SAMPLED_TOKENS * shards.n_sentences // max(shards.n_tokens * request_count, 1)
    return np.random.default_rng(0).permutation(ids)[: max(size, _MIN_SAMPLED_SENTENCES)]


def _read_peaks(
    selection: Selection, sae: Sae, sorted_ids: np.ndarray, keys: list[FeatureKey]
) -> pd.DataFrame:
    """Return (sentence, key_index, position, value) of each positive maximum in a sentence."""
    key_indices = np.full(sae.width, -1, np.int32)
    for index, key in enumerate(keys):
        if key.sae == sae.name:
            key_indices[key.feature] = index
    is_requested = key_indices >= 0

    def find_peaks(chunk: ScanChunk) -> pd.DataFrame:
        block = chunk.block
        entries = np.flatnonzero(is_requested.take(block.indices))
        rows = np.searchsorted(block.indptr, entries, side="right") - 1
        sentences, positions = (column[rows] for column in block.compute_row_keys())
        table = pd.DataFrame({"sentence": sentences, "position": positions})
        table["key_index"], table["value"] = (
            key_indices[block.indices[entries]],
            block.data[entries],
        )
        is_selected = chunk.token_roles[rows].astype(bool) & np.isin(sentences, chunk.sentence_ids)
        table = table[is_selected & (table["value"] > 0)]
        return table.loc[table.groupby(["sentence", "key_index"])["value"].idxmax()]

    ids, roles = selection.filter_ingested(sae, sorted_ids), TokenRoleAssigner(selection.tokens)
    tables = list(scan_shards(selection.context.snapshot, sae, ids, roles, find_peaks))
    return pd.concat(tables or [pd.DataFrame(np.empty((0, 4), int), columns=_PEAK_COLUMNS)])


def _correlate_peaks(peaks: pd.DataFrame, sorted_ids: np.ndarray, key_count: int) -> np.ndarray:
    indices = np.searchsorted(sorted_ids, peaks["sentence"]), peaks["key_index"]
    maxima = csc_array((peaks["value"], indices), (len(sorted_ids), key_count), np.float64)
    sums = maxima.sum(axis=0)
    covariances = (maxima.T @ maxima).toarray() - np.outer(sums, sums) / len(sorted_ids)
    with np.errstate(all="ignore"):  # a constant feature has NaN, and so no near-duplicate
        norms = np.sqrt(covariances.diagonal())
        return np.asarray(covariances / np.outer(norms, norms))


def _group_near_duplicates(
    features: list[FeatureKey], duplicate_pairs: set[tuple[FeatureKey, FeatureKey]]
) -> dict[FeatureKey, list[FeatureKey]]:
    """Map each of the first distinct features to the later features that duplicate it."""
    groups: dict[FeatureKey, list[FeatureKey]] = {}
    for key in features:
        if original := next((other for other in groups if (key, other) in duplicate_pairs), None):
            groups[original].append(key)
        elif len(groups) < MAX_DESCRIBED:
            groups[key] = []
    return groups


def _add_top_tokens(
    selection: Selection, sae: Sae, pairs: list[tuple[FeatureDescription, pd.DataFrame]]
) -> None:
    """Rank the tokens at each feature's peaks, which are sorted by value, by total activation."""
    context, samples = selection.context, []
    for index, (_, peaks) in enumerate(pairs):
        samples.append(peaks[:: -(-len(peaks) // _MAX_PEAKS)].assign(key_index=index))
    table = pd.concat(samples)
    name = context.register_arrays("peaks", dict(table.items()), "each feature's peaks")
    contexts = query_token_contexts(context, sae, f"FROM {name}", _MAX_AFFIX_CHARS)
    totals: list[defaultdict[str, Counter[TopToken]]] = [defaultdict(Counter) for _ in pairs]
    for index, *texts, value in context.execute(
        format_sql("peak_tokens", contexts=contexts)
    ).fetchall():
        token = _attach_word(*texts)
        totals[index][token.token.lower()][token] += value
    for (description, _), by_token in zip(pairs, totals, strict=True):
        by_word: dict[str, TopToken] = {}
        for words in sorted(by_token.values(), key=Counter.total, reverse=True):
            ((token, total),) = words.most_common(1)
            is_contraction = token.prefix.endswith(("'", "’"))  # "don't" is clearer than "-t"
            is_affix = total < _MIN_WORD_SHARE * words.total() and not is_contraction
            by_word.setdefault(token.word.lower(), token._replace(is_affix=is_affix))
        description.top_tokens.extend(list(by_word.values())[:_MAX_TOP_TOKENS])


def _attach_word(before: str, peak: str, after: str, token: str) -> TopToken:
    """Complete the word around `peak`, the token's text. A special token may have no text."""
    if not (text := peak.strip()):
        return TopToken("", token.strip() or ascii(token), "")
    prefix, suffix = _WORD_END.search(before + peak[0]), _WORD_START.match(peak[-1] + after)
    return TopToken(prefix[0][:-1] if prefix else "", text, suffix[0][1:] if suffix else "")


def _add_examples(
    selection: Selection,
    sae: Sae,
    pairs: list[tuple[FeatureDescription, pd.DataFrame]],
    format_caption: Callable[[int], str],
) -> None:
    """Add each feature's two strongest examples and its median one. Duplicates have one value."""
    context, samples = selection.context, []
    for description, peaks in pairs:
        peaks = peaks.drop_duplicates(["position", "value"])
        rows = sorted({0, min(1, len(peaks) - 1), min(max(len(peaks) // 2, 2), len(peaks) - 1)})
        samples.append(peaks.iloc[rows].assign(feature=description.key.feature))
    table = pd.concat(samples).drop_duplicates(["sentence", "feature"])
    ids, features = (sort_unique(table[name].to_numpy()) for name in ("sentence", "feature"))
    sql = format_sql(
        "example_tokens",
        examples=context.register_arrays("examples", dict(table.items()), "the chosen peaks"),
        values=query_token_activations(selection, sae, ids, features.tolist()),
        radius=_CONTEXT_TOKENS,
    )
    tokens: dict[tuple[int, int], list[TokenActivation]] = {}
    for sentence, feature, *token in context.execute(sql).fetchall():
        tokens.setdefault((sentence, feature), []).append(TokenActivation(*token))
    texts = dict(
        context.execute(f"SELECT sentence, text FROM {context.select_texts(ids)}").fetchall()
    )
    for (description, _), sample in zip(pairs, samples, strict=True):
        for sentence, position, feature in sample[["sentence", "position", "feature"]].to_numpy():
            runs = extract_context_runs(
                texts[sentence], tokens[sentence, feature], position, _CONTEXT_CHARS
            )
            description.panel.lines.append(HeatmapLine(format_caption(int(sentence)), runs))
