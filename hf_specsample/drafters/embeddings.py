"""From a prompt given as embeddings back to ids, which a draft of any width can read."""

import torch
import transformers as tf
from torch import Tensor

_ROWS_AT_ONCE = 4096


def nearest_ids(model: tf.PreTrainedModel, embeddings: Tensor) -> Tensor:
    """For each of `embeddings`, [batch, length, hidden], the token whose own points most nearly the same way."""
    table = model.get_input_embeddings()
    best = []
    for ids in torch.arange(table.num_embeddings, device=embeddings.device).split(_ROWS_AT_ONCE):
        rows = torch.nn.functional.normalize(table(ids).to(embeddings.device, torch.float32), dim=-1)
        likeness, place = (embeddings.float() @ rows.T).max(-1)
        best.append((likeness, ids[place]))
    likeness, ids = (torch.stack(part) for part in zip(*best, strict=True))
    return ids.gather(0, likeness.argmax(0, keepdim=True))[0]
