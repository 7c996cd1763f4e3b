"""`Batch`: sentences with their tokens and activations, the unit that is appended to a store."""

from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
from scipy.sparse import csc_array, csr_array

from saeml_schema.errors import SaedbError, option
from saeml_schema.format.csr_block import MAX_SHARD_ACTIVATIONS, round_values
from saeml_schema.format.id_ranges import compute_offsets, expand_ranges
from saeml_schema.format.manifest_schema import Model, Sae
from saeml_schema.format.table_schemas import parse_columns, to_arrow_schema

TOKEN_SCHEMA = to_arrow_schema(
    parse_columns("token_id INTEGER, token VARCHAR, start INTEGER, stop INTEGER, special BOOLEAN")
)


@dataclass(frozen=True)
class Batch:
    texts: pa.Table  # `_key`, `text`, `language`, `script`, `source`, `line`, and user columns
    spans: pa.Table  # `sentence` is a row index into `texts`, since IDs are not assigned yet
    model: Model
    lengths: np.ndarray  # the token count of each sentence
    tokens: pa.Table  # TOKEN_SCHEMA, in sentence order
    saes: list[Sae]
    activations: dict[str, csr_array] = field(default_factory=dict)  # by SAE: tokens x features
    # The same matrices in CSC format with sorted indices, if the encoder produced them.
    activations_csc: dict[str, csc_array] = field(default_factory=dict)

    def replace_activations(
        self, activations: dict[str, csr_array], activations_csc: dict[str, csc_array] | None = None
    ) -> "Batch":
        return replace(self, activations=activations, activations_csc=activations_csc or {})

    def get_token_indices(self, rows: np.ndarray) -> np.ndarray:
        """Return the indices into `tokens` of the sentences at `rows` of `texts`."""
        return expand_ranges(compute_offsets(self.lengths)[rows], self.lengths[rows])

    def describe_row(self, row: int) -> str:
        source, line, text = (self.texts[name][row].as_py() for name in ("source", "line", "text"))
        return f"{source}, row {line} ({text[:40]!r})"

    def build_storage_csr(self, sae: Sae) -> csr_array:
        """Return the activations of `sae` as they are stored: finite, non-zero, sorted, rounded."""
        matrix = csr_array(self.activations[sae.name], dtype=np.float32)
        if matrix.shape != (len(self.tokens), sae.width):
            raise SaedbError(
                f"The activations of {sae.name} have shape {matrix.shape}, "
                f"expected {len(self.tokens)} tokens by {sae.width} features."
            )
        if matrix.nnz > MAX_SHARD_ACTIVATIONS:
            raise SaedbError(
                f"The batch has {matrix.nnz:,} activations of {sae.name}, "
                f"but one append holds at most {MAX_SHARD_ACTIVATIONS:,}."
            )
        if not (matrix.has_canonical_format and matrix.data.all()):
            matrix = matrix.copy()
            matrix.sum_duplicates()
            matrix.eliminate_zeros()
        if len(non_finite_indices := np.flatnonzero(~np.isfinite(matrix.data))):
            token_index = np.searchsorted(matrix.indptr, non_finite_indices[0], side="right") - 1
            raise self.build_non_finite_error(sae.name, int(token_index))
        values = matrix.data if sae.lossless else round_values(np.ascontiguousarray(matrix.data))
        return csr_array((values, matrix.indices, matrix.indptr), shape=matrix.shape)

    def build_storage_csc(self, sae: Sae, storage_csr: csr_array) -> csc_array | None:
        """Return `storage_csr` as CSC, if `activations_csc` has a matrix with the same entries."""
        matrix = self.activations_csc.get(sae.name)
        if matrix is None or (matrix.shape, matrix.nnz) != (storage_csr.shape, storage_csr.nnz):
            return None
        values = np.ascontiguousarray(matrix.data, np.float32)
        values = values if sae.lossless else round_values(values)
        return csc_array((values, matrix.indices, matrix.indptr), shape=matrix.shape)

    def build_non_finite_error(self, sae_name: str, token_index: int) -> SaedbError:
        row = int(np.searchsorted(compute_offsets(self.lengths), token_index, side="right")) - 1
        is_float16 = self.model.dtype == "float16"
        hint = f" Use {option('dtype', 'float32')} or bfloat16." if is_float16 else ""
        return SaedbError(f"{sae_name} produced NaN or infinity in {self.describe_row(row)}.{hint}")
