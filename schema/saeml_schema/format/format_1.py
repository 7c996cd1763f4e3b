"""Normalizes a format 1 manifest, which listed every part inline, when a store is opened.

The parts go into in-memory trees, so readers see a format 2 manifest. Format 1 has no value counts,
block checksums or summaries, but these are optional in format 2 too. Its labels are not partitioned
by SAE, which `Manifest.get_table_files` handles. The first write migrates the files.
"""

import msgspec

from saeml_schema.format import manifest_schema as schema


class _Format1Manifest(msgspec.Struct):
    checksum: str
    commit: schema.Count = 0
    next_sentence: schema.Count = 0
    models: dict[str, schema.Model] = {}
    saes: dict[str, schema.Sae] = {}
    texts: list[schema.TextPart] = []
    tokens: list[schema.TokenPart] = []
    shards: list[schema.Shard] = []
    tables: dict[schema.TableName, schema.FileEntry] = {}
    catalogs: list[str] = []


def parse_format_1_manifest(data: bytes) -> tuple[schema.ManifestRoot, list[schema.Part]]:
    """Return a root with empty trees, and the parts to insert into them."""
    old_root = msgspec.json.decode(data, type=_Format1Manifest)
    root = schema.ManifestRoot(
        format=1,
        checksum=old_root.checksum,
        commit=old_root.commit,
        next_sentence=old_root.next_sentence,
        models=old_root.models,
        saes=old_root.saes,
        tables={name: {"": file} for name, file in old_root.tables.items()},
        catalog_hashes=old_root.catalogs,
    )
    return root, [*old_root.texts, *old_root.tokens, *old_root.shards]


def needs_rewrite(part: schema.Part) -> bool:
    """Return whether `part` is a format 1 text part: no value counts, no per-layout directory."""
    return isinstance(part, schema.TextPart) and part.value_counts == schema.ValueCounts()
