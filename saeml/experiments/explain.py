"""`explain`: label features with a language model (autointerp), and score the labels."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

from saeml.api.docstrings import document_common_parameters
from saeml.api.queries import PathLike, StoreReader
from saeml_query.arguments import parse_integer
from saeml_schema.errors import SaedbError, format_list, option, require_extra, warn

if TYPE_CHECKING:
    from saeml_query.render.result import Result
    from saeml_schema.write.transaction import Transaction

_DEFAULT_LIMIT = 100
_MAX_DEFAULT_DENSITY = 0.1  # denser features are too unspecific to label
_COMMIT_INTERVAL_SECONDS = 5


def _print_to_stderr(message: str) -> None:
    print(message, file=sys.stderr)


@document_common_parameters
def explain(
    store: PathLike | StoreReader,
    *,
    url: str,
    explainer: str,
    only: str | Sequence[str] | None = None,
    without: str | Sequence[str] | None = None,
    feature: int | Sequence[int] | None = None,
    sae: str | Sequence[str] | None = None,
    layer: int | Sequence[int] | None = None,
    where: str | None = None,
    limit: int | None = None,
    again: bool = False,
    dry_run: bool = False,
    save: bool = True,
    concurrency: int = 8,
    retries: int = 4,
    timeout: float = 120.0,
    new_tokens: int | None = None,
    key_variable: str | None = None,
    seed: int = 0,
    progress: bool | None = None,
    say: Callable[[str], object] = _print_to_stderr,
) -> "Result":
    """Label features from their activating examples with a language model (autointerp).

    This sends excerpts of the store's texts to the server at `url`. Each label gets a detection
    score: the model's balanced accuracy at separating held-out active from inactive texts, given
    only the label. Chance is 0.5. Labels are saved as they arrive, with the source model:EXPLAINER.
    Features that already have one are skipped, so an interrupted run resumes. A refused, empty or
    truncated reply gives no label or no score, and the next run retries it.

    Args:
        store: The store whose features are labelled.
        url: Base URL of an OpenAI-compatible server, such as http://127.0.0.1:8000/v1.
        explainer: The model's name on the server.
        only: Label the features of this saved set.
        feature: Label this feature.
        where: Use, and send, only the sentences that satisfy this SQL condition.
        limit: Label this many of each SAE's most frequently active features; 0 for all. Default:
            100, or all that `only` or `feature` selects. Without those, features that are active
            on over a tenth of the tokens are skipped.
        again: Replace this explainer's existing labels.
        dry_run: Report the number of requests without sending any.
        save: Store the labels. Otherwise they are only returned, so the store may be read-only.
        concurrency: Maximum number of concurrent requests.
        retries: Number of retries after a transient failure, such as a rate limit.
        timeout: Request timeout in seconds.
        new_tokens: Maximum number of tokens in a reply. Default: set by the server.
        key_variable: Environment variable that contains the API key, if the server needs one.
            Default: OPENAI_API_KEY, for OpenAI's server only.
        seed: Random seed for sampling examples.
        say: Callback that receives the message with the request count. Default: print to stderr.

    Example:
        >>> url = "http://127.0.0.1:8000/v1"
        >>> labels = store.explain(url=url, explainer="my-model", limit=3, dry_run=True)
        >>> labels.columns
        ['sae', 'feature', 'label', 'score', 'source']
    """
    require_extra("explain", "openai")
    import pyarrow as pa

    from saeml.experiments.autointerp import ExampleSampler, label_features
    from saeml.experiments.chat_client import ChatClient
    from saeml_query.render.result import Result
    from saeml_schema.format.table_schemas import get_side_table_schema
    from saeml_schema.progress import create_progress_bar

    if concurrency < 1:
        raise SaedbError(f"{option('concurrency')} must be at least 1, got {concurrency}.")
    if retries < 0:
        raise SaedbError(f"{option('retries')} must be at least 0, got {retries}.")
    if timeout <= 0:
        raise SaedbError(f"{option('timeout')} must be above 0, got {timeout}.")
    store = store if isinstance(store, StoreReader) else StoreReader(store)
    selection: dict[str, Any] = {"without": without, "sae": sae, "layer": layer, "where": where}
    if only is None and feature is None:
        features = _select_sparse_features(store.features(limit=0, **selection), limit)
    else:
        features = store.features(only=only, feature=feature, limit=limit or 0, **selection).rows()
    requested_keys = [(row["sae"], row["feature"]) for row in features if row["n_tokens"]]
    if dead_ids := [row["feature"] for row in features if not row["n_tokens"]]:
        warn(f"These features never fire, so they cannot be labelled: {format_list(dead_ids)}.")
    source = f"model:{explainer}"
    saved_labels = _read_labels(store, source)
    new_keys = [key for key in requested_keys if again or key not in saved_labels]
    unscored_labels = {
        key: saved_labels[key]["label"]
        for key in requested_keys
        if not again and key in saved_labels and saved_labels[key]["score"] is None
    }

    client = ChatClient(
        url,
        explainer,
        key_variable=key_variable,
        retries=retries,
        timeout=timeout,
        new_tokens=new_tokens,
    )
    with closing(client):
        say(
            f"Features to label: {len(new_keys):,} of {len(requested_keys):,}. This sends up to "
            f"{2 * len(new_keys) + len(unscored_labels):,} requests to {client.host}, with "
            "excerpts of the store's texts."
        )
        if (keys := [*new_keys, *unscored_labels]) and not dry_run:
            sampler = ExampleSampler(store, where, seed)
            examples = (sampler.sample_examples(*key) for key in keys)
            labels = label_features(client, examples, unscored_labels, concurrency)
            with closing(labels), create_progress_bar(progress, " features", len(keys)) as bar:

                def iter_rows() -> Iterator[dict[str, Any]]:
                    for row in labels:
                        row = saved_labels[row["sae"], row["feature"]] = row | {"source": source}
                        bar.update()
                        yield row

                if save:
                    _save_labels(store, iter_rows())
                else:
                    list(iter_rows())
            store.refresh()
    rows = [saved_labels.get(key) or {"sae": key[0], "feature": key[1]} for key in requested_keys]
    table = pa.Table.from_pylist(rows, get_side_table_schema("labels"))
    return Result.of(table.select(["sae", "feature", "label", "score", "source"]))


def _select_sparse_features(features: "Result", limit: int | None) -> list[dict[str, Any]]:
    """Return each SAE's `limit` densest `features` that are not too dense to label."""
    from saeml_query.render.result import Result

    limit = _DEFAULT_LIMIT if limit is None else parse_integer("limit", limit)
    if limit < 0:
        raise SaedbError(f"{option('limit')} must be at least 0, got {limit}.")
    sql = f"""
        SELECT sae, feature, n_tokens FROM rows WHERE density <= {_MAX_DEFAULT_DENSITY}
        QUALIFY {limit} = 0
            OR row_number() OVER (PARTITION BY sae ORDER BY density DESC, feature) <= {limit}
        ORDER BY layer, sae, density DESC, feature"""
    if not (rows := Result.of(features.arrow(), sql).rows()):
        raise SaedbError(
            f"No selected feature is active on at most {_MAX_DEFAULT_DENSITY:.0%} of the tokens. "
            f"Name the features to label with {option('feature')} or {option('only')}."
        )
    return rows


