"""Karne's "One Language, Two Scripts", on the paper's five Gemma 3 models.

    python examples/karne.py OUTPUT_DIRECTORY [SHEET]

The paper's sentences are not published, so without a SHEET this uses saedb's model-written ones.
Nor does the paper say whether its models were instruction-tuned; for those, replace `pt` with `it`
below. Gemma needs a Hugging Face token. An interrupted run resumes.
"""

import sys
from pathlib import Path

import saeml
from saeml.data.settings import DATA_DIRECTORY

LAYERS = {
    "270m": (5, 9, 12, 15),
    "1b": (7, 13, 17, 22),
    "4b": (9, 17, 22, 29),
    "12b": (12, 24, 31, 41),
    "27b": (16, 31, 40, 53),
}
SAES = [
    [f"gemma-scope-2-{size}-pt-res:layer_{layer}_width_65k_l0_medium" for layer in layers]
    for size, layers in LAYERS.items()
]


def run(
    output_directory,
    sheet=DATA_DIRECTORY / "triplets.tsv",
    saes=SAES,
    embeddings="sentence-transformers/LaBSE",
):
    """`saes` has a list for each model, whose layers are encoded in one forward pass."""
    sentences = Path(output_directory, "triplets.jsonl")
    store = Path(output_directory, "karne.saedb")
    saeml.triplets(sheet, output=sentences)
    for model_saes in saes:
        saeml.ingest(store, sentences, sae=model_saes)
    report_directory = Path(output_directory, "report")
    return saeml.open(store).study("scripts", report_directory, embeddings=embeddings)


if __name__ == "__main__":
    print(run(*sys.argv[1:]) if len(sys.argv) in (2, 3) else __doc__)
