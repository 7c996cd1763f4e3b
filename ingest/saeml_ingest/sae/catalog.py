"""Describes the published SAEs, and recommends one per model. It does not import torch."""

import glob
import re
import shlex
from collections import defaultdict
from difflib import get_close_matches
from functools import cache
from math import log2
from typing import NamedTuple

from saeml_ingest.sae.registry import RegistryEntry, list_entries
from saeml_schema.errors import SaedbError, cli_or_python, format_list, option

RELATIVE_DEPTH = 0.6  # of the default layer, for a recommendation and for training
_PREFERRED_WIDTH, _MAX_MODERATE_WIDTH, _PREFERRED_L0 = 16_384, 81_920, 60

# The Hub names of the models that the registry lists under a short name, as (pattern, template).
_HUB_NAME_RULES = [
    ("gpt2-small", "openai-community/gpt2"),
    ("mistral-7b", "mistralai/Mistral-7B-v0.1"),
    ("gemma-.*", r"google/\g<0>"),
    ("pythia-.*", r"EleutherAI/\g<0>"),
    ("qwen3-(.*)b", r"Qwen/Qwen3-\1B"),
]
# Patterns in `release:id`. The first match applies, and the default is the residual stream.
_SITE_PATTERNS = {
    "transcoder": r"transcoder|clt|mlp\.hook_in",
    "attention": "-att|hook.z|_lxa_",
    "mlp": "mlp|_lxm_",
    "embedding": "embed",
}
# Hyperparameter sweeps, and architectures that studied a method and are slow to encode with.
_EXPERIMENTAL_RELEASE = re.compile("sae_?bench|-ajt|feature-splitting|temporal|befond|snap")
_WIDTH_BY_RELEASE = {"gpt2-small-res-jb": 24_576}


class PublishedSae(NamedTuple):
    entry: RegistryEntry
    site: str
    width: int | None  # None if the registry's names do not include it


@cache
def _to_hub_name(model: str) -> str:
    for pattern, template in _HUB_NAME_RULES:
        if match := re.fullmatch(pattern, model):
            return match.expand(template)
    return model


def _parse_width(entry: RegistryEntry) -> int | None:
    """The registry has no widths, but most names include one: 16k, 1m, 2pow14 or 24576."""
    names = f"{entry} {entry.neuronpedia_id} {entry.hub_path[1]}"
    if match := re.search(r"2pow(\d+)", names):
        return 1 << int(match[1])
    if match := re.search(r"width_(\d+)m", names):
        return int(match[1]) << 20
    if match := re.search(r"(?:width_|[-_]w?)(\d+)k(?![a-z])", names):
        thousands = int(match[1])  # 65k is 65,536 and 32k is 32,768, but 80k is 81,920
        power_of_two = 1 << round(log2(thousands * 1000))
        return power_of_two if power_of_two // 1000 == thousands else thousands * 1024
    if match := re.search(r"(?:hook_[a-z_]+_|_ds)(\d{3,})", names):
        return int(match[1])
    return _WIDTH_BY_RELEASE.get(entry.release)


@cache
def _group_entries_by_model() -> dict[str, list[RegistryEntry]]:
    groups = defaultdict(list)
    for entry in list_entries():
        groups[_to_hub_name(entry.resolve_model_name())].append(entry)
    return dict(sorted(groups.items(), key=lambda item: item[0].lower()))


def list_models() -> list[str]:
    return list(_group_entries_by_model())


def find_published_model(name: str) -> str | None:
    """Return the Hub name for `name`, which may omit the owner, if the model has an SAE."""
    name = _to_hub_name(name.lower()).lower() if "/" not in name else name.lower()
    models = (m for m in list_models() if name in (m.lower(), m.lower().partition("/")[2]))
    return next(models, None)


def format_train_command(model: str, paths: list[str], text_column: str | int | None) -> str:
    words = ["saedb", "train", "my-sae", *(paths or ["INPUT"]), "--model", model]
    arguments = ["'my-sae'", *(map(repr, paths) if paths else ["texts"]), f"{model=}"]
    if text_column is not None:
        words += ["--text-column", str(text_column)]
        arguments.append(f"{text_column=}")
    return cli_or_python(shlex.join(words), f"saeml.train({', '.join(arguments)})")


def build_no_sae_error(name: str, train_command: str) -> SaedbError:
    """List the models whose names contain `name`, or else the most similar ones."""
    models = {model.lower().partition("/")[2]: model for model in list_models()}
    stem = name.lower().rstrip("/").rpartition("/")[2]
    closest = [key for key in models if stem in key] or get_close_matches(stem, models, 5, 0.7)
    hint = (
        f" Did you mean {format_list(models[key] for key in closest)}? "
        f"To use a base model's SAE on a tuned model, pass it with {option('sae')}."
    )
    return SaedbError(
        f"There is no published SAE for the model {name}.{hint if closest else ''}\n"
        f"{'Otherwise, to' if closest else 'To'} train one, run: {train_command}"
    )


def list_published_saes(model: str) -> list[PublishedSae]:
    """Return the SAEs of the Hub name `model`, from the most to the least recommended."""
    saes = []
    for entry in _group_entries_by_model()[model]:
        sites = (site for site, pattern in _SITE_PATTERNS.items() if re.search(pattern, str(entry)))
        saes.append(PublishedSae(entry, next(sites, "residual"), _parse_width(entry)))
    # The registry has no model depths, but most models have an SAE at or near the last layer.
    layer_count = 1 + max(sae.entry.layer or 0 for sae in saes)

    def get_rank(sae: PublishedSae) -> tuple[float, ...]:
        entry, width = sae.entry, sae.width or _MAX_MODERATE_WIDTH
        preceding_layers = (entry.layer or 0) + ("resid_pre" not in entry.id)
        return (
            sae.site != "residual",
            bool(_EXPERIMENTAL_RELEASE.search(entry.release)),
            entry.neuronpedia_id is None,
            width > _MAX_MODERATE_WIDTH,
            abs(preceding_layers - RELATIVE_DEPTH * layer_count),
            abs(log2(width / _PREFERRED_WIDTH)),
            "canonical" not in entry.id,
            abs(log2((entry.l0 or _PREFERRED_L0) / _PREFERRED_L0)),
        )

    return sorted(saes, key=get_rank)


def query_download_bytes(entry: RegistryEntry) -> int | None:
    """Return the size of the SAE's uncached files, or None if the Hub does not report it."""
    from huggingface_hub import snapshot_download

    repo_id, path = entry.hub_path
    patterns = [glob.escape(path), f"{glob.escape(path)}/*"]
    try:
        files = snapshot_download(
            repo_id,
            repo_type=entry.repo_type,
            allow_patterns=patterns,
            ignore_patterns="*examples*",  # Gemma Scope 2's, which sae-lens does not download
            dry_run=True,
        )
    except Exception:  # the type depends on the HTTP client; loading the SAE reports the cause
        return None
    return sum(file.file_size or 0 for file in files if file.will_download) if files else None
