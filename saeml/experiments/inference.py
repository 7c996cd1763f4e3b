"""Check an experiment's model and SAE against the store, and run resumable, cached inference."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from saeml.api.queries import StoreReader
from saeml.experiments.multiple_choice.answer_parser import OPTION_LETTERS, strip_reasoning
from saeml.experiments.prompt_reader import Prompt
from saeml_schema.errors import SaedbError, cli_or_python, option, require_extra
from saeml_schema.format.manifest import Manifest
from saeml_schema.format.manifest_schema import Sae
from saeml_schema.progress import create_progress_bar
from saeml_schema.user_cache import get_cache_path

if TYPE_CHECKING:
    from saeml_ingest.model.generation import Intervention, TextGenerator
    from saeml_ingest.model.loader import ModelSpec
    from saeml_ingest.sae.loader import LoadedSae

# The default output limit is in characters, because a token limit would allow only a word or two
# in a finely tokenized language. An East Asian character counts as three letters. The token limit
# allows for the worst case: one token per byte, and four bytes per character.
_MAX_CHARS = 160
_MAX_TOKENS, _MAX_THINKING_TOKENS = 4 * _MAX_CHARS, 4096
_EAST_ASIAN_CHAR = re.compile("[\u3040-\u9fff\uac00-\ud7a3]")

# The generated text, or the log-probability of each option letter followed by the KL divergence.
_Output = str | list[float]


class InferenceOptions(NamedTuple):
    scoring: str  # generate or likelihood
    interventions: Sequence["Intervention"] = ()  # None stands for the unmodified model
    hook: str | None = None
    segment: str | None = None  # restricts the interventions to this segment's tokens
    new_tokens: int | None = None
    progress: bool | None = None


class Response(NamedTuple):
    prediction: str | None
    output: str | None = None
    log_probability: float | None = None  # of the correct option's letter
    kl: float | None = None  # KL divergence of the next token from the unmodified model's


def resolve_model_name(model: "ModelSpec") -> str:
    """Return the name of `model` in a store, without loading it."""
    require_extra("ingest", "torch", "transformers")
    from saeml_ingest.model.generation import resolve_name_and_location

    return resolve_name_and_location(model)[0]


def get_stored_bos(manifest: Manifest, model_name: str) -> bool | None:
    """Return whether the ingest prepended BOS to non-chat texts, or None for the tokenizer default.

    An SAE may require a BOS that the tokenizer omits, as GPT-2's SAEs do. Without it, activations
    in an experiment would differ from the stored ones.
    """
    model = manifest.models.get(model_name)
    return model.bos if model and not model.chat_template else None


def load_stored_sae(manifest: Manifest, sae: Sae, location: Any) -> "LoadedSae":
    """Load the weights of `sae` from `location`, or by default from their location at ingest."""
    require_extra("ingest", "torch", "transformers", "sae_lens")
    from saeml_ingest.model.hooks import has_residual_width
    from saeml_ingest.model.loader import resolve_device
    from saeml_ingest.run.recompute import build_stored_config
    from saeml_ingest.sae.loader import load_sae

    config = build_stored_config(manifest, sae, None, location, None)
    loaded_sae = load_sae(config.saes[0], resolve_device("cpu"), sae.hook)
    if sae.model_weights and loaded_sae.hash_weights() != sae.weights:
        raise SaedbError(f"The loaded SAE's weights differ from those of the stored {sae.name}.")
    if loaded_sae.metadata.hook_name_out:
        raise SaedbError(f"{sae.name} is a transcoder, whose decoder does not write to its hook.")
    if not has_residual_width(sae.hook):
        raise SaedbError(f"{sae.name} reads {sae.hook}, which is not in the residual stream.")
    return loaded_sae


def check_same_model(generator: "TextGenerator", name: str, hook: str, digest: str | None) -> None:
    """Raise unless the weights up to `hook` hash to `digest`. Without `digest`, compare `name`."""
    if not (generator.hash_weights(hook) == digest if digest else generator.name == name):
        actual = "a model with other weights" if generator.name == name else generator.name
        raise SaedbError(f"These features are for {name}, not for {actual}.")


def check_model_name_conflict(store: StoreReader, generator: "TextGenerator") -> None:
    """Raise if the store uses the model's name, which is a join key, for different weights."""
    sql = """SELECT hook, model_weights FROM saes WHERE model = $1
        UNION SELECT '', model_weights FROM outcomes WHERE model = $1"""
    for hook, digest in store.sql(sql, [generator.name]).fetchall():
        if digest not in (None, generator.hash_weights(hook)):
            raise SaedbError(
                f"The store has a different model named {generator.name}. Rename this one with "
                f"{cli_or_python('--model NAME=MODEL', 'model=(NAME, MODEL)')}."
            )


