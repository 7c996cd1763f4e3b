"""The JSON schema of `manifest.json` and of its tree nodes. docs/format.md is the specification.

A manifest is untrusted input, so every path and number is validated as it is parsed.

A part holds the texts, one model's tokens or one SAE's activations (a shard) of some sentences. A
node (a "section" on disk) is a small file that lists either parts or child nodes, sorted by first
sentence ID. Each reference to a node carries its `NodeStats`, so a count loads no node, and a
lookup loads only the nodes whose ID range it overlaps.
"""

import hashlib
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Annotated, Generic, Literal, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Raw, Struct, field

FORMAT_VERSION = 2
MAX_WIDTH = 2**24  # features per SAE
MAX_DISTINCT_VALUES = 100  # per column of `ValueCounts`
EXAMPLES_PER_FEATURE = 20  # max-activating examples in a summary
EXAMPLE_CONTEXT_CHARS = 80  # on each side of an example's token
SIDE_TABLE_DIRECTORIES = ("tables", "labels", "outcomes")  # format 1 has the last two
STORE_DIRECTORIES = (
    *("sections", "checksums", "summaries"),
    *("sentences", "segments", "tokens", "shards", "index", "stats"),
    *SIDE_TABLE_DIRECTORIES,
)
_PATH_PATTERN = rf"\A({'|'.join(STORE_DIRECTORIES)})(/[0-9a-z_]+(\.[a-z]+)?){{1,5}}\Z"
_BLANK_CHECKSUM = "0" * 64
_MAX_COUNT = 2**53  # exactly representable as a JSON double

StorePath = Annotated[str, Meta(pattern=_PATH_PATTERN)]
Directory = Annotated[str, Meta(pattern=r"\A[0-9a-z_/]+\Z")]
TableName = Annotated[str, Meta(pattern=r"\A[a-z_0-9]+\Z")]
Count = Annotated[int, Meta(ge=0, le=_MAX_COUNT)]
ColumnType = Literal["null", "boolean", "integer", "float", "text", "json", "date", "timestamp"]
# A part also records numeric subtypes, so that type promotion across parts is lossless.
PartColumnType = Literal[ColumnType, "big_integer", "whole_float"]
Layout = tuple[str, dict[str, PartColumnType]]  # (directory of text parts, their user columns)


class FileEntry(Struct, frozen=True, omit_defaults=True):
    path: StorePath
    size: Count  # in bytes
    sha256: str
    checksum_file: "FileEntry | None" = field(name="blocks", default=None)  # one CRC32C per block

    @property
    def directory(self) -> str:
        return self.path.rpartition("/")[0]


class ValueCounts(Struct, frozen=True, omit_defaults=True):
    """Precomputed aggregates, which let `info` and `append` avoid scanning the sentences.

    A field with over `MAX_DISTINCT_VALUES` keys is None, and must be computed from the files.
    """

    language: dict[str, Count] | None = None
    script: dict[str, Count] | None = None
    source: dict[str, Count] | None = None
    segment: dict[str, Count] | None = None  # counts spans, not sentences
    last_line: dict[str, Count] | None = None  # not a count: the maximum `line` of each source


