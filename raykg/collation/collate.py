"""Joins samples field by field, stacking or padding them, and names the sample that does not fit."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter, countOf, itemgetter
from typing import Any

import numpy as np
import torch

from raykg import checks

_BERT_PADDING = {"types": 0, "attention_mask": False, "labels": -1, "loss_mask": False, "is_random": 0}
_NUMPY_DTYPES = {torch.bool, torch.uint8, torch.int8, torch.short, torch.int, torch.long, torch.float, torch.double}
_HUGE = 4 << 20  # bytes, from which NumPy asks for huge pages. Faulting in torch's small ones costs more than the copy.


def padding_collate_fn(
    batch: Iterable[Mapping[str, torch.Tensor]],
    padding_values: Mapping[str, float],
    min_length: int | None = None,
    max_length: int | None = None,
) -> dict[str, torch.Tensor]:
    """Joins each field's [length, ...] tensors into one [sample, width, ...] tensor of the same dtype.

    Sequences are padded on the right to their field's longest. 0-d tensors are stacked.

    Args:
        batch: The samples. Each must have exactly the keys of `padding_values`.
        padding_values: For each field, the value to pad it with.
        min_length: Pad to at least this width.
        max_length: Cut longer sequences.

    Raises:
        ValueError: The samples do not fit together, or a dtype cannot hold its padding value. It names the field.
    """
    checks.instance("padding_values", padding_values, Mapping)  # type: ignore[type-abstract]
    min_length, max_length = checks.length_limits(min_length, max_length)
    samples = list(batch)
    if not samples:
        raise ValueError("batch must hold at least one sample")
    columns = _columns(samples, padding_values, "padding_values")
    return {name: _pad(name, values, padding_values[name], min_length, max_length) for name, values in columns.items()}


def bert_padding_collate_fn(
    batch: Iterable[Mapping[str, torch.Tensor]],
    padding_value: int,
    min_length: int | None = None,
    max_length: int | None = None,
) -> dict[str, torch.Tensor]:
    """`padding_collate_fn` for BERT's six fields.

    Pads `text` with `padding_value`, `labels` with -1, `types` and `is_random` with 0, and `attention_mask` and
    `loss_mask` with False.
    """
    return padding_collate_fn(batch, {"text": padding_value, **_BERT_PADDING}, min_length, max_length)


def stack_samples(samples: Sequence[Any], prefix: str = "") -> dict[str, Any]:
    """Stacks tensors and arrays on a new first axis, nested samples likewise, and lists everything else."""
    columns = _columns(samples, samples[0], "sample 0", prefix)
    return {name: _stack(f"{prefix}{name}", values) for name, values in columns.items()}


def _stack(name: str, values: list[Any]) -> Any:
    if isinstance(values[0], torch.Tensor):
        # torch refuses every misfit but these two. The checks below are then needed only to name the sample.
        with contextlib.suppress(TypeError, RuntimeError):
            stacked = torch.stack(values)
            if not stacked.is_meta and countOf(map(attrgetter("dtype"), values), stacked.dtype) == len(values):
                return stacked
    kinds = set(map(type, values))
    if not any(issubclass(kind, (torch.Tensor, np.ndarray, Mapping)) for kind in kinds):
        return values
    if len(kinds) > 1:
        _check_same(name, "type", [_kind(value) for value in values])
    if isinstance(values[0], Mapping):
        return stack_samples(values, f"{name}.")
    _check_same(name, "shape", [value.shape for value in values])
    _check_same(name, "dtype", [_without_width(value.dtype) for value in values])
    if isinstance(values[0], torch.Tensor):
        _check_same(name, "device", [value.device for value in values])
        return torch.stack(values)
    array = np.stack(values)
    try:
        return torch.from_numpy(array)
    except TypeError:  # torch has no such dtype: strings, dates, objects
        return array


def _without_width(dtype: Any) -> Any:
    """NumPy's dtype for strings also holds the length of the longest, in which samples may differ."""
    return np.dtype(dtype.kind) if isinstance(dtype, np.dtype) and dtype.kind in "US" else dtype


