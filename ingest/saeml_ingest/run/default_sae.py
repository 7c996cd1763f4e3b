"""Selects and announces the recommended SAE, for an ingest that names only a model."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

from saeml_ingest.inputs.read_options import InputSpec, ReadOptions
from saeml_ingest.run.config import EncoderConfig
from saeml_ingest.sae import catalog
from saeml_schema.errors import SaedbError, cli_or_python, option, resolve_options

_BYTES_PER_PARAMETER = 4


def select_default_sae(
    config: EncoderConfig, inputs: Iterable[InputSpec], options: ReadOptions
) -> str:
    """Return the `release:id` that `saes` recommends for `config.model`."""
    from saeml_ingest.model import loader

    if config.model is None:
        raise SaedbError(
            f"Pass {option('model')}, to use its recommended SAE, or choose one with "
            f"{option('sae')}. For the published SAEs, run: "
            f"{cli_or_python('saedb saes', 'saeml.saes()')}"
        )
    location = loader.parse_model_spec(config.model)[1]
    # A directory may hold a tuned model under its base model's name, unless it is in the Hub cache.
    name = loader.to_portable_name(location)
    is_local = Path(location).is_dir() and "/" not in name
    if is_local or not (model := catalog.find_published_model(name)):
        paths = [os.fspath(spec) for spec in inputs if isinstance(spec, str | os.PathLike)]
        command = catalog.format_train_command(location, paths, options.text_column)
        raise catalog.build_no_sae_error(location, command)
    if config.hook:
        raise SaedbError(f"{option('hook')} overrides an SAE's hook, so it needs {option('sae')}.")

    sae = catalog.list_published_saes(model)[0]
    size = "The size of its download is unknown."
    if (byte_count := catalog.query_download_bytes(sae.entry)) is not None:
        size = f"Its download is {byte_count / 1e6:,.0f} MB." if byte_count else "It is cached."
    elif sae.width:
        hidden_size = loader.load_config(location, config.revision).get_text_config().hidden_size
        byte_count = 2 * sae.width * hidden_size * _BYTES_PER_PARAMETER
        size = f"Its download is about {byte_count / 1e6:,.0f} MB, unless it is cached."
    kind = "transcoder" if sae.site == "transcoder" else "SAE"
    command = cli_or_python(f"saedb saes --model {model}", f"saeml.saes(model={model!r})")
    message = (
        f"Using the recommended {kind} for {model}: {sae.entry}. {size}\n"
        f"To choose another, pass {option('sae')} with an id from: {command}"
    )
    print(resolve_options(message), file=sys.stderr)
    return str(sae.entry)
