import math

import numpy as np
import pytest
import torch

from raykg import bert_padding_collate_fn, padding_collate_fn


def pad(tensors, value=0, **lengths):
    return padding_collate_fn([{"x": tensor} for tensor in tensors], {"x": value}, **lengths)["x"]


def pad_slowly(tensors, value, min_length, max_length):
    tensors = [tensor[:max_length] for tensor in tensors]
    width = max(min_length or 0, *map(len, tensors))
    padded = torch.full((len(tensors), width, *tensors[0].shape[1:]), value, dtype=tensors[0].dtype)
    for row, tensor in zip(padded, tensors):
        row[: len(tensor)] = tensor
    return padded


@pytest.mark.parametrize("item_shape", [(), (3,), (2, 0)])
@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool, torch.float32, torch.bfloat16], ids=str)
def test_padding_matches_the_slow_version(dtype, item_shape):
    rng = np.random.default_rng(0)
    for min_length, max_length in [(None, None), (4, None), (None, 4), (2, 6), (5, 5), (12, 20), (0, 0)] * 5:
        lengths = rng.integers(0, 9, rng.integers(1, 6))
        tensors = [torch.from_numpy(rng.integers(0, 9, (n, *item_shape))).to(dtype) for n in lengths]
        padded = pad(tensors, 1, min_length=min_length, max_length=max_length)
        assert (padded.dtype, padded.is_contiguous()) == (dtype, True)
        assert torch.equal(padded, pad_slowly(tensors, 1, min_length, max_length))


def test_scalars_are_stacked_whatever_the_lengths():
    assert pad([torch.tensor(3), torch.tensor(4)], min_length=5).tolist() == [3, 4]


@pytest.mark.parametrize("shape", [(3,), (3, 2)])
def test_the_result_shares_no_memory_with_a_sample(shape):
    tensor = torch.ones(shape)
    pad([tensor]).zero_()
    assert tensor.all()


def test_gradients_and_devices_are_kept():
    learnt = torch.ones(3, requires_grad=True)
    pad([torch.ones(1), learnt], max_length=2).sum().backward()
    assert learnt.grad.tolist() == [1, 1, 0]
    assert pad([torch.ones(1, device="meta"), torch.ones(2, device="meta")]).is_meta


@pytest.mark.parametrize("item_shape", [(), (1,)])
@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (torch.int64, 2**63 - 1),
        (torch.int64, -1.0),
        (torch.int8, np.int64(-128)),
        (torch.int32, torch.tensor(7)),
        (torch.bool, 1),
        (torch.float32, 0.1),
        (torch.float32, math.nan),
        (torch.float16, -math.inf),
        (torch.complex64, 2),
    ],
)
def test_padding_values_that_fit(dtype, value, item_shape):
    padded = pad([torch.zeros(0, *item_shape, dtype=dtype)], value, min_length=1)
    assert padded.item() == (pytest.approx(value, nan_ok=True) if dtype.is_floating_point else value)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (torch.uint8, -1),
        (torch.uint8, 256),
        (torch.int64, 0.5),
        (torch.int64, 2**70),
        (torch.int64, math.nan),
        (torch.bool, -1),
        (torch.float16, -1e9),
        (torch.float16, 1e-20),
        (torch.float32, 2**24 + 1),
        (torch.float32, 1e60),
    ],
)
def test_a_padding_value_that_does_not_fit_is_refused_even_if_unused(dtype, value):
    with pytest.raises(ValueError, match=f"field 'x' has dtype {dtype}, which cannot hold"):
        pad([torch.zeros(2, dtype=dtype)], value)


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({}, "sample 1 lacks field 'x'"),
        ({"x": torch.ones(1, 2), "y": torch.ones(1)}, "sample 1 has field 'y', which padding_values lacks"),
        ({"x": [[1.0, 1.0]]}, "field 'x' of sample 1 has type list"),
        ({"x": torch.ones(1, 2).double()}, "field 'x' has dtype torch.float64 in sample 1"),
        ({"x": torch.ones(1, 2, device="meta")}, "field 'x' has device meta in sample 1"),
        ({"x": torch.ones(0)}, "field 'x' has ndim 1 in sample 1"),
        ({"x": torch.ones(3, 1)}, r"field 'x' has trailing shape \[1\] in sample 1, but \[2\] in sample 0"),
        (torch.ones(3, 2), "sample 1 must be a mapping"),
    ],
)
def test_an_odd_sample_is_named(odd, message):
    with pytest.raises(ValueError, match=message):
        padding_collate_fn([{"x": torch.ones(3, 2)}, odd], {"x": 0})


@pytest.mark.parametrize("max_length", [None, 0])
@pytest.mark.parametrize("length", [0, 3])
@pytest.mark.parametrize("odd", [torch.ones(()), torch.ones(2, 2), torch.ones(0, 2), torch.ones(2, device="meta")])
def test_an_odd_sample_among_vectors_is_named(odd, length, max_length):
    with pytest.raises(ValueError, match=r"field 'x' has (ndim|device) \w+ in sample 1"):
        pad([torch.ones(length), odd], max_length=max_length)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_large_batch_is_padded_like_a_small_one(requires_grad):
    tensors = [torch.rand(n, 512).bfloat16().requires_grad_(requires_grad) for n in (3, 2048, 0)]
    padded = pad(tensors, -1)
    assert torch.equal(padded, pad_slowly([tensor.detach() for tensor in tensors], -1, None, None))
    assert padded.requires_grad == requires_grad


def test_bad_arguments():
    tensors = [torch.ones(2)]
    with pytest.raises(ValueError, match="at least one sample"):
        pad([])
    with pytest.raises(ValueError, match="min_length must be at most max_length"):
        pad(tensors, min_length=3, max_length=2)
    with pytest.raises(ValueError, match="max_length must be at least 0"):
        pad(tensors, max_length=-1)
    with pytest.raises(TypeError, match="min_length must be an integer"):
        pad(tensors, min_length=2.5)
    for value in (None, 1j):
        with pytest.raises(TypeError, match="padding value of field 'x' must be a real number"):
            pad(tensors, value)
    with pytest.raises(TypeError, match="padding_values must be a Mapping"):
        padding_collate_fn([{"x": tensors[0]}], 0)


def test_bert_pads_each_field_with_its_own_value():
    padding = {"text": 9, "types": 0, "attention_mask": False, "labels": -1, "loss_mask": False, "is_random": 0}
    sample = {name: torch.ones(1, dtype=type(value)) for name, value in padding.items()}
    batch = bert_padding_collate_fn([sample], 9, min_length=2)
    assert {name: rows.tolist() for name, rows in batch.items()} == {k: [[1, v]] for k, v in padding.items()}
    assert all(batch[name].dtype == sample[name].dtype for name in sample)
