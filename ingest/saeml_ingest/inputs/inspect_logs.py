"""Reads the evaluation logs of Inspect: each sample is a row.

An `.eval` file is a ZIP archive with a member `samples/{id}_epoch_{epoch}.json` per sample. A
`.json` log has the same samples under the key `samples`.
"""

import copy
import json
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import IO, Any
from zipfile import ZIP_STORED, BadZipFile, ZipFile, ZipInfo

import pyarrow as pa

from saeml_ingest.inputs.rows import Row
from saeml_schema.errors import SaedbError, format_error

MAX_SAMPLE_BYTES = 500_000_000
_ZIP_ZSTANDARD = 93  # the compression method, which `zipfile` supports from Python 3.14
_SAMPLE_NAME = re.compile(r"samples/(.*)_epoch_([0-9]+)\.json")
_ATTACHMENT_PREFIXES = ("attachment://", "tc://")
# These keys log every step of a sample, and repeat its messages many times.
_TRACE_KEYS = ("events", "events_data", "attachments", "timelines", "error_retries")


def read_eval_log(file: IO[bytes], filename: str) -> Iterator[Row]:
    """Yield the samples in the order of a `.json` log: by epoch, and then by ID."""
    try:
        with ZipFile(file) as archive:
            # A sample that was logged again has several members, of which the last is current.
            names = {name for name in archive.namelist() if name.startswith("samples/")}
            matches = [_match_sample_name(name, filename) for name in names if name[-1] != "/"]
            matches.sort(key=_get_sample_order)
            for number, match in enumerate(matches, 1):
                location = f"{filename}, sample {match[1]}, epoch {match[2]}"
                sample = json.loads(_read_member(archive, archive.getinfo(match[0]), location))
                yield Row.from_value(number, location, simplify_sample(sample))
    except (BadZipFile, NotImplementedError, ValueError, RecursionError) as error:
        raise SaedbError(
            f"Could not read {filename} as an Inspect log: {format_error(error)}"
        ) from None


def _match_sample_name(name: str, filename: str) -> re.Match[str]:
    if not (match := _SAMPLE_NAME.fullmatch(name)):
        raise SaedbError(f"{filename} has {name}, expected samples/ID_epoch_EPOCH.json.")
    return match


def _get_sample_order(match: re.Match[str]) -> tuple[int, str]:
    return int(match[2]), match[1].zfill(20) if match[1].isdecimal() else match[1]


def _read_member(archive: ZipFile, member: ZipInfo, location: str) -> bytes:
    if member.file_size > MAX_SAMPLE_BYTES:
        raise SaedbError(f"{location}: over {MAX_SAMPLE_BYTES:,} bytes.")
    if member.compress_type != _ZIP_ZSTANDARD:
        return archive.read(member)
    raw_member = copy.copy(member)  # describes the compressed bytes as an uncompressed member
    raw_member.compress_type, raw_member.file_size = ZIP_STORED, member.compress_size
    del raw_member.CRC
    stream = pa.input_stream(pa.py_buffer(archive.read(raw_member)), compression="zstd")
    if zlib.crc32(data := stream.read(member.file_size)) != member.CRC:
        raise BadZipFile(f"Bad CRC-32 for {member.filename}")
    return bytes(data)


def simplify_sample(sample: Any) -> Any:
    """Resolve a sample's attachments, replace its trace with `tools`, and add a column per score.

    Any value other than an Inspect sample is returned as it is.
    """
    is_sample = isinstance(sample, dict) and "epoch" in sample and "events" in sample
    if not (is_sample and isinstance(sample.get("messages"), list)):
        return sample
    values = {key: value for key, value in sample.items() if key not in _TRACE_KEYS}
    if tools := _find_tools(sample):
        values["tools"] = tools
    for name, score in _as_mapping(sample.get("scores")).items():
        values[f"score_{name}"] = _as_mapping(score).get("value")
    return _resolve_attachments(values, _as_mapping(sample.get("attachments")))


def _find_tools(sample: dict[str, Any]) -> Any:
    """Return the tools of the model call that wrote the last reply, or else of the first call.

    Graders and subagents log model calls too, with other tools.
    """
    events = list(map(_as_mapping, sample["events"] or ()))
    model_calls = [event for event in events if event.get("event") == "model"]
    messages = map(_as_mapping, sample["messages"])
    reply_ids = {message.get("id") for message in messages if message.get("role") == "assistant"}
    for call in reversed(model_calls):
        for choice in _as_mapping(call.get("output")).get("choices") or ():
            if _as_mapping(_as_mapping(choice).get("message")).get("id") in reply_ids - {None}:
                return call.get("tools")
    return model_calls[0].get("tools") if model_calls else None


def _resolve_attachments(value: Any, attachments: Mapping[str, Any]) -> Any:
    if isinstance(value, str) and value.startswith(_ATTACHMENT_PREFIXES):
        return attachments.get(value.partition("://")[2], value)
    if isinstance(value, dict) and attachments:
        return {key: _resolve_attachments(member, attachments) for key, member in value.items()}
    if isinstance(value, list) and attachments:
        return [_resolve_attachments(element, attachments) for element in value]
    return value


def _as_mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}
