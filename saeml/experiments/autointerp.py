"""Autointerp: sample a feature's examples, have an LLM label them, and score the label."""

import re
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from itertools import cycle, islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from saeml.api.queries import StoreReader
from saeml.experiments.chat_client import ChatClient, NoReplyError, RefusalError
from saeml.experiments.sentence_filters import wrap_condition
from saeml_query.engine.span_contexts import split_context
from saeml_schema.errors import SaedbError, warn
from saeml_schema.format.id_ranges import intersect_ids, subtract_ids
from saeml_schema.format.lineage import build_evidence

if TYPE_CHECKING:
    from scipy.sparse import csc_array

_TOP_COUNT, _SAMPLED_COUNT = 5, 5  # max-activating and random examples in the labeling prompt
_HELD_OUT_COUNT = 10  # examples of each class, active and inactive, in the detection prompt
_MIN_EXAMPLES_PER_CLASS = 2  # required for a detection score
_NEGATIVE_POOL_SIZE = 1000  # sentences to search for non-activating examples
_MAX_LABEL_CHARS = 200
_MAX_INITIAL_FAILURES = 8  # without one label, after which the server's settings must be wrong
_REFUSAL = re.compile(r"\bI(?: can(?:no|['’])t|(?:['’]m| am) unable to) (?:help|assist|comply)")
_NONE = re.compile(r"\bnone\b", re.IGNORECASE)
_NUMBER_OR_RANGE = re.compile(r"(?<!\d)(\d{1,3})(?:(?: ?[-–] ?| to | through )(\d{1,3}))?(?!\d)")
_LABEL_PREFIX = re.compile(r"^[ *]*label\**:", re.IGNORECASE | re.MULTILINE)
_LABEL_PROMPT = """\
A feature of a language model is active in each excerpt below, most strongly on the part between \
<< and >>.

{excerpts}

What do the marked parts, in their contexts, have in common? Reply with only a label of at most \
ten words."""
_DETECTION_PROMPT = """\
A feature of a language model responds to: {label}

{excerpts}

In which of these excerpts would the feature be active? Reply with only their numbers, separated \
by commas, or with the word none."""


class FeatureExamples(NamedTuple):
    sae: str
    feature: int
    labeling: list[str]  # with the max-activating token between << and >>
    detection: list[tuple[str, bool]]  # shuffled (unmarked text, is_active) pairs
    labeling_ids: list[int]  # the sentences that `labeling` quotes
    evidence: str  # their digests, so that deleting one of them deletes the label


class _Excerpt(NamedTuple):
    sentence_id: int
    marked_text: str
    whole_text: str
    start: int  # the excerpt's character offsets in `whole_text`
    stop: int


