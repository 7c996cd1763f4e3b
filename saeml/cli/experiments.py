"""Commands that build prompts, run experiments and write reports."""

from pathlib import Path
from typing import Any

import click

import saeml
from saeml.cli.options import define_command
from saeml.cli.output import add_result_output, print_lines, print_status
from saeml.store import STUDY_OPTIONS, Store, StudyName
from saeml_ingest.process import tune_process
from saeml_query.render.result import Result
from saeml_schema.errors import format_count

_OUTPUT_SETTINGS = {
    "names": ["-o", "--output"],
    "type": click.Path(path_type=Path),
    "help": "Write the rows to this file instead of standard output.",
}


def _print_rows(rows: list[dict[str, Any]], output: Path | None, noun: str) -> None:
    """Print `rows` as JSON Lines, unless they were written to `output`, and print the row count."""
    from saeml_ingest.inputs.files import format_json_line

    if not output:
        print_lines(format_json_line(row).encode() for row in rows)
    print_status(f"Made {format_count(len(rows), noun)}.")


@define_command(
    Store.study,
    skip=["name", *STUDY_OPTIONS["segments"]],
    out={"metavar": "DIRECTORY"},
    embeddings={
        "is_flag": False,
        "flag_value": "sentence-transformers/LaBSE",
        "metavar": "[MODEL]",
        "help": "Also check the sentences with an embedding model. Default MODEL: LaBSE.",
    },
)
def scripts(store: str, out: str, **arguments: Any) -> None:
    """Test whether features are the same across two writing systems (Karne).

    The sentences need the columns item, variant (original, paraphrase, random), language and
    script, which `saedb triplets` writes. A parallel corpus without variants also works.

    \b
        saedb study scripts study.saedb --out report
    """
    print_status(f"Wrote {saeml.open(store).study('scripts', out, **arguments)}")


@define_command(
    Store.study,
    skip=["name", *STUDY_OPTIONS["scripts"]],
    out={"metavar": "DIRECTORY"},
    low={"metavar": "LANGUAGES"},
)
def segments(store: str, out: str, **arguments: Any) -> None:
    """Find task (TF) and heading (HF) features in prompts (Cho and Hockenmaier).

    \b
        saedb study segments study.saedb --out report --low ar,hi,bn
    """
    print_status(f"Wrote {saeml.open(store).study('segments', out, **arguments)}")


@click.group(commands=[scripts, segments])
def study() -> None:
    """Write a study's report from a store, without a model."""


@define_command(saeml.triplets, "sheet", words={"type": (int, int)}, output=_OUTPUT_SETTINGS)
def triplets(sheet: str, **arguments: Any) -> None:
    """Validate a table of triplets, add Serbian Latin, and write the sentences as JSON Lines.

    SHEET has the columns en_original, en_paraphrase, en_random, sr_original, sr_paraphrase and
    sr_random, the last three in Cyrillic; or item, variant, en and sr.

    \b
        saedb triplets sheet.csv --output sentences.jsonl
    """
    _print_rows(saeml.triplets(sheet, **arguments), arguments["output"], "sentence")


@define_command(
    saeml.prompts,
    files={"metavar": "FILE..."},
    limit={"type": click.IntRange(0)},
    output=_OUTPUT_SETTINGS,
)
def prompts(files: tuple[str, ...], **arguments: Any) -> None:
    """Convert multiple-choice questions to segmented prompts, as JSON Lines.

    Reads the layouts of ARC, m-ARC, MMLU, MMMLU, Global-MMLU, Belebele, EXAMS and COPA. For
    another layout, pass its column names.

    \b
        saedb prompts questions.jsonl --language de --headings en --output de-ehp.jsonl
    """
    _print_rows(saeml.prompts(*files, **arguments), arguments["output"], "prompt")


@define_command(
    saeml.eval,
    skip=["tokenizer", "progress"],
    prompts={"metavar": "PROMPTS..."},
    model={"help": "A Hugging Face model ID or a directory."},
    name={"metavar": "CONDITION"},
    clamp={"metavar": "SET=VALUE"},
    at={"metavar": "SEGMENT"},
    seed={"type": click.IntRange(0)},
)
@click.option("--limit", type=click.IntRange(0), help="Maximum number of rows; 0 for all.")
@add_result_output
def eval(prompts: tuple[str, ...], limit: int | None, **arguments: Any) -> Result:
    """Measure a model's accuracy on prompts, optionally with ablation or steering.

    Rerunning an interrupted command resumes it.

    \b
        saedb eval de.jsonl de-ehp.jsonl --model google/gemma-2-2b-it --chat --store study.saedb
        saedb eval de.jsonl --model google/gemma-2-2b-it --store study.saedb --ablate tf
    """
    tune_process()
    return saeml.eval(*prompts, **arguments).limit(limit)


@define_command(
    saeml.steer,
    "prompts",
    skip=["progress"],
    out={"metavar": "FILE"},
    feature={"type": int},
    suppress={"type": int},
    alpha={"type": float},
    test={"metavar": "PROMPTS"},
    seed={"type": click.IntRange(0)},
)
@add_result_output
def steer(store: str, prompts: str, **arguments: Any) -> Result:
    """Tune steering by amplifying task features (ATF) on validation PROMPTS.

    As a control, random features of the same norm are tuned in the same way.

    \b
        saedb steer study.saedb de-validation.jsonl --out de.json
    """
    tune_process()
    return saeml.steer(store, prompts, **arguments)


@define_command(
    Store.explain,
    skip=["progress", "say"],
    url={"metavar": "URL"},
    explainer={"metavar": "MODEL"},
    feature={"type": int},
    limit={"type": click.IntRange(0)},
    seed={"type": click.IntRange(0)},
    key_variable={"metavar": "NAME"},
)
@add_result_output
def explain(store: str, **arguments: Any) -> Result:
    """Generate and score feature labels with a language model (autointerp).

    This sends excerpts of the store's texts to --url. A detection score of 0.5 is chance.
    Rerunning an interrupted command resumes it.

    \b
        saedb explain study.saedb --url http://127.0.0.1:8000/v1 --explainer my-model --limit 20
    """
    return saeml.open(store).explain(**arguments, say=print_status)


@define_command(saeml.demo, skip=["say"])
def demo(store: str | None, study: StudyName) -> None:
    """Try saedb on bundled texts, with toy SAEs that it trains first.

    No access token or GPU is needed. STORE defaults to demo.saedb, or demo-segments.saedb.

    \b
        saedb demo
    """
    tune_process()
    saeml.demo(store, study=study, say=click.echo)
