"""Cho and Hockenmaier's study of instruction and heading features, on the paper's three models.

    python examples/cho_hockenmaier.py OUTPUT_DIRECTORY

As in the paper, features are found on ARC-Challenge's training set, steering is tuned on each
language's validation set, and accuracy is measured on the test sets of ARC and of MMLU's STEM
subjects. MMMLU has no validation set, so it takes the steering that was tuned on ARC. The prompts
are saedb's own, since the paper's are not printed. The models need a Hugging Face token. An
interrupted run resumes.
"""

import sys
from pathlib import Path

import saeml

# Each model's middle-layer SAE, and the languages that the paper counts as low-performing for it.
MODELS = {
    "google/gemma-2-2b-it": (
        "gemma-scope-2b-pt-res-canonical:layer_13/width_16k/canonical",
        "ar,hi,bn",
    ),
    "google/gemma-2-9b-it": (
        "gemma-scope-9b-it-res-canonical:layer_20/width_16k/canonical",
        "id,ar,hi,bn",
    ),
    "meta-llama/Llama-3.1-8B-Instruct": ("llama_scope_lxr_8x:l15r_8x", "ar,hi,bn"),
}
LOCALES = {
    "de": "DE_DE",
    "zh": "ZH_CN",
    "es": "ES_LA",
    "fr": "FR_FR",
    "pt": "PT_BR",
    "id": "ID_ID",
    "ar": "AR_XY",
    "hi": "HI_IN",
    "bn": "BN_BD",
}
# Besides the plain prompt: English headings (EHP), an English instruction (ETI), and both.
CONDITIONS = [{"headings": "en"}, {"instruction": "en"}, {"headings": "en", "instruction": "en"}]


def get_dataset(benchmark, language, split):
    if benchmark == "arc":
        name = (
            "allenai/ai2_arc:ARC-Challenge"
            if language == "en"
            else f"alexandrainst/m_arc:{language}"
        )
    else:
        name = "cais/mmlu:all" if language == "en" else f"openai/MMMLU:{LOCALES[language]}"
    return f"hf:{name}:{split}"


def run(
    output_directory,
    model,
    sae,
    low_languages,
    languages=("en", *LOCALES),
    get_dataset=get_dataset,
    **steer_options,
):
    """Return one model's two reports. Each benchmark's outcomes are saved in a separate store."""

    def build_prompts(benchmark, language, split, **options):
        questions = get_dataset(benchmark, language, split)
        return saeml.prompts(questions, language=language, stem=benchmark == "mmlu", **options)

    training = [row for language in languages for row in build_prompts("arc", language, "train")]
    training += build_prompts("arc", "en", "train", reminder=True)
    features = saeml.ingest(
        Path(output_directory, "features.saedb"), training, model=model, sae=sae, chat=True
    )
    for language in languages:  # English too: its headings are English already
        validation = build_prompts("arc", language, "validation", headings="en")
        features.steer(validation, Path(output_directory, f"{language}.json"), **steer_options)

    report_paths = []
    for benchmark in ("arc", "mmlu"):
        store = saeml.pull(features.path, Path(output_directory, f"{benchmark}.saedb"))
        for language in languages:
            conditions = [{}, *CONDITIONS] if language != "en" else [{}]
            prompt_sets = [
                build_prompts(benchmark, language, "test", **condition) for condition in conditions
            ]
            saeml.eval(*prompt_sets, model=model, chat=True, store=store)
            steering_path = Path(output_directory, f"{language}.json")
            validation_hashes = {
                row["question_hash"] for row in build_prompts("arc", language, "validation")
            }
            held_out = [
                row
                for row in build_prompts(benchmark, language, "test", headings="en")
                if row["question_hash"] not in validation_hashes
            ]
            saeml.eval(held_out, model=model, steer=steering_path, control=True, store=store)
        report_directory = Path(output_directory, f"{benchmark}-report")
        report_paths.append(store.study("segments", report_directory, low=low_languages))
    return report_paths


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    for model, (sae, low_languages) in MODELS.items():
        print(*run(Path(sys.argv[1], model.partition("/")[2]), model, sae, low_languages), sep="\n")