def _parse_ranges(data: bytes) -> np.ndarray:
    """Parse and validate the JSON `[[start, stop], ...]`, without a Python object per number."""
    punctuation = data.translate(None, b"0123456789 \t\r\n")
    if punctuation != b"[" + b"[,]," * (len(punctuation) // 4 - 1) + b"[,]]":
        raise ValueError("a part's sentences are not a list of [start, stop] pairs")
    bounds = np.fromstring(data.translate(None, b"[]"), np.int64, sep=",").reshape(-1, 2)
    starts, stops = bounds.T
    if (starts >= stops).any() or (stops[:-1] > starts[1:]).any() or stops[-1] > _MAX_COUNT:
        raise ValueError(f"a part's sentence ranges are not sorted, or exceed {_MAX_COUNT}")
    bounds.flags.writeable = False
    return bounds


class _BasePart(Struct, frozen=True, dict=True):
    # Undecoded, since after a scattered removal a part has nearly one range per sentence.
    ranges_json: Raw = field(name="sentences")

    def __post_init__(self) -> None:
        _ = self.sentences  # so that decoding an invalid part fails

    @cached_property
    def sentences(self) -> np.ndarray:
        """The part's sentence IDs, as sorted `(start, stop)` rows."""
        return _parse_ranges(bytes(self.ranges_json))

    @cached_property
    def n_sentences(self) -> int:
        return int((self.sentences[:, 1] - self.sentences[:, 0]).sum())


class TextPart(_BasePart, frozen=True):
    columns: dict[str, PartColumnType]  # user-defined columns only
    file: FileEntry
    segments: FileEntry | None = None
    value_counts: ValueCounts = field(name="tallies", default=ValueCounts())

    @property
    def files(self) -> list[FileEntry]:
        return [self.file, self.segments] if self.segments else [self.file]


class TokenPart(_BasePart, frozen=True):
    model: str
    n_tokens: Count
    file: FileEntry

    @property
    def files(self) -> list[FileEntry]:
        return [self.file]


class Shard(_BasePart, frozen=True):
    sae: str
    n_tokens: Count
    n_special: Count  # special tokens, such as BOS; included in `n_tokens`
    n_activations: Count
    path: StorePath  # of the Zarr group
    files: list[FileEntry]
    # Derived from `files`, and omitted from the .zip archives of `saedb pack`.
    index: FileEntry | None = None
    stats: FileEntry | None = None
    # Absent in format 1. `min_value` lets a scan that only tests presence skip decoding the values.
    n_non_special_activations: Count | None = field(name="n_ordinary", default=None)
    min_value: float | None = field(name="least", default=None)

    @property
    def derived_files(self) -> list[FileEntry]:
        return [file for file in (self.index, self.stats) if file]


Part = TextPart | TokenPart | Shard
PartT = TypeVar("PartT", TextPart, TokenPart, Shard)
TableFiles = dict[str, FileEntry]  # by SAE; the key "" holds rows that are not partitioned by SAE


def list_part_files(part: Part) -> list[FileEntry]:
    return [*part.files, *part.derived_files] if isinstance(part, Shard) else part.files


def list_with_checksum_files(files: list[FileEntry]) -> list[FileEntry]:
    """Return a new list of `files`, followed by their block checksum files."""
    return [*files, *(file.checksum_file for file in files if file.checksum_file)]


def get_first_sentence_id(part: Part) -> int:
    """Return the part's lowest sentence ID, which is its unique key within its tree."""
    return int(part.sentences[0, 0])


class NodeStats(Struct, frozen=True, omit_defaults=True):
    start: Count  # the lowest sentence ID
    stop: Count  # the highest sentence ID, plus 1
    last_start: Count  # the lowest sentence ID of the last part
    n_parts: Count = field(name="parts")
    n_sentences: Count = field(name="sentences")
    n_bytes: Count = field(name="size")
    directories: list[Directory] = field(name="folders")  # of the Parquet files, for the catalog
    n_tokens: Count = field(name="tokens", default=0)
    n_special: Count = field(name="special", default=0)
    n_activations: Count = field(name="activations", default=0)
    n_non_special_activations: Count | None = field(name="ordinary", default=0)  # None if unknown
    layouts: list[Layout] = []
    value_counts: ValueCounts = field(name="tallies", default=ValueCounts())

    @property
    def has_gaps(self) -> bool:
        return self.n_sentences < self.stop - self.start


class ManifestNode(Struct, frozen=True):
    file: FileEntry
    depth: Annotated[int, Meta(ge=0, le=12)]  # 0 for a leaf, which lists parts
    stats: NodeStats = field(name="totals")


class NodeContents(Struct, Generic[PartT], omit_defaults=True):
    children: list[ManifestNode] = field(name="sections", default_factory=list)
    parts: list[PartT] = []


def compute_part_stats(part: Part) -> NodeStats:
    files = list_part_files(part)
    return NodeStats(
        start=get_first_sentence_id(part),
        stop=int(part.sentences[-1, 1]),
        last_start=get_first_sentence_id(part),
        n_parts=1,
        n_sentences=part.n_sentences,
        n_bytes=sum(file.size for file in list_with_checksum_files(files)),
        directories=[file.directory for file in files if file.path.endswith(".parquet")],
        n_tokens=0 if isinstance(part, TextPart) else part.n_tokens,
        n_special=part.n_special if isinstance(part, Shard) else 0,
        n_activations=part.n_activations if isinstance(part, Shard) else 0,
        n_non_special_activations=part.n_non_special_activations if isinstance(part, Shard) else 0,
        layouts=[(part.file.directory, part.columns)] if isinstance(part, TextPart) else [],
        value_counts=part.value_counts if isinstance(part, TextPart) else ValueCounts(),
    )


def merge_node_stats(child_stats: Sequence[NodeStats]) -> NodeStats:
    non_special = [stats.n_non_special_activations for stats in child_stats]
    layouts = {
        (directory, *columns.items()): (directory, columns)
        for stats in child_stats
        for directory, columns in stats.layouts
    }
    return NodeStats(
        start=child_stats[0].start,
        stop=max(stats.stop for stats in child_stats),
        last_start=child_stats[-1].last_start,
        n_parts=sum(stats.n_parts for stats in child_stats),
        n_sentences=sum(stats.n_sentences for stats in child_stats),
        n_bytes=sum(stats.n_bytes for stats in child_stats),
        directories=sorted({directory for stats in child_stats for directory in stats.directories}),
        n_tokens=sum(stats.n_tokens for stats in child_stats),
        n_special=sum(stats.n_special for stats in child_stats),
        n_activations=sum(stats.n_activations for stats in child_stats),
        n_non_special_activations=None if None in non_special else sum(filter(None, non_special)),
        layouts=list(layouts.values()),
        value_counts=ValueCounts(
            language=_merge_counts(stats.value_counts.language for stats in child_stats),
            script=_merge_counts(stats.value_counts.script for stats in child_stats),
            source=_merge_counts(stats.value_counts.source for stats in child_stats),
            segment=_merge_counts(stats.value_counts.segment for stats in child_stats),
            last_line=_merge_counts((stats.value_counts.last_line for stats in child_stats), max),
        ),
    )


def _merge_counts(
    child_counts: Iterable[dict[str, int] | None], combine: Callable[[int, int], int] = operator.add
) -> dict[str, int] | None:
    totals: dict[str, int] = {}
    for counts in child_counts:
        if counts is None:
            return None
        for value, count in counts.items():
            totals[value] = combine(totals.get(value, 0), count)
    return totals if len(totals) <= MAX_DISTINCT_VALUES else None


class Model(Struct, frozen=True):
    """A model's identity and tokenization settings. All its SAEs share its token parts."""

    name: str
    revision: str | None = None
    dtype: str | None = None
    bos: bool | None = None  # whether a BOS token is prepended
    tokenizer: str | None = None  # hash of the vocabulary
    chat_template: str | None = None  # hash of the template; None for raw text
    causal: bool | None = None  # whether attention is causal


class Sae(Struct, frozen=True):
    name: str
    model: str
    layer: Annotated[int, Meta(ge=0, le=2**20)] | None
    hook: str
    width: Annotated[int, Meta(ge=1, le=MAX_WIDTH)]
    architecture: str | None = None
    weights: str | None = None  # hash of the SAE's tensors and encoding settings
    model_weights: str | None = None  # hash of a sample of the model's tensors up to the hook
    context: Count | None = None  # the window size in tokens; a longer text is split
    centred: bool = False  # whether each hidden state's mean is subtracted before encoding
    lossless: bool = False  # whether values are stored without `round_values`
    # The window size of chats and segmented texts, in tokens. If None, `context` applies.
    whole_context: Count | None = None
    # The remaining fields are informational, so an append need not match them.
    model_embeddings: str | None = None  # hash of an embedding sample; `lens` loads no layers
    release: str | None = None
    neuronpedia_id: str | None = None
    l0: float | None = None
    explained_variance: float | None = None
    environments: list[dict[str, str]] = []


class SaeSummary(Struct, frozen=True):
    """Per-feature statistics and max-activating examples, over all shards except `pending`."""

    stats: FileEntry
    examples: FileEntry
    n_examples: Count
    pending: list[Count] = []  # the first sentence ID of each shard that is not covered yet

    @property
    def files(self) -> list[FileEntry]:
        return [self.stats, self.examples]


class ManifestRoot(Struct):
    format: int = FORMAT_VERSION
    checksum: str = _BLANK_CHECKSUM
    commit: Count = 0
    next_sentence: Count = 0
    models: dict[str, Model] = {}
    saes: dict[str, Sae] = {}
    texts: ManifestNode | None = None
    tokens: dict[str, ManifestNode] = {}  # by model
    shards: dict[str, ManifestNode] = {}  # by SAE
    summaries: dict[str, SaeSummary] = {}  # by SAE
    tables: dict[TableName, TableFiles] = {}
    # The current catalog's hash, then its predecessor's, which a crash may leave in place.
    catalog_hashes: list[str] = field(name="catalogs", default_factory=list)
    catalog_views_hash: str = field(name="catalog_views", default="")  # hash of the views' inputs
    # Releases up to 0.2.0 ignore these two keys, and omit them when they commit.
    is_purged: bool = field(name="purged", default=False)  # no trace of deleted data is listed
    last_deletion: Count = 0  # the last commit that deleted or overwrote user data

    def to_bytes(self) -> bytes:
        blank_data = msgspec.json.encode(msgspec.structs.replace(self, checksum=_BLANK_CHECKSUM))
        checksum = hashlib.sha256(blank_data).hexdigest()
        return blank_data.replace(_BLANK_CHECKSUM.encode(), checksum.encode(), 1)

    def has_valid_checksum(self, data: bytes) -> bool:
        blank_data = data.replace(self.checksum.encode(), _BLANK_CHECKSUM.encode(), 1)
        return hashlib.sha256(blank_data).hexdigest() == self.checksum
