"""Tokenizes texts, conversations and token IDs, with character offsets into the stored text."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from saeml_ingest.inputs.script_detection import detect_script
from saeml_ingest.inputs.sentences import Sentence
from saeml_ingest.model.alignment import Rendering
from saeml_ingest.model.batch_planner import TokenAffixes
from saeml_ingest.model.chat_template import ChatTemplate
from saeml_schema.errors import SaedbError, option
from saeml_schema.format.id_ranges import compute_offsets
from saeml_schema.write.batch import TOKEN_SCHEMA

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_Offsets = list[tuple[int, int]]  # each token's (start, stop), in characters


class TokenizedBatch(NamedTuple):
    lengths: np.ndarray  # tokens per sentence
    table: pa.Table  # TOKEN_SCHEMA, in sentence order


class _Encoding(NamedTuple):
    text: str
    ids: Sequence[int]
    offsets: _Offsets | np.ndarray
    template_mask: np.ndarray | None = None  # the tokens that the chat template added


class Tokenizer:
    """Wraps a Hugging Face fast tokenizer, and controls which special tokens are added.

    `bos` and `chat` apply to plain text; `bos=None` uses the backend's default. An encoder always
    gets its special tokens, a conversation only the chat template's, and token IDs get none.
    """

    def __init__(
        self,
        backend: "PreTrainedTokenizerBase",
        causal: bool,
        bos: bool | None,
        chat: bool,
        thinking: bool = False,
    ) -> None:
        if not getattr(backend, "is_fast", False):
            raise SaedbError("The model has no fast tokenizer, which character offsets require.")
        if chat and not backend.chat_template:
            raise _build_missing_template_error()
        self.backend = backend
        self._template = ChatTemplate(backend, thinking)
        self._add_special_tokens = not causal and not chat
        self._chat_affixes = self._template.render_affixes() if chat else None
        added_tokens = backend.added_tokens_decoder
        special_ids = {token_id for token_id, token in added_tokens.items() if token.special}
        # The unknown token is not special, unless it is also BOS or EOS, as in GPT-2.
        unknown_ids = {backend.unk_token_id} - {backend.bos_token_id, backend.eos_token_id}
        self._special_ids = special_ids.union(backend.all_special_ids) - unknown_ids
        self._vocab_size = len(backend)
        self._decoded_tokens: dict[int, str] = {}
        self.affixes = self._detect_affixes(bos)
        self._prepend_bos = causal and not chat and bool(self.affixes.prefix_ids)

    def _detect_affixes(self, bos: bool | None) -> TokenAffixes:
        bos_id, eos_id = self.backend.bos_token_id, self.backend.eos_token_id
        if self._chat_affixes:
            ids = self.backend(self._chat_affixes[0], add_special_tokens=False).input_ids
            return TokenAffixes((bos_id,) if ids[:1] == [bos_id] else (), ())
        encoded = self.backend("a", return_special_tokens_mask=True)
        ids, mask = encoded.input_ids, encoded.special_tokens_mask
        prefix_ids = ids[: mask.index(0)]
        if self._add_special_tokens:
            return TokenAffixes(tuple(prefix_ids), tuple(ids[len(ids) - mask[::-1].index(0) :]))
        if bos and not prefix_ids:
            if bos_id is None and eos_id is None:
                raise SaedbError(f"The tokenizer has no BOS token. Use {option('bos', False)}.")
            prefix_ids = [eos_id if bos_id is None else bos_id]
        return TokenAffixes(() if bos is False else tuple(prefix_ids[:1]), ())

    def hash_vocabulary(self) -> str:
        """Hash the vocabulary's size and an evenly spaced sample of its tokens."""
        sample_ids = list(range(0, self._vocab_size, max(self._vocab_size // 2048, 1)))
        return _hash_json([self._vocab_size, self.backend.convert_ids_to_tokens(sample_ids)])

    def hash_chat_template(self) -> str | None:
        return _hash_json(self._chat_affixes) if self._chat_affixes else None

    def restore_thinking(self, chat_template_hash: str | None) -> None:
        """Select the thinking mode that gives a store's `chat_template_hash`, which records it."""
        for thinking in (False, True):
            if self.hash_chat_template() != chat_template_hash:
                self._template = ChatTemplate(self.backend, thinking)
                self._chat_affixes = self._template.render_affixes()
        if self.hash_chat_template() != chat_template_hash:
            raise SaedbError(
                "The model's chat template differs from the one that the store was ingested with."
            )

    def tokenize_sentences(
        self, sentences: list[Sentence]
    ) -> tuple[list[Sentence], TokenizedBatch]:
        """Return the sentences, with the decoded text of pre-tokenized ones, and their tokens."""
        encodings = self._encode(sentences)
        return list(map(_attach_text, sentences, encodings)), self._build_batch(encodings)

    def __call__(self, sentences: Sequence[str | Sentence]) -> TokenizedBatch:
        return self._build_batch(self._encode(sentences))

    def _encode(self, sentences: Sequence[str | Sentence]) -> list[_Encoding]:
        """Call the backend once for all plain texts, and once for all templated texts."""
        encodings: dict[int, _Encoding] = {}
        plain_texts: dict[int, str] = {}
        chats: dict[int, tuple[str, Rendering]] = {}
        template = self._template
        for index, sentence in enumerate(sentences):
            text = sentence if isinstance(sentence, str) else sentence.text
            try:
                if isinstance(sentence, Sentence) and sentence.token_ids is not None:
                    encodings[index] = self._decode(sentence.token_ids.tolist())
                elif isinstance(sentence, Sentence) and sentence.conversation:
                    if not self.backend.chat_template:
                        raise _build_missing_template_error()
                    chats[index] = text, template.render_conversation(sentence.conversation)
                elif self._chat_affixes:
                    chats[index] = text, template.render_text(text, self._chat_affixes)
                else:
                    plain_texts[index] = text
            except SaedbError as error:
                if isinstance(sentence, str):
                    raise
                row = sentence.conversation.row_number if sentence.conversation else sentence.line
                message = f"{sentence.source}, row {row}: {error.format_message()}"
                raise SaedbError(message) from None

        results = self._call_backend(list(plain_texts.values()), self._add_special_tokens)
        for (index, text), (ids, offsets) in zip(plain_texts.items(), results, strict=True):
            if self._prepend_bos and tuple(ids[:1]) != self.affixes.prefix_ids:
                ids, offsets = [*self.affixes.prefix_ids, *ids], [(0, 0), *offsets]
            if not ids:
                raise SaedbError(f"The tokenizer returned no tokens for {text[:40]!r}.")
            if self.affixes.suffix_ids:  # the backend gives added tokens the offset 0
                offsets[-1] = len(text), len(text)
            encodings[index] = _Encoding(text, ids, offsets)
        results = self._call_backend([rendering.text for _, rendering in chats.values()], False)
        for index, (ids, offsets) in zip(chats, results, strict=True):
            text, rendering = chats[index]
            encodings[index] = _Encoding(text, ids, *rendering.align_offsets(offsets))
        return [encodings[index] for index in range(len(sentences))]

    def _call_backend(self, texts: list[str], add_special: bool) -> Iterable[tuple[list, _Offsets]]:
        if not texts:
            return []
        encoded = self.backend(
            texts,
            add_special_tokens=add_special,
            return_offsets_mapping=True,
            return_attention_mask=False,
            return_token_type_ids=False,
            verbose=False,
        )
        return zip(encoded.input_ids, encoded.offset_mapping, strict=True)

    def _decode(self, ids: list[int]) -> _Encoding:
        """Decode `ids`. Tokens that split a multi-byte character all get its offsets."""
        from tokenizers.decoders import DecodeStream

        if invalid_ids := [token_id for token_id in ids if not 0 <= token_id < self._vocab_size]:
            raise SaedbError(
                f"The tokenizer has no token {invalid_ids[0]}: its IDs are from 0 to "
                f"{self._vocab_size - 1:,}. Check {option('model')}."
            )
        stream, backend = DecodeStream(skip_special_tokens=False), self.backend.backend_tokenizer
        chunks, offsets, pending_indices, length = [], [], [], 0
        for index, token_id in enumerate(ids):
            offsets.append((length, length))
            if token_id in self._special_ids:
                continue
            pending_indices.append(index)
            if chunk := stream.step(backend, token_id):
                chunks.append(chunk)
                while pending_indices:
                    offsets[pending_indices.pop()] = length, length + len(chunk)
                length += len(chunk)
        return _Encoding("".join(chunks), ids, offsets)

    def _build_batch(self, encodings: list[_Encoding]) -> TokenizedBatch:
        lengths = np.array([len(encoding.ids) for encoding in encodings])
        ids = np.fromiter(chain.from_iterable(encoding.ids for encoding in encodings), np.int32)
        if encodings and all(isinstance(encoding.offsets, np.ndarray) for encoding in encodings):
            bounds = np.concatenate([encoding.offsets for encoding in encodings], dtype=np.int32)
        else:
            offsets = chain.from_iterable(encoding.offsets for encoding in encodings)
            bounds = np.fromiter(chain.from_iterable(offsets), np.int32).reshape(-1, 2)
        starts, stops = bounds.T
        is_special = np.isin(ids, list(self._special_ids))
        for start, encoding in zip(compute_offsets(lengths).tolist(), encodings, strict=False):
            if encoding.template_mask is not None:
                is_special[start : start + len(encoding.ids)] |= encoding.template_mask
        columns = [ids, self.decode_tokens(ids), starts, stops, is_special]
        return TokenizedBatch(lengths, pa.table(columns, schema=TOKEN_SCHEMA))

    def decode_tokens(self, ids: np.ndarray) -> pa.Array:
        unique_ids, inverse = np.unique(ids, return_inverse=True)
        return pa.array(map(self.decode_token, unique_ids.tolist()), pa.string()).take(inverse)

    def decode_token(self, token_id: int) -> str:
        """Return the token's stored form: decoded, with its leading space."""
        if token_id not in self._decoded_tokens:
            token = self.backend.convert_ids_to_tokens(token_id)
            # Decoders strip a text's leading space, so a dummy token goes first.
            text = self.backend.convert_tokens_to_string(["a", token])[1:]
            self._decoded_tokens[token_id] = _escape_bytes(token) if "\ufffd" in text else text
        return self._decoded_tokens[token_id]


def _attach_text(sentence: Sentence, encoding: _Encoding) -> Sentence:
    """Set a pre-tokenized sentence's decoded text, and detect its script if the row has none."""
    if sentence.token_ids is None:
        return sentence
    is_undetermined = sentence.script == detect_script("")
    script = detect_script(encoding.text) if is_undetermined else sentence.script
    return sentence._replace(text=encoding.text, script=script)


def _build_missing_template_error() -> SaedbError:
    return SaedbError(
        "The model's tokenizer has no chat template, which conversations and "
        f"{option('chat', True)} require. To run one column as plain text, pass "
        f"{option('text_column')}."
    )


@cache
def _build_byte_decoder() -> dict[str, int]:
    """Map each character of a byte-level BPE vocabulary to its byte."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {character: byte for byte, character in bytes_to_unicode().items()}


def _escape_bytes(token: str) -> str:
    """Decode a byte-level token, with backslash escapes for incomplete UTF-8 sequences."""
    byte_decoder = _build_byte_decoder()
    if not set(token) <= byte_decoder.keys():
        return token
    return bytes(byte_decoder[character] for character in token).decode(errors="backslashreplace")


def _hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
