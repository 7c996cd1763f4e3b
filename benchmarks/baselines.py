"""The baselines for ingest: an optimized PyTorch loop, and Delphi's `LatentCache`.

Each returns `{layer: (token_count, batches)}`, where a batch is COO `(values, rows, features)`.
"""

import contextlib
import io
from functools import partial

import numpy as np
import torch
from scipy.sparse import csr_array

from delphi_cache import import_latent_cache


class _StopForward(Exception):
    """Ends the forward pass after the last hooked layer."""


def tokenize_texts(tokenizer, texts, chat):
    if chat:
        chats = [[{"role": "user", "content": text}] for text in texts]
        return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    return [[tokenizer.bos_token_id, *ids] for ids in tokenizer(texts).input_ids]


def get_blocks(model):
    """Return the attribute name and the module list of the model's transformer blocks."""
    return ("h", model.h) if hasattr(model, "h") else ("layers", model.layers)


@torch.inference_mode()
def run_baseline_loop(model, tokenizer, saes, texts, chat=False, batch_tokens=1024):
    """Batch by length, stop after the last hook, then `encode` and `nonzero`. Write nothing."""
    sequences = tokenize_texts(tokenizer, texts, chat)
    offsets = torch.tensor(np.cumsum([0, *map(len, sequences)]), device=model.device)
    hidden_states, batches = {}, {layer: [] for layer in saes}

    def capture_output(layer, _module, _inputs, output):
        hidden_states[layer] = output
        if layer == max(saes):
            raise _StopForward

    _, blocks = get_blocks(model)
    hooks = [blocks[layer].register_forward_hook(partial(capture_output, layer)) for layer in saes]
    order = sorted(range(len(texts)), key=lambda index: -len(sequences[index]))
    while order:
        batch_size = max(batch_tokens // len(sequences[order[0]]), 1)
        batch, order = order[:batch_size], order[batch_size:]
        tensors = [torch.tensor(sequences[index]) for index in batch]
        ids = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=-1)
        ids = ids.to(model.device)
        with contextlib.suppress(_StopForward):
            model(ids.clamp(min=0), use_cache=False)
        ids[:, 0] = -1  # exclude BOS
        text_indices, positions = (ids >= 0).nonzero(as_tuple=True)
        for layer, sae in saes.items():
            activations = sae.encode(hidden_states[layer][text_indices, positions])
            rows, features = activations.nonzero(as_tuple=True)
            global_rows = (offsets[batch][text_indices] + positions)[rows]
            batches[layer].append((activations[rows, features], global_rows, features))
    for hook in hooks:
        hook.remove()
    return {layer: (int(offsets[-1]), batches[layer]) for layer in saes}


def run_delphi(model, tokenizer, saes, texts, output_directory):
    """Run Delphi from text to saved files, at its fastest batch size."""
    tokens = torch.tensor(tokenize_texts(tokenizer, texts, chat=False))
    hook_names = {layer: f"{get_blocks(model)[0]}.{layer}" for layer in saes}
    encoders = {hook_names[layer]: sae.encode for layer, sae in saes.items()}
    cache = import_latent_cache()(model, encoders, batch_size=8)
    with contextlib.redirect_stderr(io.StringIO()):
        cache.run(tokens.numel(), tokens)
    cache.save_splits(5, output_directory)
    outputs = {}
    for layer, hook_name in hook_names.items():
        text_indices, positions, features = cache.cache.latent_locations[hook_name].T
        values = cache.cache.latent_activations[hook_name]
        rows, mask = text_indices * tokens.shape[1] + positions, positions > 0  # exclude BOS
        outputs[layer] = tokens.numel(), [(values[mask], rows[mask], features[mask])]
    return outputs


def to_matrix(token_count, batches, width):
    values, rows, features = (torch.cat(tensors).cpu() for tensors in zip(*batches, strict=True))
    coordinates = rows.numpy(), features.numpy()
    return csr_array((values.float().numpy(), coordinates), shape=(token_count, width))
