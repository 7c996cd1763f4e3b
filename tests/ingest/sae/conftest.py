import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from sae_lens.loading import pretrained_sae_loaders as loaders
from sae_lens.loading.pretrained_saes_directory import (
    get_repo_id_and_folder_name,
)
from safetensors.torch import load_file, save_file

from saeml_ingest.sae import checkpoint_formats


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Mock the Hub, and return a function that publishes a release's files to it."""

    def download(repo_id, filename, subfolder=None, **_):
        if not (path := tmp_path / repo_id / (subfolder or "") / filename).exists():
            raise LocalEntryNotFoundError(filename)
        return str(path)

    def get_shapes(repo_id, filename):
        return {
            name: list(tensor.shape)
            for name, tensor in load_file(download(repo_id, filename)).items()
        }

    def download_snapshot(repo_id, allow_patterns, revision, dry_run=False):
        source, cache = tmp_path / repo_id / (revision or ""), tmp_path / "cache" / repo_id
        files = [file for pattern in allow_patterns for file in source.glob(pattern)]
        if dry_run:
            return [SimpleNamespace(filename=file.relative_to(source).as_posix()) for file in files]
        for file in files:
            (target := cache / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, target)
        return str(cache)

    def publish(spec, files):
        directory = tmp_path.joinpath(*get_repo_id_and_folder_name(*spec.split(":")))
        for name, content in files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            if name.endswith(".json"):
                (directory / name).write_text(json.dumps(content))
            elif name.endswith(".pt"):
                torch.save(content, directory / name)
            elif name.endswith(".npz"):
                np.savez(
                    directory / name, **{key: tensor.numpy() for key, tensor in content.items()}
                )
            else:
                save_file(
                    {key: tensor.contiguous() for key, tensor in content.items()}, directory / name
                )
        return directory

    monkeypatch.setattr(loaders, "hf_hub_download", download)
    monkeypatch.setattr(checkpoint_formats, "snapshot_download", download_snapshot)
    monkeypatch.setattr(loaders, "get_safetensors_tensor_shapes", get_shapes)
    return publish
