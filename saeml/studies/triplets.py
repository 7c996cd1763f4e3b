"""`triplets`: convert a sheet in English and Serbian Cyrillic to the script study's input."""

from pathlib import Path
from typing import Any

from saeml.api.docstrings import document_common_parameters
from saeml.api.queries import PathLike
from saeml_ingest.inputs.read_options import FileFormat, InputSpec, ReadOptions


@document_common_parameters
def triplets(
    sheet: InputSpec,
    *,
    words: tuple[int, int] = (7, 13),
    encoding: str = "utf-8",
    header: bool | None = None,
    rows: str | None = None,
    read_as: FileFormat | None = None,
    output: PathLike | None = None,
) -> list[dict[str, Any]]:
    """Validate a sheet of sentence triplets, and add their Serbian Latin transliterations.

    An item is an original, a paraphrase and an unrelated sentence. It produces nine rows: those
    three in English, Serbian Latin and Serbian Cyrillic.

    Args:
        sheet: A file or a list of rows, with the columns en_original, en_paraphrase, en_random
            and the same for sr, in Cyrillic; or with the columns item, variant, en and sr.
        words: Minimum and maximum word count. An English sentence outside it causes a warning.
        header: Whether the sheet's first row is a header. A header is required.
        output: Write the rows to this file, as JSON Lines.

    Example:
        >>> rows = saeml.triplets("sheet.tsv")
        >>> len(rows), rows[0]["variant"], rows[0]["language"]
        (270, 'original', 'en')
    """
    from saeml.studies.triplet_reader import read_triplets
    from saeml_ingest.inputs.files import write_json_lines

    options = ReadOptions(encoding, header, rows=rows, read_as=read_as)
    sentences = read_triplets(sheet, words, options)
    if output:
        write_json_lines(Path(output), sentences, [sheet])
    return sentences
