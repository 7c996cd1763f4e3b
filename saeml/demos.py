"""`demo`: an end-to-end study on model-written texts and toy SAEs."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, get_args

import saeml
from saeml.api.queries import PathLike
from saeml.data.settings import DATA_DIRECTORY
from saeml.store import Store, StudyName
from saeml_ingest.process import preserve_environment
from saeml_query.arguments import check_choice
from saeml_schema.errors import require_extra

_ENCODER_MODEL = "FacebookAI/xlm-roberta-base"
_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOY_NOTICE = "These SAEs are toys, trained in seconds on model-written texts. Draw no conclusions."

Printer = Callable[[str], object]
Rows = list[dict[str, Any]]


@preserve_environment()
def demo(
    store: PathLike | None = None, *, study: StudyName = "scripts", say: Printer = print
) -> Store:
    """Run an end-to-end study on bundled texts, with toy SAEs that it trains first.

    It downloads a small model, and needs no access token or GPU. The SAEs, inputs and report are
    written to a directory beside the store.

    Args:
        store: The store to create. Default: demo.saedb, or demo-segments.saedb.
        study: The study to run.
        say: Callback that receives each message, such as a logger's `info`.

    Example:
        >>> store = saeml.demo()  # doctest: +SKIP
    """
    from saeml_schema.write.writer import check_can_create

    is_scripts = check_choice("study", study, get_args(StudyName)) == "scripts"
    require_extra("ingest", "torch", "transformers", "sae_lens")
    root = Path(store or ("demo.saedb" if is_scripts else "demo-segments.saedb")).expanduser()
    check_can_create(root)
    directory = root.resolve().with_name(f"{root.resolve().name}-files")
    run_demo = _run_script_demo if is_scripts else _run_segment_demo
    demo_store, suggestions = run_demo(root, directory, say)
    say(f"\nThe study's report: {demo_store.study(study, directory / 'report')}")
    say("\nNext, try:")
    for command in ["explore {}", "info {}", *suggestions]:
        say(f"  saedb {command.format(shlex.quote(str(root)))}")
    return demo_store


class _ToySaes(NamedTuple):
    model: str
    layers: tuple[int, ...]
    width: int  # at most a tenth of the corpus's tokens
    k: int
    tokens: int
    chat: bool


_ENCODER_SAES = _ToySaes(_ENCODER_MODEL, (3, 7, 10), width=352, k=6, tokens=24_576, chat=False)
_CHAT_SAES = _ToySaes(_CHAT_MODEL, (14,), width=768, k=24, tokens=65_536, chat=True)


def _train_and_ingest(
    root: Path, directory: Path, corpus: Path | Rows, saes: _ToySaes, say: Printer
) -> Store:
    """Train the SAEs that an earlier run has not left in `directory`, then ingest `corpus`."""
    say(f"Training SAEs on {saes.model}, which is downloaded on first use.\n{_TOY_NOTICE}")
    from saeml_ingest.model.loader import load_tokenizer

    tokenizer = load_tokenizer(saes.model)  # once, since XLM-R's takes seconds to load
    paths = {layer: directory / f"toy-{layer}" for layer in saes.layers}
    for layer, path in paths.items():
        if not path.exists():
            summary = saeml.train(
                path,
                corpus,
                model=saes.model,
                tokenizer=tokenizer,
                layer=layer,
                width=saes.width,
                k=saes.k,
                tokens=saes.tokens,
                chat=saes.chat,
            )
            say(f"Layer {layer}: held-out explained variance {summary.explained_variance:.2f}.")
    store = saeml.ingest(root, corpus, sae=[*paths.values()], tokenizer=tokenizer, chat=saes.chat)
    say(f"Ingested {store.headline}.")
    return store


def _run_script_demo(root: Path, directory: Path, say: Printer) -> tuple[Store, list[str]]:
    corpus_path = directory / "triplets.jsonl"
    saeml.triplets(DATA_DIRECTORY / "triplets.tsv", output=corpus_path)
    store = _train_and_ingest(root, directory, corpus_path, _ENCODER_SAES, say)

    left, right = "language = 'sr' AND script = 'Latn'", "script = 'Cyrl'"
    on = ["item", "variant"]
    say(
        "\nThe same Serbian sentence in Latin and in Cyrillic, against mismatched sentences "
        "(baseline).\nThis pools the features of all tokens. The report follows the paper, which "
        "uses only the last token.\n"
    )
    say(repr(store.jaccard(left, right, on, pool="any")))
    feature = store.shared(left, right, on, layer=7, limit=1).rows()[0]["feature"]
    pair_flags = f'--left "{left}" --right "{right}" --on item,variant'
    return store, [
        f"query jaccard {{}} {pair_flags} --pool any",
        f"query shared {{}} {pair_flags} --limit 3",
        f"query top {{}} {feature} --layer 7 --html feature.html",
        "query similar {} 3 --layer 7 --limit 5",
        'sql {} "SELECT layer, script, avg(value) FROM activations GROUP BY ALL ORDER BY ALL"',
    ]


def _run_segment_demo(root: Path, directory: Path, say: Printer) -> tuple[Store, list[str]]:
    from saeml_ingest.inputs.files import read_rows

    questions: dict[str, Rows] = {}
    for row in read_rows(DATA_DIRECTORY / "questions.tsv"):
        questions.setdefault(row.values.pop("language"), []).append(row.values)

    def build_prompts(**options: Any) -> Rows:
        # Skip English if `options` sets `headings` or `instruction` to "en", which is a no-op.
        includes_english = "reminder" in options or not options
        return [
            prompt
            for language, rows in questions.items()
            if language != "en" or includes_english
            for prompt in saeml.prompts(rows, language=language, **options)
        ]

    corpus = build_prompts() + build_prompts(reminder=True)
    store = _train_and_ingest(root, directory, corpus, _CHAT_SAES, say)
    zero_shot = "condition = 'ZS'"
    say(f"\nTask features (TF), in prompts where {zero_shot}:\n")
    say(repr(store.tf(by="language", count=True, where=zero_shot)))

    say("\nEvaluating the model. A model this small scores near chance.\n")
    prompts = build_prompts() + build_prompts(headings="en") + build_prompts(instruction="en")
    prompts += build_prompts(headings="en", instruction="en")
    say(repr(saeml.eval(prompts, model=_CHAT_MODEL, chat=True, score="likelihood", store=store)))
    return store, [
        f'query tf {{}} --where "{zero_shot}" --by language --limit 3',
        "query show {} 0 8 --html prompts.html",
        "sql {} \"SELECT language, prediction, answer FROM outcomes WHERE condition = 'ZS'\"",
    ]
