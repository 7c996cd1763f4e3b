"""Plain text reader: each line, each paragraph or the entire file is one text."""

import re
from collections.abc import Iterator

from saeml_ingest.inputs.read_options import TextUnit
from saeml_ingest.inputs.rows import Row, take_lines
from saeml_ingest.inputs.sentences import MAX_TEXT_CHARACTERS
from saeml_schema.errors import SaedbError, option

MARKDOWN_SUFFIXES = frozenset({".md", ".markdown", ".mdx", ".qmd", ".rmd"})
PROSE_SUFFIXES = MARKDOWN_SUFFIXES | {".rst", ".adoc", ".tex"}
CODE_SUFFIXES = frozenset(
    """.py .pyi .pyx .r .jl .m .sh .bash .zsh .ps1 .bat .c .h .cc .cpp .cxx .hpp .cu .cuh .java
    .kt .scala .go .rs .swift .zig .js .mjs .cjs .jsx .tsx .vue .svelte .css .scss .rb .php .lua
    .hs .ex .exs .erl .clj .dart .sql .proto .lean .sol .f90""".split()  # noqa: SIM905
)
_FENCE = re.compile(r"\s*(`{3,}(?!.*`)|~{3,})")


def read_plain_text(
    lines: Iterator[str], filename: str, unit: TextUnit, is_markdown: bool
) -> Iterator[Row]:
    """Yield a row for each text, numbered by its first line. `lines` keep their line endings."""
    if unit == "line":
        for number, line in enumerate(lines, 1):
            yield Row(number, f"{filename}, line {number}", {"text": line.rstrip("\r\n")})
        return
    blocks = _iter_paragraphs(lines, is_markdown) if unit == "paragraph" else [(1, lines)]
    for number, block in blocks:
        location, head = f"{filename}, line {number}", take_lines(block, MAX_TEXT_CHARACTERS)
        if sum(map(len, head)) > MAX_TEXT_CHARACTERS:
            smaller_unit = option("text_unit", "line" if unit == "paragraph" else "paragraph")
            raise SaedbError(
                f"{location}: the {unit} has over {MAX_TEXT_CHARACTERS:,} characters. "
                f"Split it with {smaller_unit}."
            )
        text = "\n".join(line.rstrip("\r\n") for line in head).rstrip("\n")
        yield Row(number, location, {"text": text})


def _iter_paragraphs(
    lines: Iterator[str], is_markdown: bool
) -> Iterator[tuple[int, Iterator[str]]]:
    """Yield each paragraph's first line number and lines, which the caller must consume."""
    numbered_lines = enumerate(lines, 1)

    def iter_block(line: str) -> Iterator[str]:
        fence = ""  # a blank line inside a fenced code block does not end the paragraph
        while line and (fence or not line.isspace()):
            yield line
            if is_markdown and (match := _FENCE.match(line)):
                is_closing = match[1] == line.strip() and match[1].startswith(fence)
                fence = ("" if is_closing else fence) if fence else match[1]
            _, line = next(numbered_lines, (0, ""))

    return ((number, iter_block(line)) for number, line in numbered_lines if not line.isspace())
