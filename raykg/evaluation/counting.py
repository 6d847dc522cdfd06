"""Counting the rivals that beat or tie with the true answer, on the scores' device."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from raykg.evaluation.rivals import Chunk
from raykg.evaluation.scorer import has_nan, on_device
from raykg.kernels.kernel import Array, kernel


def count_rivals(scores: Tensor, chunk: Chunk, in_torch: bool = False) -> Tensor:
    """int64 [3, row]: how many rivals score higher, how many score the same, and above 0 if any score is NaN.

    Args:
        scores: [row, column]: those of the true answers, and then those of `chunk`.
        chunk: The rivals.
        in_torch: Count as on a GPU, even on the CPU, where torch's five passes take longer than a kernel's one.
    """
    true = scores.diagonal() if chunk.entities.ndim == 1 else scores[:, 0]
    start = scores.shape[1] - chunk.entities.shape[-1]
    if scores.device.type == "cpu" and not in_torch:
        return torch.from_numpy(_count(scores.contiguous().numpy(), true.numpy().copy(), start, chunk.excluded))
    true, rivals, excluded = true.unsqueeze(1), scores[:, start:], on_device(chunk.excluded, scores.device)
    marks = ((rivals > true).contiguous(), (rivals == true).contiguous())
    counts = [mark.view(-1).index_fill_(0, excluded, False).view(mark.shape).sum(1) for mark in marks]
    return torch.stack([*counts, (has_nan(true) | has_nan(rivals)).long()])


@kernel
def _count(scores: Array, true: Array, start: int, excluded: Array) -> Array:
    counts = np.empty((3, len(scores)), np.int64)
    for row in range(len(scores)):
        rivals, own = scores[row, start:], true[row]
        higher, equal, n_nan = 0, 0, int(own != own)
        for column in range(len(rivals)):
            higher += rivals[column] > own
            equal += rivals[column] == own
            n_nan += rivals[column] != rivals[column]
        counts[0, row], counts[1, row], counts[2, row] = higher, equal, n_nan
    for cell in excluded:
        row, column = divmod(cell, scores.shape[1] - start)
        counts[0, row] -= scores[row, start + column] > true[row]
        counts[1, row] -= scores[row, start + column] == true[row]
    return counts
