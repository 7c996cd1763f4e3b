"""The in-memory manifest: the root from `manifest.json`, and its lazily loaded part trees."""

import copy
import hashlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from saeml_schema.errors import DamagedStoreError, SaedbError
from saeml_schema.format import format_1
from saeml_schema.format import manifest_schema as schema
from saeml_schema.format.checksums import create_file_entry, create_unique_path, rename_by_content
from saeml_schema.format.manifest_schema import FileEntry, Part, Shard, TextPart, TokenPart
from saeml_schema.format.manifest_tree import PartTree

MANIFEST_FILENAME = "manifest.json"
CATALOG_FILENAME = "catalog.duckdb"
MAX_MANIFEST_BYTES = 2**27  # for the root, and for each node
_DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

FileReader = Callable[[FileEntry], bytes]
_TreeKey = tuple[type, str]  # (part type, model or SAE name)
_AnyTree = PartTree[Any]


class Manifest:
    """The metadata of one commit. `read_file` loads tree nodes, and is required with `root`."""

    def __init__(
        self, root: schema.ManifestRoot | None = None, read_file: FileReader | None = None
    ) -> None:
        root = root or schema.ManifestRoot(is_purged=True)
        self.format, self.checksum, self.commit = root.format, root.checksum, root.commit
        self.next_sentence = root.next_sentence
        self.models, self.saes = root.models, root.saes
        self.summaries, self.tables = root.summaries, root.tables
        self.catalog_hashes, self.catalog_views_hash = root.catalog_hashes, root.catalog_views_hash
        self.is_purged, self.last_deletion = root.is_purged, root.last_deletion
        self._read_file = read_file
        nodes: dict[_TreeKey, schema.ManifestNode | None] = {(TextPart, ""): root.texts}
        nodes |= {(TokenPart, model): node for model, node in root.tokens.items()}
        nodes |= {(Shard, sae): node for sae, node in root.shards.items()}
        self._trees = {key: self._open_tree(key, node) for key, node in nodes.items()}

    @property
    def texts(self) -> PartTree[TextPart]:
        return self._lookup_tree((TextPart, ""))

    def get_token_parts(self, model: str) -> PartTree[TokenPart]:
        return self._lookup_tree((TokenPart, model))

    def get_shards(self, sae: str) -> PartTree[Shard]:
        return self._lookup_tree((Shard, sae))

    def get_tree(self, part: Part) -> _AnyTree:
        return self._lookup_tree(_get_tree_key(part))

    def list_trees(self) -> list[_AnyTree]:
        token_trees = map(self.get_token_parts, self.models)
        return [self.texts, *token_trees, *map(self.get_shards, self.saes)]

    @property
    def token_parts(self) -> list[TokenPart]:
        """The token parts of all models. This loads every node of their trees."""
        return [part for model in self.models for part in self.get_token_parts(model)]

    @property
    def shards(self) -> list[Shard]:
        """The shards of all SAEs. This loads every node of their trees."""
        return [shard for sae in self.saes for shard in self.get_shards(sae)]

    def list_pending_shards(self, sae: str) -> list[Shard]:
        """Return the shards that the SAE's summary does not cover: all, if it has no summary."""
        if summary := self.summaries.get(sae):
            return self.get_shards(sae).find_parts(np.array(sorted(summary.pending), np.int64))
        return list(self.get_shards(sae))

    def get_table_files(self, name: str, saes: Collection[str] | None = None) -> schema.TableFiles:
        """Return the files of side table `name` that may contain rows of `saes`.

        An unpartitioned file (key "") may contain rows of any SAE, as labels do in format 1.
        """
        files = self.tables.get(name, {})
        return {key: files[key] for key in files if saes is None or key in saes or "" in files}

    @property
    def needs_migration(self) -> bool:
        return self.format < schema.FORMAT_VERSION

    @property
    def n_bytes(self) -> int:
        """The total size of the store's files, excluding the manifest root and nodes."""
        root_bytes = sum(
            file.size for file in schema.list_with_checksum_files(self._list_root_files())
        )
        return root_bytes + sum(tree.n_bytes for tree in self._trees.values())

    def clone(self) -> "Manifest":
        clone = copy.copy(self)
        clone.models, clone.saes = self.models.copy(), self.saes.copy()
        clone.summaries, clone.tables = self.summaries.copy(), self.tables.copy()
        clone._trees = self._trees.copy()
        return clone

    def add_parts(self, *parts: Part) -> None:
        self.update_parts(added=parts)

    def drop_parts(self, *parts: Part) -> None:
        self.update_parts(dropped=parts)

    def update_parts(self, added: Iterable[Part] = (), dropped: Iterable[Part] = ()) -> None:
        additions, removals = _group_by_tree(added), _group_by_tree(dropped)
        for key in additions | removals:
            self._trees[key] = self._lookup_tree(key).apply_changes(additions[key], removals[key])

    def has_changes_since(self, other: "Manifest") -> bool:
        return self._get_state() != other._get_state()

    def iter_changed_trees(self, other: "Manifest") -> Iterator[tuple[_AnyTree, _AnyTree]]:
        """Yield `(tree, other_tree)` for each tree that is not the same object in `other`."""
        for key, tree in self._trees.items():
            if other._trees.get(key) is not tree:
                yield tree, other._lookup_tree(key)

    def list_files(self) -> list[FileEntry]:
        """Return every file that the root references, directly or through its trees."""
        return self.list_files_not_in(Manifest())

    def list_primary_files(self) -> list[FileEntry]:
        """Return the files that cannot be rebuilt from other files."""
        derived_files = [file for shard in self.shards for file in shard.derived_files]
        derived_files += [file for summary in self.summaries.values() for file in summary.files]
        excluded_files = set(schema.list_with_checksum_files(derived_files))
        return [file for file in self.list_files() if file not in excluded_files]

    def list_files_not_in(self, other: "Manifest") -> list[FileEntry]:
        """Return the files that `other` does not reference, without loading shared nodes."""
        files, other_files = self._list_root_files(), set(other._list_root_files())
        for tree, other_tree in self.iter_changed_trees(other):
            node_files, parts = tree.find_entries_not_in(other_tree)
            _, other_parts = other_tree.find_entries_not_in(tree)
            files += chain(node_files, *map(schema.list_part_files, parts))
            other_files.update(*map(schema.list_part_files, other_parts))
        return schema.list_with_checksum_files([file for file in files if file not in other_files])

    def write_nodes(
        self, directory: Path, is_named_by_content: bool = False
    ) -> schema.ManifestRoot:
        """Write the new tree nodes under `directory`, and return the root that references them."""

        def write_node(contents: schema.NodeContents[Any]) -> FileEntry:
            path = create_unique_path(directory, "sections", "json")
            path.write_bytes(msgspec.json.encode(contents))
            file = create_file_entry(directory, path)
            return rename_by_content(directory, file) if is_named_by_content else file

        root_nodes: dict[type, dict[str, schema.ManifestNode]] = defaultdict(dict)
        for (part_type, name), tree in self._trees.items():
            if node := tree.write_nodes(write_node):
                root_nodes[part_type][name] = node
        return schema.ManifestRoot(
            commit=self.commit,
            next_sentence=self.next_sentence,
            models=self.models,
            saes=self.saes,
            texts=root_nodes[TextPart].get(""),
            tokens=root_nodes[TokenPart],
            shards=root_nodes[Shard],
            summaries=self.summaries,
            tables=self.tables,
            catalog_hashes=self.catalog_hashes,
            catalog_views_hash=self.catalog_views_hash,
            is_purged=self.is_purged,
            last_deletion=self.last_deletion,
        )

    def _find_inconsistencies(self) -> Iterator[str]:
        for name, sae in self.saes.items():
            if sae.name != name or sae.model not in self.models:
                yield f"the SAE {name!r} has an invalid name={sae.name!r} or model={sae.model!r}"
        for name in self.summaries.keys() - self.saes.keys():
            yield f"it has a summary of the unknown SAE {name!r}"
        for (part_type, name), tree in self._trees.items():
            known_names = self.saes if part_type is Shard else self.models
            if tree and part_type is not TextPart and name not in known_names:
                yield f"it has parts of the unknown model or SAE {name!r}"
            if tree and tree.stats.stop > self.next_sentence:
                yield f"next_sentence is {self.next_sentence}, expected at least {tree.stats.stop}"

    def _get_state(self) -> tuple[object, ...]:
        return self.next_sentence, self.models, self.saes, self.summaries, self.tables, self._trees

    def _list_root_files(self) -> list[FileEntry]:
        table_files = [file for files in self.tables.values() for file in files.values()]
        return table_files + [file for summary in self.summaries.values() for file in summary.files]

    def _lookup_tree(self, key: _TreeKey) -> _AnyTree:
        return self._trees[key] if key in self._trees else self._open_tree(key, None)

    def _open_tree(self, key: _TreeKey, root_node: schema.ManifestNode | None) -> _AnyTree:
        return PartTree.from_root_node(partial(_read_node, self._read_file, key), root_node)


