"""Looking up global ids in a sharded table, alone and on two and three ranks, against one plain table."""

import datetime

import numpy as np
import pytest
import ray
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import raykg
from raykg.train import ShardedEmbedding
from train.plain_table import N_ENTITY, TABLE

NEEDS_GPUS = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs two GPUs")
SHARDING = raykg.Sharding.create(N_ENTITY, 6, seed=5)
FIRST_SHARD = SHARDING.shard_and_idx_to_entity[0, :4].tolist()
NO_IDS = torch.zeros(0, 5, dtype=torch.int64)


def random_ids(seed, *shape, end=N_ENTITY):
    return torch.from_numpy(np.random.default_rng(seed).integers(end, size=shape))


CASES = {
    "other shapes": lambda rank: random_ids(rank, *[(40,), (7, 3, 11), ()][rank]),
    "repeated within and across ranks": lambda rank: random_ids(rank, 30, 2, end=4).int(),
    "every entity": lambda rank: torch.arange(N_ENTITY).flip(0),
    "one rank asks for none": lambda rank: random_ids(rank, 9, 5) if rank else NO_IDS,
    "only one rank is asked": lambda rank: torch.tensor(FIRST_SHARD * rank, dtype=torch.int64),
    "no rank asks": lambda rank: NO_IDS,
}


@pytest.fixture(scope="module", params=["gloo", pytest.param("nccl", marks=NEEDS_GPUS)])
def on_group(request, cluster, tmp_path_factory):
    """`on_group(n, function)` runs `function(rank, device, group)` on n Ray actors at once, and gives the results."""
    backend, meeting = request.param, (tmp_path_factory.mktemp("ranks") / "store").as_uri()
    device, size = ("cuda", min(3, torch.cuda.device_count())) if backend == "nccl" else ("cpu", 3)

    @ray.remote(num_cpus=0, num_gpus=int(backend == "nccl"))
    class Rank:
        def __init__(self, rank):
            dist.init_process_group(backend, meeting, datetime.timedelta(seconds=120), world_size=size, rank=rank)
            self.groups = {size: None, **{n: dist.new_group(list(range(n))) for n in range(2, size)}}

        def run(self, n, function):
            return function(dist.get_rank(), device, self.groups[n])

    def run(n, function):
        if n > size:
            pytest.skip(f"needs {n} GPUs")
        return ray.get([rank.run.remote(n, function) for rank in ranks[:n]])

    ranks = [Rank.remote(rank) for rank in range(size)]
    yield run
    for rank in ranks:
        ray.kill(rank)


@pytest.fixture(params=[2, 3], ids="{} ranks".format)
def n_ranks(request):
    return request.param


def table_on(device="cpu", sharding=SHARDING, **options):
    table = ShardedEmbedding(sharding, 3, dtype=TABLE.dtype, device=device, **options)
    table.load_table(TABLE)
    return table


def loss_of(look_up, ids, rank):
    """Two look-ups, and another weight for every value, so that a gradient sent to the wrong row shows."""
    first, second = look_up(ids), look_up(ids.flatten()[::2])
    weights = torch.arange(first.numel(), device=first.device).view(first.shape) + rank
    return (first + weights).sin().sum() + second.exp().sum()


def plain_gradient(case, n_ranks):
    table = TABLE.clone().requires_grad_()
    sum(loss_of(lambda ids: table[ids.long()], CASES[case](rank), rank) for rank in range(n_ranks)).backward()
    return table.grad


def rows_and_gradient(case, rank, table):
    ids = CASES[case](rank)
    loss_of(table.lookup, ids.to(table.weight.device), rank).backward()
    assert table.weight.grad.is_sparse == table.sparse
    with torch.no_grad():
        return table.lookup(ids).cpu(), table.gather_table(table.weight.grad.to_dense()).cpu()