def _read_labels(store: StoreReader, source: str) -> dict[tuple[str, int], dict[str, Any]]:
    rows = store.refresh().sql("FROM labels WHERE source = $1", [source]).rows()
    return {(row["sae"], row["feature"]): row for row in rows}


def _save_labels(store: StoreReader, labels: Iterator[dict[str, Any]]) -> None:
    """Consume the lazy iterator `labels`, and commit its rows periodically."""
    from saeml_schema.write.writer import open_writer

    with open_writer(store.local_path):  # fails on a read-only store before any request is sent
        pass
    pending_rows: list[dict[str, Any]] = []

    def commit_pending() -> None:
        if pending_rows:
            with open_writer(store.local_path) as writer, writer.transaction() as transaction:
                _upsert_labels(transaction, pending_rows)
            pending_rows.clear()

    deadline = time.monotonic() + _COMMIT_INTERVAL_SECONDS
    try:
        for label in labels:
            pending_rows.append(label)
            if time.monotonic() > deadline:
                commit_pending()
                deadline = time.monotonic() + _COMMIT_INTERVAL_SECONDS
    finally:  # requests may be billed, so save the completed labels on any exception
        commit_pending()


def _upsert_labels(transaction: "Transaction", rows: list[dict[str, Any]]) -> None:
    """Write `rows`, except labels whose examples were deleted while the requests ran.

    A row without `evidence` only adds a score to a stored label.
    """
    import numpy as np
    import pyarrow as pa

    from saeml_schema.format.table_schemas import get_side_table_schema
    from saeml_schema.read.parquet_reader import read_side_table

    scores = {
        (row["sae"], row["feature"], row["source"], row["label"]): row["score"]
        for row in rows
        if "evidence" not in row and row.get("score") is not None
    }
    stored_rows = read_side_table(transaction.base, "labels").to_pylist() if scores else []
    scored_rows = [
        row | {"score": scores[key]}
        for row in stored_rows
        if (key := (row["sae"], row["feature"], row["source"], row["label"])) in scores
    ]
    texts = transaction.manifest.texts
    new_rows = [
        row
        for row in rows
        if "evidence" in row and texts.contains(np.array(row["labeling_ids"])).all()
    ]
    table = pa.Table.from_pylist(new_rows + scored_rows, get_side_table_schema("labels"))
    transaction.upsert_rows("labels", table)
