"""The table in host memory: its updates, its look-ahead, and its ways to the device."""

import copy
import itertools
import random
import threading
import weakref

import numpy as np
import pytest
import torch

import raykg
from helpers import rigid_sampler, uniform_negatives
from raykg.negatives import Uniform
from raykg.train import HostEmbedding
from train.slow_cuda import SlowCuda

N = 300
GRAPH = raykg.KGDataset(N, 3, {"train": np.random.default_rng(0).integers([N, 3, N], size=(400, 3))})
NEEDS_A_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def loader(graph=GRAPH, **settings):
    negatives = [Uniform(2), Uniform(5, shared=True)]
    return raykg.TripleLoader(graph, **{"batch_size": 32, "negatives": negatives, "num_actors": 0, **settings})


def loss(head, tail, negative, shared_negative):
    query = head * tail
    return (query[:, None] @ negative.mT).sigmoid().sum() + (query @ shared_negative.T).sigmoid().sum()


def looked_up(table, batch):
    return {name: table.lookup(batch[name]) for name in ("head", "tail", "negative", "shared_negative")}


@pytest.fixture(params=["memory", "mapped", "stand-in", pytest.param("cuda", marks=NEEDS_A_GPU)])
def make(request, tmp_path, monkeypatch):
    """Makes tables of each kind in turn. All but the first look ahead."""
    if request.param == "stand-in":
        SlowCuda(monkeypatch)
    paths = (tmp_path / f"rows{number}" for number in itertools.count())

    def table(n_entity=N, dim=8, **options):
        where = {"memory": {}, "mapped": {"path": next(paths)}}.get(request.param, {"device": "cuda"})
        return HostEmbedding(n_entity, dim, **{"lr": 0.1, "std": 0.5, **where, **options})

    return table


@pytest.mark.parametrize("dim", [1, 19, 136])
@pytest.mark.parametrize(("name", "kind"), [("sgd", torch.optim.SGD), ("adagrad", torch.optim.Adagrad)])
def test_it_trains_as_torchs_optimizers_do(make, name, kind, dim):
    table = make(dim=dim, optimizer=name, std=dim**-0.5)
    weight = table.weight.clone().requires_grad_()
    optimizer = kind([weight], lr=0.1)
    for batch, rows in table.feed(loader()):
        table.lr = optimizer.param_groups[0]["lr"] = table.lr * 0.9
        loss(**rows).backward()
        table.step()
        optimizer.zero_grad()
        loss(**{field: weight[batch[field]] for field in rows}).backward()
        optimizer.step()
    # Adagrad's first step has the sign of the gradient, which rounding can change where that is nearly 0.
    assert ((table.weight - weight).abs() > 1e-4).float().mean() < 0.002


def test_row_adagrad_follows_its_formula(make):
    table, sums, generator = make(dim=70), torch.zeros(N, 1), torch.Generator().manual_seed(0)
    expected = table.weight.clone()
    for _ in range(3):
        ids, gradients = torch.randint(N, (500,), generator=generator), torch.randn(500, 70, generator=generator)
        rows = table.lookup(ids)
        (rows * gradients.to(rows.device)).sum().backward()
        table.step()
        summed = torch.zeros(N, 70).index_add_(0, ids, gradients)
        sums += summed.square().mean(1, keepdim=True)
        expected -= 0.1 * summed / (sums.sqrt() + 1e-10)
    torch.testing.assert_close(table.weight, expected)


@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 5, 7), (2, 17, 24), (40, 64, 35), (16, 9)])
def test_a_transposed_gradient_reaches_its_rows(shape):
    ids = torch.arange(np.prod(shape[:-1])).view(shape[:-1])
    table = HostEmbedding(ids.numel(), shape[-1], lr=1, optimizer="sgd", std=0)
    gradient = torch.randn(shape).mT.contiguous()
    table.lookup(ids).mT.backward(gradient)
    table.step()
    assert table.weight.equal(-gradient.mT.flatten(0, -2))


def test_any_number_of_threads_give_the_same_bytes():
    def trained(n_threads):
        torch.set_num_threads(n_threads)
        table, ids = HostEmbedding(20_000, 128, lr=0.1), torch.arange(6000).view(-1, 20) ** 2 % 20_000
        rows = table.lookup(ids)
        rows.backward(rows.detach().mT.contiguous().mT)
        table.step()
        return table.weight

    before = torch.get_num_threads()
    try:
        assert trained(1).equal(trained(3))
    finally:
        torch.set_num_threads(before)


def test_the_first_rows_depend_on_the_seed_and_the_shape_alone(make):
    rows = make(9000, 200, std=2.0, seed=3).weight
    assert rows.equal(HostEmbedding(9000, 200, lr=1, optimizer="adagrad", std=2.0, seed=3).weight)
    assert not rows.equal(HostEmbedding(9000, 200, lr=1, std=2.0, seed=4).weight)
    assert len(rows[:, :4].unique(dim=0)) == 9000
    assert abs(rows.std() - 2) < 0.01
    assert abs(rows.mean()) < 0.01