def run_inference(
    generator: "TextGenerator", prompts: Sequence[Prompt], options: InferenceOptions
) -> list[list[Response]]:
    """Return the responses, indexed by [intervention][prompt]."""
    if options.scoring == "likelihood":
        options = options._replace(new_tokens=None)  # unused, so it must not alter the cache key
    elif options.new_tokens is not None and options.new_tokens < 1:
        raise SaedbError(f"{option('new_tokens')} must be at least 1, got {options.new_tokens}.")
    runs = _compute_outputs(generator, prompts, options)
    return [list(map(_parse_output, prompts, outputs)) for outputs in runs]


def _parse_output(prompt: Prompt, output: _Output) -> Response:
    if isinstance(output, str):
        return Response(prompt.parse_prediction(output), output)
    prediction = OPTION_LETTERS[int(np.argmax(output[: prompt.n_options]))]
    return Response(prediction, None, output[OPTION_LETTERS.index(prompt.answer)], output[-1])


def _compute_outputs(
    generator: "TextGenerator", prompts: Sequence[Prompt], options: InferenceOptions
) -> list[list[_Output]]:
    """Run the model on the uncached prompts. The cache has one file per intervention."""
    fingerprint = generator.compute_fingerprint()
    run_key = f"{fingerprint} {options.scoring} {options.new_tokens} {generator.thinking}"
    paths = []
    for intervention in options.interventions:
        # A callable intervention must identify itself exactly in `str`, as `FeatureEdit` does.
        key = intervention.tobytes().hex() if isinstance(intervention, np.ndarray) else intervention
        suffix = "" if intervention is None else f"{options.hook} {options.segment} {key}"
        paths.append(get_cache_path("outputs", f"{run_key} {suffix}"))
    caches = [_read_cache(path) for path in paths]
    keys = [
        f"{prompt.text_md5}/{prompt.n_options}" + (f"/{prompt.spans}" if options.segment else "")
        for prompt in prompts
    ]
    prompts_by_key = dict(zip(keys, prompts, strict=True))
    if new_keys := [key for key in prompts_by_key if any(key not in cache for cache in caches)]:
        uncached_prompts = [prompts_by_key[key] for key in new_keys]
        with create_progress_bar(options.progress, " prompts", len(new_keys)) as bar:
            for indices, runs in _run_model(generator, uncached_prompts, options):
                for path, cache, outputs in zip(paths, caches, runs, strict=True):
                    entries = dict(zip((new_keys[i] for i in indices), outputs, strict=True))
                    cache |= entries
                    _append_cache(path, entries)
                bar.update(len(indices))
    return [[cache[key] for key in keys] for cache in caches]


def _run_model(
    generator: "TextGenerator", prompts: list[Prompt], options: InferenceOptions
) -> Iterator[tuple[list[int], Sequence[Sequence[_Output]]]]:
    from saeml_ingest.model.generation import GenerationRequest

    scoring, interventions, hook, segment, new_tokens, _ = options

    def should_stop(prompt: Prompt, output: str) -> bool:
        length = len(_EAST_ASIAN_CHAR.sub("...", strip_reasoning(output)))
        return (new_tokens is None and length >= _MAX_CHARS) or prompt.has_final_answer(output)

    requests = [
        GenerationRequest(prompt.text, prompt.location, partial(should_stop, prompt), prompt.spans)
        for prompt in prompts
    ]
    if scoring == "likelihood":
        letters = OPTION_LETTERS[: max(prompt.n_options for prompt in prompts)]
        return generator.compute_log_probs(requests, interventions, hook, letters, segment)
    max_tokens = new_tokens or (_MAX_THINKING_TOKENS if generator.thinking else _MAX_TOKENS)
    return generator.generate(requests, interventions, hook, max_tokens, segment)


def _read_cache(path: Path) -> dict[str, _Output]:
    entries: dict[str, _Output] = {}
    with suppress(OSError):
        for line in path.read_bytes().splitlines():
            with suppress(ValueError):  # a killed run may leave a truncated line
                entries |= json.loads(line)
    return entries


def _append_cache(path: Path, entries: dict[str, _Output]) -> None:
    with suppress(OSError):  # an unwritable cache only costs recomputation
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as file:
            file.write("\n" + json.dumps(entries))