def _pad(name: str, tensors: list[torch.Tensor], value: Any, min_length: int, max_length: int | None) -> torch.Tensor:
    if not all(issubclass(kind, torch.Tensor) for kind in set(map(type, tensors))):
        i = next(i for i, tensor in enumerate(tensors) if not isinstance(tensor, torch.Tensor))
        raise ValueError(f"field {name!r} of sample {i} has type {_kind(tensors[i])}, but only tensors can be padded")
    _check_same(name, "dtype", [tensor.dtype for tensor in tensors])
    first = tensors[0]
    value = checks.padding_value(name, value, first.dtype, _stored) if first.ndim else None
    if first.ndim == 1 and first.is_cpu and first.dtype in _NUMPY_DTYPES:
        with contextlib.suppress(RuntimeError, IndexError):  # As above, the checks are needed only to name a misfit.
            cut, lengths = _cut(tensors, list(map(torch.Tensor.numel, tensors)), max_length)
            flat = torch.cat(cut)
            if flat.is_cpu and flat.ndim == 1 and not flat.requires_grad:
                return _spread(flat, lengths, max(min_length, *lengths), value)
    _check_same(name, "device", [tensor.device for tensor in tensors])
    _check_same(name, "ndim", [tensor.ndim for tensor in tensors])
    if first.ndim == 0:
        return torch.stack(tensors)
    shapes = [tuple(tensor.shape) for tensor in tensors]
    _check_same(name, "trailing shape", [shape[1:] for shape in shapes])
    cut, lengths = _cut(tensors, [shape[0] for shape in shapes], max_length)
    return _interleave(cut, lengths, max(min_length, *lengths), value)


def _cut(tensors: list[torch.Tensor], lengths: list[int], limit: int | None) -> tuple[list[torch.Tensor], list[int]]:
    if limit is None or max(lengths) <= limit:
        return tensors, lengths
    cut = [tensor if length <= limit else tensor[:limit] for tensor, length in zip(tensors, lengths)]
    return cut, [min(length, limit) for length in lengths]


def _spread(flat: torch.Tensor, lengths: list[int], width: int, value: Any) -> torch.Tensor:
    """Pads concatenated 1-d sequences in one NumPy assignment, sparing a torch call for each."""
    cells = flat.numpy()
    padded = np.full((len(lengths), width), value, cells.dtype)
    sizes = np.fromiter(lengths, np.int64, len(lengths))
    places = np.repeat(np.arange(len(sizes)) * width - (sizes.cumsum() - sizes), sizes)
    places += np.arange(len(places))
    padded.reshape(-1)[places] = cells
    return torch.from_numpy(padded)


def _interleave(tensors: list[torch.Tensor], lengths: list[int], width: int, value: Any) -> torch.Tensor:
    """Pads any tensors, on any device and keeping gradients, in one cat of each sequence and its padding."""
    item_shape = tensors[0].shape[1:]
    padding = tensors[0].new_full((width, *item_shape), value)
    tails = {length: padding[length:] for length in set(lengths)}
    pieces = [piece for tensor, length in zip(tensors, lengths) for piece in (tensor, tails[length])]
    n_bytes, out = len(tensors) * padding.numel() * padding.element_size(), None
    if n_bytes >= _HUGE and padding.is_cpu and not any(tensor.requires_grad for tensor in tensors):
        out = torch.from_numpy(np.empty(n_bytes, np.uint8)).view(padding.dtype).view(-1, *item_shape)
    return torch.cat(pieces, out=out).view(len(tensors), width, *item_shape)


@functools.lru_cache(maxsize=256, typed=True)
def _stored(value: float, dtype: torch.dtype) -> float:
    return torch.full((1,), value, dtype=dtype, device="cpu").item()


def _columns(samples: Sequence[Any], expected: Any, owner: str, prefix: str = "") -> dict[str, list[Any]]:
    """Each field's values, in the first sample's order. Every sample must have the keys of `expected`."""
    kinds = set(map(type, samples))
    # Dicts of the right size that have every key have no other. One with `__missing__` would make a key up.
    if all(issubclass(kind, dict) and not hasattr(kind, "__missing__") for kind in kinds):
        with contextlib.suppress(KeyError):
            if sum(map(len, samples)) == len(samples) * len(expected) and samples[0].keys() == expected.keys():
                return {name: list(map(itemgetter(name), samples)) for name in samples[0]}
    for i, sample in enumerate(samples):
        if not isinstance(sample, Mapping):
            raise ValueError(f"sample {i} must be a mapping of fields, not {type(sample).__name__}")
        if sample.keys() != expected.keys():
            for name in expected:
                if name not in sample:
                    raise ValueError(f"sample {i} lacks field {f'{prefix}{name}'!r}, which {owner} has")
            for name in sample:
                if name not in expected:
                    raise ValueError(f"sample {i} has field {f'{prefix}{name}'!r}, which {owner} lacks")
    return {name: [sample[name] for sample in samples] for name in samples[0]}


def _check_same(name: str, what: str, found: list[Any]) -> None:
    if found.count(found[0]) != len(found):
        i = next(i for i, value in enumerate(found) if value != found[0])
        odd, usual = (list(value) if isinstance(value, tuple) else value for value in (found[i], found[0]))
        raise ValueError(f"field {name!r} has {what} {odd} in sample {i}, but {usual} in sample 0")


def _kind(value: Any) -> str:
    return next((kind for kind in (torch.Tensor, np.ndarray, Mapping) if isinstance(value, kind)), type(value)).__name__