def test_gradients_count_once_whenever_they_arrive(make):
    table = make(optimizer="sgd", lr=1, std=0)
    early, late, unused = table.lookup([1, 1]), table.lookup(torch.tensor(2)), table.lookup([3])
    early.sum().backward()
    early.sum().backward()
    torch.autograd.grad(unused.sum(), unused)
    table.step()
    table.step()
    assert table.weight[:4, 0].tolist() == [0, -4, 0, 0]
    (late.sum() + early[0].sum()).backward()
    table.step()
    assert table.weight[:4, 0].tolist() == [0, -5, -1, 0]


def test_the_caller_may_reuse_its_ids_gradients_and_rows(make):
    table = make(optimizer="sgd", lr=1, std=0)
    ids = torch.tensor([0])
    ((_, rows),) = table.feed([{"head": ids, "tail": ids + 1}])
    gradient = torch.ones_like(rows.head)
    rows.head.backward(gradient)
    rows.tail.mul_(3).sum().backward()
    ids += 2
    gradient.zero_()
    table.step()
    assert table.weight[:3, 0].tolist() == [-1, -3, 0]


def test_rows_that_are_still_held_are_never_overwritten(make):
    table, held = make(dim=512), []
    for number, (batch, rows) in enumerate(table.feed(loader())):
        if number % 3 == 0:
            held.append((rows.negative.detach()[1:], table.weight[batch.negative[1:]]))
        loss(**rows).backward()
        table.step()
    assert all(rows.cpu().equal(expected) for rows, expected in held)


def test_rows_without_a_backward_pass_are_freed():
    table = HostEmbedding(N, 8, lr=0.1)
    rows = weakref.ref(table.lookup([1, 2]))
    assert rows() is None
    with torch.no_grad():
        assert not table.lookup([1, 2]).requires_grad
    with torch.inference_mode():
        assert not next(table.feed(loader()))[1].head.requires_grad


@pytest.mark.parametrize("seed", range(4))
def test_feed_equals_lookup_for_any_steps_breaks_and_loads(make, seed, tmp_path):
    fed, plain, rng = make(), make(), random.Random(seed)
    plain.save(tmp_path / "start")
    batches = loader()
    for _ in range(3):
        for batch, rows in fed.feed(batches):
            expected = looked_up(plain, batch)
            assert all(rows[name].equal(expected[name]) for name in expected)
            for action in rng.choices(["backward", "step", "other rows", "load"], [8, 8, 3, 1], k=rng.randrange(5)):
                others = [rng.randrange(N) for _ in range(40)]
                for table, own in (fed, rows), (plain, expected):
                    if action == "backward":
                        sum(each.square().sum() for each in own.values()).backward()
                    elif action == "other rows":
                        table.lookup(others).sum().backward()
                    elif action == "step":
                        table.step()
                    else:
                        table.load(tmp_path / "start")
            if rng.random() < 0.05:
                break
    torch.testing.assert_close(fed.weight, plain.weight)


def test_two_feeds_and_rows_that_share_a_stamp_stay_exact(tmp_path):
    n_entity = 2**20 + 40
    ids = np.random.default_rng(0).choice([*range(40), *range(2**20, n_entity)], (200, 3)) * [1, 0, 1]
    graph, table = (
        raykg.KGDataset(n_entity, 1, {"train": ids}),
        HostEmbedding(n_entity, 1, lr=1, path=tmp_path / "rows"),
    )
    feeds = [table.feed(loader(graph, batch_size=10, negatives=None, seed=seed)) for seed in range(2)]
    for feed in feeds * 20:
        batch, rows = next(feed)
        assert rows.head.equal(table.weight[batch.head])
        (rows.head.sum() + rows.tail.sum()).backward()
        table.step()


def test_the_saved_position_is_that_of_the_batch_handed_out(make):
    table, fed, plain = make(), loader(), loader()
    for n_steps in 3, None, 12, 13:
        for (batch, _), expected in itertools.islice(zip(table.feed(fed), plain), n_steps):
            assert batch.position == expected.position
            assert fed.state_dict() == plain.state_dict()
        assert (fed.epoch, fed.state_dict()) == (plain.epoch, plain.state_dict())


@pytest.mark.parametrize("stop", [1, 12, 13])
def test_a_resumed_run_ends_with_the_same_bytes(make, stop, tmp_path):
    def train(table, batches, n_steps=None):
        epochs = (table.feed(batches) for _ in range(batches.epoch, 2))
        for _, rows in itertools.islice(itertools.chain.from_iterable(epochs), n_steps):
            loss(**rows).backward()
            table.step()

    whole, first, second, stopped, resumed = make(), make(), make(seed=1), loader(), loader()
    train(whole, loader())
    train(first, stopped, stop)
    first.save(tmp_path / "saved", stopped.state_dict())
    resumed.load_state_dict(second.load(tmp_path / "saved"))
    train(second, resumed)
    assert second.weight.equal(whole.weight)


