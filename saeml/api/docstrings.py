"""Reads the `Args:` section of docstrings, and documents the parameters that functions share."""

import inspect
import re
from collections.abc import Callable
from typing import TypeVar

F = TypeVar("F", bound=Callable[..., object])

_ARGS_ENTRY = re.compile(r"^    \*?(\w+): (.*(?:\n {8}.*)*)", re.M)
# Line breaks in these descriptions are kept in the docstring, for `help()`.
_COMMON_PARAMETER_DOCS = {
    "where": "Use only the sentences that satisfy this SQL condition.",
    "sae": "Use only the SAE of this name.",
    "layer": "Use only the SAEs of this layer.",
    "segment": "Use only the tokens covered by a span of this name.",
    "special": "Include special tokens, such as EOS and those that a chat template adds.",
    "only": "Use only the features of this saved set.",
    "without": "Exclude the features of this saved set.",
    "limit": "Maximum number of rows per SAE and group; 0 for all.",
    "feature": "Feature index.",
    "sentence": "Sentence ID.",
    "text": "A new text to use instead of a stored sentence. It is run through the model,\n"
    "which needs the ingest extra, and is not stored.",
    "pattern": "Whole words or, in a script written without spaces, any substring.",
    "regex": "Treat the pattern as a regular expression, which may match inside words.",
    "case": "Match case-sensitively.",
    "left": "SQL condition that selects the left group of sentences.",
    "right": "SQL condition that selects the right group of sentences.",
    "on": "Join key: pair left and right sentences that have the same value in this column.",
    "by": "Group the rows by this column.",
    "pool": "How to pool a feature over a sentence's tokens: last token (last), maximum (any\n"
    "or max), mean, or last token that is not punctuation (last-word).",
    "threshold": "A feature counts as active only where its activation exceeds this value.",
    "max_density": "Exclude the features that fire on more than this fraction of all tokens.",
    "unlike": "Compute the baseline only from sentences that differ in this column.",
    "cluster": "Treat sentences with the same value in this column as dependent, as for a\n"
    "document or an author. Tests and intervals then count clusters, not sentences.",
    "covariate": "Also adjust for this column: linearly if it is numeric, else by its values.",
    "ignore_length": "Do not adjust for the sentences' lengths in tokens.",
    "target_type": "Whether the target holds classes or numbers. Default: inferred from it.",
    "per_pair": "Return the Jaccard index of each pair instead of the mean.",
    "retrieval": "Add top-1 retrieval accuracy: how often a left sentence is more similar to\n"
    "its paired sentence than to any other.",
    "fdr": "False discovery rate (Benjamini-Hochberg) at which a feature is significant.",
    "significant": "Return only the significant features.",
    "top": "Consider only this many of the most frequently active features; 0 for all.",
    "p": "Keep the features whose focus ratio exceeds this value.",
    "average": "Average the ratio over the sentences where the feature fires (firing), over\n"
    "all sentences (all), or over tokens (pooled).",
    "count": "Return the number of matching features instead of the features.",
    "seed": "Random seed.",
    "revision": "Model revision: a branch, tag or commit.",
    "sae_from": "The SAE's directory or release:id, if it has moved since the ingest.",
    "device": "Torch device, such as cpu, cuda:1 or mps. Default: the best available.",
    "dtype": "Precision in which the model runs. Default: float32.",
    "lossless": "Store all 23 mantissa bits of each activation instead of 10.",
    "encoding": "Character encoding of text files, such as cp1250 or utf-16.",
    "header": "Whether a table's first row is a header. Without one, the columns are named\n"
    "1, 2, 3 and so on.",
    "rows": "Location of the rows: a JSON key, XML element, Excel sheet or dataset split.",
    "read_as": "Input file format. Default: inferred from the file extension.",
    "column_type": "A column's type, as NAME=TYPE: text, integer, float, boolean, date or\n"
    "timestamp. Default: the stored column's type, or else inferred from the values.",
    "decimal": "Decimal separator of the input's numbers. Default: inferred.",
    "date_format": "Format of the input's dates, such as %d/%m/%Y. Default: inferred.",
    "progress": "Whether to show a progress bar. Default: only on a terminal.",
}
# Overrides of `_COMMON_PARAMETER_DOCS`, by parameter name and type annotation.
_DOCS_BY_TYPE = {
    ("sae", str | None): "The SAE's name, if the store has several.",
    ("layer", int | None): "Select the SAE by its layer instead of its name.",
    ("threshold", float | None): "Count only values above this. Default: all nonzero values.",
}


def parse_parameter_docs(function: Callable[..., object]) -> dict[str, str]:
    """Return each entry of the docstring's `Args:` section as one line, by parameter name."""
    section = (inspect.getdoc(function) or "").partition("Args:\n")[2].partition("\n\n")[0]
    return {name: " ".join(text.split()) for name, text in _ARGS_ENTRY.findall(section)}


def document_common_parameters(function: F) -> F:
    """Append each undocumented common parameter of `function` to its `Args:` section."""
    docstring, existing_docs = inspect.getdoc(function) or "", parse_parameter_docs(function)
    if not existing_docs:
        docstring = docstring.replace("\n\nExample:", "\n\nArgs:\n\nExample:")
    entries = ""
    for name, parameter in inspect.signature(function).parameters.items():
        if name in _COMMON_PARAMETER_DOCS and name not in existing_docs:
            text = _DOCS_BY_TYPE.get((name, parameter.annotation), _COMMON_PARAMETER_DOCS[name])
            entries += f"\n    {name}: " + text.replace("\n", "\n        ")
    function.__doc__ = re.sub(r"\nArgs:(\n .*)*", lambda args: args[0] + entries, docstring)
    return function