class ExampleSampler:
    def __init__(self, store: StoreReader, where: str | None, seed: int) -> None:
        self._store, self._where, self._seed = store, where, seed
        self._pool: tuple[str, list[str], csc_array] | None = None  # SAE name, texts, activations

    def sample_examples(self, sae: str, feature: int) -> FeatureExamples:
        """Sample disjoint example sets. `detection` is empty if either class is too small."""
        rng = np.random.default_rng([self._seed, feature])
        query_top = partial(self._store.top, feature, sae=sae, where=self._where, seed=self._seed)
        sample_size = _TOP_COUNT + _SAMPLED_COUNT + _HELD_OUT_COUNT
        rows = [*query_top(limit=_TOP_COUNT), *query_top(limit=sample_size, quantiles=1)]
        positions = [(row["sentence"], row["position"]) for row in rows]
        excerpts = self._read_excerpts(sae, positions)
        texts = list(excerpts)
        top_texts, other_texts = texts[:_TOP_COUNT], texts[_TOP_COUNT:]
        other_texts = [other_texts[index] for index in rng.permutation(len(other_texts))]
        sampled_count = min(_SAMPLED_COUNT, len(other_texts) // 3)  # holds out at least two thirds
        shown = [excerpts[text] for text in top_texts + other_texts[:sampled_count]]

        positives = other_texts[sampled_count:][:_HELD_OUT_COUNT]
        negatives = self._sample_inactive(sae, feature, [excerpts[text] for text in positives], rng)
        negatives = [text for text in negatives if text not in texts]
        detection = [(text, True) for text in positives] + [(text, False) for text in negatives]
        if min(len(positives), len(negatives)) < _MIN_EXAMPLES_PER_CLASS:
            detection = []
        return FeatureExamples(
            sae,
            feature,
            labeling=[excerpt.marked_text for excerpt in shown],
            detection=[detection[index] for index in rng.permutation(len(detection))],
            labeling_ids=[excerpt.sentence_id for excerpt in shown],
            evidence=build_evidence(excerpt.whole_text for excerpt in shown),
        )

    def _read_excerpts(self, sae: str, positions: list[tuple[int, int]]) -> dict[str, _Excerpt]:
        """Return the excerpt around each (sentence ID, position), by its unmarked text."""
        where = f"sentence IN ({', '.join(str(sentence_id) for sentence_id, _ in positions)})"
        tokens = f"(FROM tokens WHERE {where} AND model = (SELECT model FROM saes WHERE sae = $1))"
        sql = f"""
            SELECT sentence, position, token, start, stop FROM {tokens}
            WHERE (sentence, position) IN ({", ".join(map(str, positions))})"""
        spans = {row[:2]: row[2:] for row in self._store.sql(sql, [sae]).fetchall()}
        texts_sql = f"SELECT sentence, text FROM sentences WHERE {where}"
        whole_texts, excerpts = dict(self._store.sql(texts_sql).fetchall()), {}
        for sentence_id, position in positions:
            whole_text, (token, start, stop) = (
                whole_texts[sentence_id],
                spans[sentence_id, position],
            )
            before, peak, after = split_context(whole_text, start, stop)
            token, offsets = peak or token or "", (start - len(before), stop + len(after))
            marked_text = _normalize_spaces(f"{before}<<{token}>>{after}")
            excerpt = _Excerpt(sentence_id, marked_text, whole_text, *offsets)
            excerpts[_normalize_spaces(before + token + after)] = excerpt
        return excerpts

    def _sample_inactive(
        self, sae: str, feature: int, positives: list[_Excerpt], rng: np.random.Generator
    ) -> list[str]:
        """Sample excerpts of sentences without `feature`, each matched to one of `positives`.

        Active sentences tend to be longer, so an explainer could score by length alone. A match is
        the unused text nearest in length, cut to the positive's length at its relative offset.
        """
        if not self._pool or self._pool[0] != sae:
            self._pool = sae, *self._read_pool(sae)
        _, texts, activations = self._pool
        inactive = subtract_ids(np.arange(len(texts)), activations[:, [feature]].nonzero()[0])
        candidates = list(dict.fromkeys(texts[index] for index in rng.permutation(inactive)))
        lengths, excerpts = np.array(list(map(len, candidates)), float), []
        for positive in islice(cycle(positives), min(len(candidates), _HELD_OUT_COUNT)):
            text_length, length = len(positive.whole_text), positive.stop - positive.start
            index = np.abs(lengths - text_length).argmin()
            text, lengths[index] = candidates[index], np.inf
            if length < text_length:
                start = positive.start * max(len(text) - length, 0) // (text_length - length)
                text = text[start : start + length]
            excerpts.append(_normalize_spaces(text))
        return list(dict.fromkeys(excerpts))

    def _read_pool(self, sae: str) -> tuple[list[str], "csc_array"]:
        store, rng = self._store, np.random.default_rng(self._seed)
        ids = store.read_snapshot(lambda snapshot: snapshot.manifest.get_shards(sae).get_ids())
        if self._where:
            sql = f"SELECT sentence FROM sentences WHERE {wrap_condition(self._where)}"
            ids = intersect_ids(ids, store.sql(sql).numpy()["sentence"])
        ids = rng.choice(ids, min(len(ids), _NEGATIVE_POOL_SIZE), replace=False)
        where = f"sentence IN ({', '.join(map(str, ids))})"
        activations, keys = store.matrix(sae=sae, where=where, pool="any", threshold=0)
        texts = dict(store.sql(f"SELECT sentence, text FROM sentences WHERE {where}").fetchall())
        return [texts[sentence_id] for sentence_id in keys["sentence"]], activations.tocsc()


def label_features(
    client: ChatClient,
    examples: Iterator[FeatureExamples],
    unscored_labels: Mapping[tuple[str, int], str],
    concurrency: int,
) -> Generator[dict[str, Any], None, None]:
    """Yield `labels` rows as they complete. On an error, drain the in-flight requests first.

    A feature in `unscored_labels` keeps that label, and is only scored.
    """
    pool, pending = ThreadPoolExecutor(concurrency), set[Future[dict[str, Any]]]()
    errors, label_count = list[BaseException](), 0
    label_failures, score_failures = list[BaseException](), list[BaseException]()

    def label_feature(examples: FeatureExamples) -> dict[str, Any]:
        label = unscored_labels.get(examples[:2]) or _request_label(client, examples)
        row: dict[str, Any] = {"sae": examples.sae, "feature": examples.feature, "label": label}
        if examples[:2] not in unscored_labels:
            row |= {"evidence": examples.evidence, "labeling_ids": examples.labeling_ids}
        try:
            return row | {"score": _request_score(client, examples, label)}
        except NoReplyError as error:
            score_failures.append(error)
            return row

    try:
        while True:
            # A resumed run starts with the features that were refused, so those do not count.
            should_stop = errors or (
                not label_count
                and sum(not isinstance(failure, RefusalError) for failure in label_failures)
                >= _MAX_INITIAL_FAILURES
            )
            batch = islice(examples, 0 if should_stop else concurrency - len(pending))
            pending |= {pool.submit(label_feature, feature) for feature in batch}
            if not pending:
                break
            done, pending = wait(pending, return_when=FIRST_COMPLETED)
            for future in done:
                if error := future.exception():
                    (label_failures if isinstance(error, NoReplyError) else errors).append(error)
                else:
                    label_count += 1
                    yield future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    if errors:
        raise errors[0]
    if label_failures and not label_count:
        raise SaedbError(f"{client.host} returned no label: {label_failures[0]}")
    for noun, failures in (("label", label_failures), ("score", score_failures)):
        if failures:
            warn(
                f"Features that got no {noun}: {len(failures):,}. Repeating the call retries them. "
                f"First error: {failures[0]}"
            )


def _request_label(client: ChatClient, examples: FeatureExamples) -> str:
    prompt = _LABEL_PROMPT.format(excerpts=_format_numbered_list(examples.labeling))
    if not (label := _parse_label(client.request_reply(prompt))):
        raise NoReplyError("the reply had no label.")
    if _REFUSAL.search(label):
        raise RefusalError("the model refused.")
    return label


def _request_score(client: ChatClient, examples: FeatureExamples, label: str) -> float | None:
    if not examples.detection:
        return None
    texts, targets = zip(*examples.detection, strict=True)
    prompt = _DETECTION_PROMPT.format(label=label, excerpts=_format_numbered_list(texts))
    reply = client.request_reply(prompt)
    if not (_NUMBER_OR_RANGE.search(reply) or _NONE.search(reply)):
        raise NoReplyError("the reply had neither numbers nor the word none.")
    return _compute_detection_score(reply, targets)


def _parse_label(reply: str) -> str:
    """Return the first line of `reply` that is not a preamble such as "Here is a label:"."""
    lines = [line.strip(' \t"“”*') for line in _LABEL_PREFIX.sub("", reply).splitlines()]
    lines = [line for line in lines if line]
    candidates = [line for line in lines if not line.endswith(":")] or lines or [""]
    return candidates[0][:_MAX_LABEL_CHARS]


def _normalize_spaces(text: str) -> str:
    return " ".join(text.split())


def _format_numbered_list(texts: Iterable[str]) -> str:
    return "\n".join(f"{number}. {text}" for number, text in enumerate(texts, 1))


def _compute_detection_score(reply: str, targets: tuple[bool, ...]) -> float:
    """Return the balanced accuracy of the excerpt numbers that `reply` predicts to be active."""
    predictions = set[int]()
    for first, last in _NUMBER_OR_RANGE.findall(reply):
        predictions.update(range(int(first), int(last or first) + 1))
    hit_counts = Counter(
        target for number, target in enumerate(targets, 1) if (number in predictions) == target
    )
    return (hit_counts[True] / targets.count(True) + hit_counts[False] / targets.count(False)) / 2