def test_an_error_in_the_next_batch_waits_for_that_batch(make):
    graph = raykg.KGDataset(N + 1, 1, {"train": [[0, 0, 1], [2, 0, N]]})
    feed = make().feed(loader(graph, batch_size=1, negatives=None, shuffle=False))
    assert next(feed)[0].tail.tolist() == [1]
    with pytest.raises(ValueError, match=f"no entity {N}"):
        next(feed)


def test_no_thread_outlives_a_feed(make):
    table, before = make(), set(threading.enumerate())
    for _ in table.feed(loader()):
        break
    assert set(threading.enumerate()) <= before


def test_on_cuda_rows_travel_ahead_from_pinned_memory(monkeypatch):
    cuda = SlowCuda(monkeypatch)
    assert len(list(HostEmbedding(N, 8, lr=0.1, device="cuda").feed(loader()))) == 13
    threads, are_aside, are_pinned = zip(*cuda.uploads)
    assert [thread is threading.current_thread() for thread in threads] == [True] + [False] * 12
    assert all(are_aside)
    assert all(are_pinned)


@NEEDS_A_GPU
def test_on_a_gpu_rows_are_right_behind_a_busy_trainer():
    table = HostEmbedding(N, 256, lr=0.1, device="cuda")
    for batch, rows in table.feed(loader(device="cuda")):
        torch.cuda._sleep(20_000_000)
        assert rows.negative.is_cuda
        assert rows.negative.cpu().equal(table.weight[batch.negative.cpu()])
        loss(**rows).backward()
        torch.cuda._sleep(20_000_000)
        table.step()


@pytest.mark.parametrize(
    ("batches", "names"),
    [
        (lambda: loader(dtype=torch.int32), ["head", "tail", "negative", "shared_negative"]),
        (lambda: loader(neighbors=[2]), ["n_id"]),
        (lambda: raykg.QueryLoader(GRAPH, batch_size=8, num_actors=0), ["entity"]),
    ],
)
def test_the_fields_that_get_rows(make, batches, names):
    table = make()
    for batch, rows in itertools.islice(table.feed(batches()), 2):
        assert list(rows) == names
        assert all(rows[name].cpu().equal(table.weight[batch[name].long()]) for name in names)


def test_sharded_batches_need_global_ids():
    triples = raykg.PartitionedTripleSet.create_from_dataset(GRAPH, "train", raykg.Sharding.create(N, 2, seed=0))
    sampler, table = rigid_sampler(triples, uniform_negatives(triples)), HostEmbedding(N, 8, lr=0.1)
    with pytest.raises(ValueError, match="layout='global'"):
        next(table.feed(raykg.Loader(sampler, num_actors=0)))
    batch, rows = next(table.feed(raykg.Loader(sampler, num_actors=0, layout="global")))
    assert rows.negative.equal(table.weight[batch.negative.long()])


def test_ids_of_any_shape(make):
    table = make()
    for ids in torch.tensor(7), torch.zeros(2, 0, dtype=torch.int64), torch.arange(12).view(3, 4).T, [], [[1], [2]]:
        rows = table.lookup(ids)
        assert rows.cpu().equal(table.weight[torch.as_tensor(ids).long()])
        rows.sum().backward()
        table.step()


@pytest.mark.parametrize("ids", [[-1], [N], [2**32], np.array([2**63], np.uint64), [1.0], [True]])
def test_bad_ids_are_refused(make, ids):
    with pytest.raises((ValueError, TypeError), match=r"no entity|integer ids"):
        make().lookup(ids)


def test_weight_is_the_table_itself():
    table = HostEmbedding(N, 8, lr=0.1)
    table.weight[5] = 2
    table.weight *= 2
    assert table.lookup(5).tolist() == [4] * 8
    with pytest.raises(AttributeError, match="weight"):
        table.weight = torch.zeros(N, 8)
    with pytest.raises(TypeError, match="save"):
        copy.deepcopy(table)


@pytest.mark.parametrize("option", [{"lr": -1}, {"optimizer": "adam"}, {"std": float("nan")}, {"device": "cuda:99"}])
def test_bad_settings_are_refused(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        HostEmbedding(N, 8, **{"lr": 0.1, **option})


def test_a_file_that_exists_is_left_alone(tmp_path):
    (tmp_path / "rows").write_text("mine")
    with pytest.raises(FileExistsError, match="new file"):
        HostEmbedding(N, 8, lr=0.1, path=tmp_path / "rows")
    assert (tmp_path / "rows").read_text() == "mine"


def test_several_ranks_are_refused(monkeypatch):
    table = HostEmbedding(N, 8, lr=0.1)
    monkeypatch.setattr("raykg.train.host_table.distributed_rank", lambda: raykg.ranks.Rank(0, 2))
    for use in table.step, lambda: HostEmbedding(N, 8, lr=0.1):
        with pytest.raises(RuntimeError, match="ShardedEmbedding"):
            use()