def assert_equal_to_plain(results, case):
    for rank, (rows, gradient) in enumerate(results):
        torch.testing.assert_close(rows, TABLE[CASES[case](rank).long()], rtol=0, atol=0)
        torch.testing.assert_close(gradient, plain_gradient(case, len(results)), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("case", CASES)
def test_alone(case):
    assert_equal_to_plain([rows_and_gradient(case, 0, table_on())], case)


@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_rows_and_gradients_equal_a_plain_table(on_group, n_ranks, case, sparse):
    def look_up(rank, device, group):
        return rows_and_gradient(case, rank, table_on(device, sparse=sparse, group=group))

    assert_equal_to_plain(on_group(n_ranks, look_up), case)


def test_a_rank_may_hold_no_entity(on_group):
    sharding = raykg.Sharding.from_partition_book(raykg.RangePartitionBook([3, 3, N_ENTITY], 0))

    def look_up(rank, device, group):
        return rows_and_gradient("other shapes", rank, table_on(device, sharding, group=group))

    assert_equal_to_plain(on_group(3, look_up), "other shapes")


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam])
def test_sparse_optimizers_train_it_like_a_plain_table(on_group, kind):
    if kind is torch.optim.Adagrad and torch.__version__ < "2.1":
        pytest.skip("this Adagrad fails on an empty sparse gradient, even a plain table's")

    def train(table, look_up, ranks):
        optimizer = kind(table.parameters(), lr=0.01)
        for case in CASES.values():
            optimizer.zero_grad()
            sum(loss_of(look_up, case(rank), rank) for rank in ranks).backward()
            optimizer.step()

    def train_sharded(rank, device, group):
        table = table_on(device, group=group)
        train(table, table.lookup, [rank])
        return table.gather_table().cpu()

    plain = torch.nn.Embedding.from_pretrained(TABLE.clone(), freeze=False, sparse=True)
    train(plain, plain, range(3))
    for trained in on_group(3, train_sharded):
        torch.testing.assert_close(trained, plain.weight.detach())


def test_each_distinct_id_travels_once(on_group, n_ranks):
    def count_rows(rank, device, group):
        table = table_on(device, group=group)
        table.lookup(torch.tensor(FIRST_SHARD * 50)).sum().backward()
        return table.weight.grad._nnz()

    assert on_group(n_ranks, count_rows) == [len(FIRST_SHARD) * n_ranks] + [0] * (n_ranks - 1)


def test_own_entities_give_every_entity_to_the_rank_that_holds_it(on_group, n_ranks):
    owned = on_group(n_ranks, lambda rank, device, group: table_on(device, group=group).own_entities)
    assert sorted(torch.cat(owned).tolist()) == list(range(N_ENTITY))
    for rank, entities in enumerate(owned):
        assert entities.dtype == torch.int64
        assert set(SHARDING.entity_to_shard[entities.numpy()] * n_ranks // 6) == {rank}


@pytest.mark.parametrize("ids", [[], 7, [[1, 2], [3, 1]], np.array([5, 5], np.uint32), SHARDING.entity_to_idx[::-1]])
def test_ids_may_be_lists_or_arrays(ids):
    np.testing.assert_array_equal(table_on().lookup(ids).detach(), TABLE.numpy()[np.array(ids, int)], strict=True)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (torch.tensor([0, N_ENTITY]), "ValueError: ids holds 203, but ids run from 0 to 202"),
        (torch.tensor([-1]), "ValueError: ids holds -1"),
        (torch.ones(2), "TypeError: ids must hold integer ids"),
        (torch.ones(2).bool(), "TypeError: ids must hold integer ids"),
        (["a label"], "TypeError: ids must hold integer ids"),
    ],
)
def test_bad_ids_on_one_rank_raise_on_all_and_the_table_goes_on(on_group, ids, message):
    def look_up(rank, device, group):
        table = table_on(device, group=group)
        with pytest.raises((TypeError, ValueError, RuntimeError)) as caught:
            table.lookup(ids if rank == 1 else [4])
        assert torch.equal(table.lookup([rank]).cpu(), TABLE[[rank]])
        return caught.exconly()

    first, second, third = on_group(3, look_up)
    assert message in second
    assert "rank 1 gave lookup bad ids" in first
    assert third == first