def _get_tree_key(part: Part) -> _TreeKey:
    if isinstance(part, TextPart):
        return TextPart, ""
    return type(part), part.sae if isinstance(part, Shard) else part.model


def _group_by_tree(parts: Iterable[Part]) -> defaultdict[_TreeKey, list[Part]]:
    groups = defaultdict(list)
    for part in parts:
        groups[_get_tree_key(part)].append(part)
    return groups


def _read_node(read: FileReader | None, key: _TreeKey, file: FileEntry) -> schema.NodeContents[Any]:
    assert read
    if file.size > MAX_MANIFEST_BYTES:
        raise DamagedStoreError(f"{file.path} exceeds the limit of {MAX_MANIFEST_BYTES:,} bytes.")
    if hashlib.sha256(data := read(file)).hexdigest() != file.sha256:
        raise DamagedStoreError(f"{file.path} does not match its hash.")
    try:
        contents = msgspec.json.decode(data, type=schema.NodeContents[key[0]])  # type: ignore[valid-type]
    except _DECODE_ERRORS as error:
        raise DamagedStoreError(f"{file.path} is damaged: {error}.") from error
    if any(_get_tree_key(part) != key for part in contents.parts):
        raise DamagedStoreError(f"{file.path} is damaged: a part does not belong to {key[1]!r}.")
    return contents


