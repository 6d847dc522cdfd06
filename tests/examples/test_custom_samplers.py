"""The two examples of a user's own samplers do what they say, through real actors."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import raykg
from helpers import assert_same_steps, in_process, one_epoch
from raykg import generated_graph

pytestmark = pytest.mark.usefixtures("cluster")

EXAMPLES = Path(__file__).parents[2] / "examples"
DATASET = generated_graph()
TRAIN = DATASET.triples["train"]
KNOWN = set(map(tuple, TRAIN.tolist()))


def sampler_of(name):
    return runpy.run_path(str(EXAMPLES / name))["make_sampler"](DATASET)


def printed_by(name, capsys):
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return capsys.readouterr().out.splitlines()


def test_the_batch_sampler_draws_rare_relations_as_often_as_common_ones(capsys):
    rows = [line.rsplit(None, 2) for line in printed_by("custom_batch_sampler.py", capsys)[1:]]
    assert [row[0] for row in rows] == list(DATASET.relation_dict)
    in_graph, drawn = (np.array([float(row[column].rstrip("%")) for row in rows]) for column in (1, 2))
    assert in_graph.max() > 50 * in_graph.min()
    assert drawn.max() < 1.5 * drawn.min()


def test_the_negative_sampler_shows_true_triples_and_their_negatives(capsys):
    entities, relations = list(DATASET.entity_dict), list(DATASET.relation_dict)
    sentences = {f"{entities[h]} {relations[r]} {entities[t]}" for h, r, t in KNOWN}
    lines = printed_by("custom_negative_sampler.py", capsys)
    assert len(lines) == 25
    assert set(lines[::5]) <= sentences
    assert all(line.split(None, 1)[1] in entities for line in lines if line not in lines[::5])


def test_the_negatives_are_tails_of_the_same_relation_and_true_ones_are_masked():
    sampler = sampler_of("custom_negative_sampler.py")
    with raykg.Loader(sampler, num_actors=1, layout="global") as loader:
        steps = one_epoch(loader)
    assert_same_steps(steps, one_epoch(in_process(sampler, layout="global")))
    step, ranges = steps[0], {(r, t) for _, r, t in KNOWN}
    columns = np.broadcast_arrays(step["head"][..., None], step["relation"][..., None], step["negative"])
    corrupted = list(zip(*(column.ravel().tolist() for column in columns)))
    assert {triple[1:] for triple in corrupted} <= ranges
    assert step["negative_mask"].ravel().tolist() == [triple not in KNOWN for triple in corrupted]
    assert not step["negative_mask"].all()
