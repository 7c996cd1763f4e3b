"""An advisory lock that stops concurrent ingests from writing different inputs under one name.

The lock is a file in the writer's staging directory, so it is released when the ingest ends.
Ingests of the same input share the lock, for example to add different SAEs.
"""

from contextlib import suppress

import msgspec

from saeml_ingest.sources.source_names import ResolvedInput, hash_source_path
from saeml_ingest.sources.source_state import Settings, has_conflicting_settings
from saeml_schema.errors import SaedbError, option
from saeml_schema.write.writer import Writer

_LOCK_FILE = "sources.json"


class _SourceLock(msgspec.Struct):
    path_hashes: dict[str, str] = msgspec.field(name="places")  # by source name
    settings: Settings
    is_replacing: bool


def lock_sources(
    writer: Writer, inputs: list[ResolvedInput], settings: Settings, is_replacing: bool
) -> None:
    """Lock the names of `inputs`, or raise. The caller must hold `writer.commit_lock`."""
    named_inputs = (resolved for resolved in inputs if resolved.is_named)
    hashes = {name: hash_source_path(source) for name, source in named_inputs}
    for path in writer.staging_directory.parent.glob(f"*/{_LOCK_FILE}"):
        with suppress(FileNotFoundError, msgspec.DecodeError):  # the other ingest has just ended
            other = msgspec.json.decode(path.read_bytes(), type=_SourceLock)
            if has_conflicting_settings(settings, other.settings):
                continue  # the other ingest's sources are distinct, even under the same names
            is_shared = settings == other.settings and not (is_replacing or other.is_replacing)
            for name, path_hash in hashes.items():
                other_hash = other.path_hashes.get(name)
                if other_hash is not None and not (is_shared and other_hash == path_hash):
                    raise SaedbError(
                        f"Another process is writing the source {name}. Wait for it to finish, or "
                        f"rename this input with {option('source', 'NAME')}."
                    )
    lock = _SourceLock(hashes, settings, is_replacing)
    (writer.staging_directory / _LOCK_FILE).write_bytes(msgspec.json.encode(lock))