def test_ranks_with_different_shardings_all_raise(on_group):
    def look_up(rank, device, group):
        with pytest.raises(RuntimeError) as caught:
            table_on(device, raykg.Sharding.create(N_ENTITY, 6, seed=rank // 2), group=group).lookup([1])
        return str(caught.value)

    assert all("different shardings" in error for error in on_group(3, look_up))


def error_of(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except (ValueError, RuntimeError) as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def test_gathering_different_shardings_raises_on_all(on_group):
    def gather(rank, device, group):
        return error_of(table_on(device, raykg.Sharding.create(N_ENTITY, 6, seed=rank), group=group).gather_table)

    assert all("different shardings" in error for error in on_group(2, gather))


def test_ddp_is_refused_before_it_copies_a_row_unless_it_ignores_the_table(on_group):
    def replicate(rank, device, group):
        table, same_ranks = table_on(device, group=group), dist.new_group([0, 1, 2])
        model = torch.nn.Sequential(torch.nn.ModuleList([table]), torch.nn.Linear(2, 2, device=device))
        errors = [error_of(DistributedDataParallel, model, process_group=each) for each in (group, same_ranks)]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["0.0.weight"])
        DistributedDataParallel(model)
        return errors, table.gather_table().cpu()

    for errors, rows in on_group(3, replicate):
        assert all("wrap only the rest of the model" in error for error in errors)
        assert torch.equal(rows, TABLE)


def test_a_table_from_before_the_process_group_is_refused(on_group):
    table = table_on()

    def use(rank, device, group):
        return error_of(table.lookup, [1]), error_of(DistributedDataParallel, table.to(device))

    for rank, errors in enumerate(on_group(3, use)):
        assert all(f"made for rank 0 of 1, but this process is now rank {rank} of 3" in error for error in errors)


@pytest.mark.parametrize("keys", [["weight", "_extra_state"], ["weight"]], ids=["marked", "from release 0.2"])
def test_each_rank_loads_its_own_state_and_no_other(on_group, keys):
    states = on_group(3, lambda rank, device, group: {key: table_on(device).state_dict()[key].cpu() for key in keys})

    def load(rank, device, group):
        table = ShardedEmbedding(SHARDING, 3, dtype=TABLE.dtype, device=device)
        before = table.weight.detach().clone()
        error = error_of(table.load_state_dict, states[rank // 2 * 2])
        assert error == "no error" or torch.equal(table.weight, before)
        table.load_state_dict(states[rank])
        return error, table.gather_table().cpu()

    errors, tables = zip(*on_group(3, load))
    assert all(torch.equal(table, TABLE) for table in tables)
    if len(keys) == 1:
        assert all("ranks 0 and 1 were given equal rows" in error for error in errors)
    else:
        assert errors[0] == errors[2] == "no error"
        assert "holds shards 0 to 1, and this rank's table holds 2 to 3" in errors[1]


def graph_and_score(table, fails=False):
    def score(queries, candidates):
        if fails:
            raise ValueError("a slip before the look-up")
        return table.lookup(queries.entity) @ table.lookup(candidates).T

    triples = np.random.default_rng(0).integers([N_ENTITY, 2, N_ENTITY], size=(30, 3))
    return score, raykg.KGDataset(N_ENTITY, 2, {"train": triples, "test": triples})


def test_lookup_needs_own_entities_in_evaluate_and_predict(on_group):
    def evaluate(rank, device, group):
        table = table_on(device, group=group)
        arguments, options = graph_and_score(table), {"sides": ["tail"], "batch_size": 10, "device": device}
        errors = [error_of(raykg.evaluate, *arguments, group=group, **options)]
        if rank == 0:
            errors.append(error_of(raykg.evaluate, *arguments, world_size=1, **options))
            errors.append(error_of(raykg.predict, *arguments, head=1, relation=0))
        return errors, raykg.evaluate(*arguments, own_entities=table.own_entities, group=group, **options).ranks

    for errors, ranks in on_group(2, evaluate):
        assert all("own_entities=table.own_entities" in error for error in errors)
        np.testing.assert_array_equal(ranks, raykg.evaluate(*graph_and_score(table_on()), sides=["tail"]).ranks)


def test_a_score_that_fails_before_its_lookup_leaves_no_rank_waiting(on_group):
    def evaluate(rank, device, group):
        table = table_on(device)
        options = {"sides": ["tail"], "batch_size": 10, "own_entities": table.own_entities, "device": device}
        error = error_of(raykg.evaluate, *graph_and_score(table, fails=rank == 1), **options)
        assert torch.equal(table.gather_table().cpu(), TABLE)
        return error

    assert all("a slip before the look-up" in error for error in on_group(3, evaluate))


def test_calling_the_module_with_ids_points_to_lookup():
    with pytest.raises(TypeError, match=r"call lookup\(ids\)"):
        table_on()(torch.arange(3))