class _FormatHeader(msgspec.Struct):
    format: int


def parse_manifest(data: bytes, location: Path | str, read_file: FileReader) -> Manifest:
    try:
        version = msgspec.json.decode(data, type=_FormatHeader).format
        if version > schema.FORMAT_VERSION:
            raise SaedbError(
                f"{location} is in store format {version}, and this saedb reads formats up to "
                f"{schema.FORMAT_VERSION}. Upgrade saedb."
            )
        if version == 1:
            root, parts = format_1.parse_format_1_manifest(data)
        else:
            root, parts = msgspec.json.decode(data, type=schema.ManifestRoot), []
    except _DECODE_ERRORS as error:
        raise DamagedStoreError(f"{location} is damaged: {error}.") from error
    if not root.has_valid_checksum(data):
        raise DamagedStoreError(f"{location} is damaged: it does not match its checksum.")
    manifest = Manifest(root, read_file)
    manifest.add_parts(*parts)
    if inconsistency := next(manifest._find_inconsistencies(), None):
        raise DamagedStoreError(f"{location} is damaged: {inconsistency}.")
    return manifest


def read_manifest_bytes(root: Path) -> bytes:
    if root.is_file():
        raise SaedbError(f"{root} is a file, not a store. For a pack, run: saedb pull FILE STORE")
    try:
        return (root / MANIFEST_FILENAME).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        raise SaedbError(f"No store at {root}: it has no {MANIFEST_FILENAME}.") from None


def read_manifest(root: Path) -> Manifest:
    """Read the latest manifest of a local store. To read data files too, use a `Snapshot`."""

    def read_file(file: FileEntry) -> bytes:
        try:
            with (root / file.path).open("rb") as stream:
                return stream.read(file.size + 1)
        except FileNotFoundError:
            raise DamagedStoreError(f"{root / file.path} is missing.") from None

    return parse_manifest(read_manifest_bytes(root), root / MANIFEST_FILENAME, read_file)
