from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from scipy import stats

import raykg
from helpers import assert_same_steps, in_process, one_epoch, partitioned, random_triples
from samples import BERT_IDS, real_samples, token_lists, triple_text, unpadded

GRAPH = random_triples(4000)
ENTITIES, RELATIONS = token_lists(200), token_lists(10, 500, 3)
CLS, SEP, MASK = 101, 102, 103


def spelled(triple, max_length=None):
    parts = [list(ENTITIES[triple[0]]), list(RELATIONS[triple[1]]), list(ENTITIES[triple[2]])]
    while max_length is not None and sum(map(len, parts)) + 4 > max_length:
        max(reversed(parts), key=len).pop()
    head, relation, tail = parts
    text = torch.tensor([CLS, *head, SEP, *relation, SEP, *tail, SEP], dtype=torch.int32)
    return {
        "text": text,
        "types": torch.tensor([0] * (len(head) + 2) + [1] * (len(relation) + 1) + [0] * (len(tail) + 1)).int(),
        "attention_mask": torch.ones(len(text), dtype=torch.bool),
        "labels": torch.full_like(text, -1),
        "loss_mask": torch.zeros(len(text), dtype=torch.bool),
        "is_random": torch.tensor(0, dtype=torch.int32),
    }


def in_order(source, epoch=0, shard_bs=64, **options):
    """The samples in the order of the partitioned set."""
    loader = in_process(raykg.PaddedBatchSampler(source, shard_bs, 2, seed=0, **options), shuffle=False)
    loader.set_epoch(epoch)
    return sorted(real_samples(one_epoch(loader)), key=lambda sample: sample["shard"])


def text_of(sample):
    return unpadded(sample, "text", "attention_mask")


@pytest.mark.parametrize("mode", ["ht_shardpair", "h_shard", "t_shard"])
@pytest.mark.parametrize("limits", [{}, {"min_length": 30}, {"max_length": 9}, {"max_length": 4}])
def test_actor_side_padding_equals_the_collate_function(mode, limits):
    triples = partitioned(GRAPH[:300], mode=mode)
    sampler = raykg.PaddedBatchSampler(triple_text(triples, pad_id=7), 5, 2, seed=0, **limits)
    by_shard = np.split(GRAPH[triples.triple_sort_idx], triples.triple_counts.reshape(4, -1).sum(1).cumsum()[:-1])
    for step, batch in enumerate(in_process(sampler, shuffle=False)):
        chosen = [triple for rows in by_shard for triple in rows[10 * step : 10 * step + 10]]
        expected = raykg.bert_padding_collate_fn([spelled(t, limits.get("max_length")) for t in chosen], 7, **limits)
        real = batch.sample_mask.transpose(0, 1)
        assert list(batch) == [*expected, "sample_mask"]
        assert_same_steps(
            [{name: batch[name].transpose(0, 1)[real] for name in expected}],
            [{name: tensor.numpy() for name, tensor in expected.items()}],
        )
        assert (batch.text[~batch.sample_mask] == 7).all()
        assert not batch.attention_mask[~batch.sample_mask].any()


def test_masking_follows_berts_recipe_and_spares_the_markers():
    triples = partitioned(GRAPH)
    source, fates = triple_text(triples, mask_probability=0.3), Counter()
    for sample, triple in zip(in_order(source), GRAPH[triples.triple_sort_idx]):
        original = spelled(triple)["text"].tolist()
        assert not any(sample["loss_mask"][len(original) :])
        for token, was, label, chosen in zip(sample["text"], original, sample["labels"], sample["loss_mask"]):
            assert label == (was if chosen else -1)
            assert chosen or token == was
            if was in (CLS, SEP):
                assert not chosen
            else:
                fates["plain" if not chosen else {MASK: "mask", was: "kept"}.get(token, "random")] += 1
    expected = np.array([0.7, 0.24, 0.03, 0.03]) * sum(fates.values())
    assert stats.chisquare([fates[fate] for fate in ("plain", "mask", "kept", "random")], expected).pvalue > 1e-3


def test_corruption_replaces_one_end_uniformly_with_another_entity_of_its_length():
    triples = partitioned(np.tile([[3, 1, 8]], (6000, 1)))
    owner = {tokens[0]: entity for entity, tokens in enumerate(ENTITIES)}
    outcomes = Counter()
    for sample in in_order(triple_text(triples, corruption_probability=0.5)):
        text = text_of(sample)
        head, tail = owner[text[1]], owner[text[-1 - len(ENTITIES[8])]]
        assert text == spelled((head, 1, tail))["text"].tolist()
        assert (head != 3) + (tail != 8) == sample["is_random"]
        outcomes[head, tail] += 1
    heads, tails = ([e for e in range(200) if len(ENTITIES[e]) == len(ENTITIES[own]) and e != own] for own in (3, 8))
    chances = {(3, 8): 0.5, **{(e, 8): 0.25 / len(heads) for e in heads}, **{(3, e): 0.25 / len(tails) for e in tails}}
    assert outcomes.keys() == chances.keys()
    assert stats.chisquare([outcomes[pair] for pair in chances], [6000 * p for p in chances.values()]).pvalue > 1e-3


def test_an_entity_whose_length_is_unique_is_never_replaced():
    triples = partitioned(np.array([[0, 0, 1], [0, 0, 3]] * 20), n_shard=1, n_entity=4)
    source = raykg.TripleText(triples, [[1], [2, 2], [3, 3], [4, 4, 4]], [[9]], corruption_probability=1, **BERT_IDS)
    assert {(*text_of(sample), sample["is_random"]) for sample in in_order(source)} == {
        (CLS, 1, SEP, 9, SEP, 3, 3, SEP, 1),
        (CLS, 1, SEP, 9, SEP, 4, 4, 4, SEP, 0),
    }


def test_draws_change_with_the_epoch_and_not_with_the_batching():
    source = triple_text(partitioned(GRAPH[:300]), mask_probability=0.3, corruption_probability=0.5)
    first, rebatched, later = (list(map(text_of, in_order(source, *how))) for how in [(0, 64), (0, 7), (1, 64)])
    assert first == rebatched != later


def test_tokens_may_be_arrays_tensors_or_arrow():
    triples = partitioned(GRAPH[:100])
    forms = [ENTITIES, list(map(np.array, ENTITIES)), list(map(torch.tensor, ENTITIES)), pa.array([[0], *ENTITIES])[1:]]
    forms.append(pd.Series(ENTITIES))
    first, *others = (in_order(raykg.TripleText(triples, form, RELATIONS, **BERT_IDS)) for form in forms)
    assert others == [first] * 4


@pytest.mark.parametrize(
    ("entities", "relations", "error", "message"),
    [
        (ENTITIES[:-1], RELATIONS, ValueError, "each of the 200 entities, not 199"),
        (ENTITIES, RELATIONS[:4], ValueError, "none for relation 4"),
        (["a label"] * 200, RELATIONS, TypeError, "tokenize_labels"),
        ([["a", "b"]] * 200, RELATIONS, TypeError, "integer ids"),
        ([[0.5]] * 200, RELATIONS, TypeError, "integer ids"),
        ([[2**31]] * 200, RELATIONS, ValueError, "holds 2147483648"),
        ([[1], None] * 100, RELATIONS, ValueError, "null in sample 1"),
        (dict(enumerate(ENTITIES)), RELATIONS, TypeError, "not a dict"),
        (pd.Series(ENTITIES)[::-1], RELATIONS, TypeError, r"entity_dict\.align"),
        (ENTITIES, [[CLS, *tokens, SEP] for tokens in RELATIONS], ValueError, "add_special_tokens=False"),
    ],
)
def test_bad_tokens_are_refused(entities, relations, error, message):
    with pytest.raises(error, match=message):
        raykg.PaddedBatchSampler(raykg.TripleText(partitioned(), entities, relations, **BERT_IDS), 4, 1, seed=0)


def test_a_cut_into_the_markers_is_refused():
    with pytest.raises(ValueError, match="at least 4"):
        raykg.PaddedBatchSampler(triple_text(partitioned()), 4, 1, seed=0, max_length=3)


def test_tokenize_labels_keeps_text_as_text_and_brings_the_special_ids(tmp_path):
    transformers = pytest.importorskip("transformers")
    words = ["red", "fox", "eats", "[", "]", "sep", "[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]"]
    transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(tmp_path)
    entities = raykg.tokenize_labels(["Red fox", "[SEP]", ""], tmp_path)
    assert list(entities) == entities[:] == [[0, 1], [3, 5, 4], []]

    triples = partitioned(np.array([[0, 0, 1], [2, 0, 2]]), n_shard=1, n_entity=3)
    samples = in_order(raykg.TripleText(triples, entities, raykg.tokenize_labels(["eats"], str(tmp_path))))
    assert [sample["text"] for sample in samples] == [[9, 0, 1, 7, 2, 7, 3, 5, 4, 7], [9, 7, 2, 7, 7, 8, 8, 8, 8, 8]]
    with pytest.raises(TypeError, match=r"texts\[1\]"):
        raykg.tokenize_labels(["red", None], str(tmp_path))


MARKS = ["</s>", "<s>", "<pad>", "<mask>", "<extra_id_0>", "<reserved>"]


def tokenizer_with_marks_as_pieces(kind):
    """As in XLM-R's and T5's, the special tokens are entries of the model's own vocabulary."""
    transformers, tokenizers = map(pytest.importorskip, ["transformers", "tokenizers"])
    pieces = ["<unk>", *MARKS, "fox", *sorted({*"".join(MARKS), "▁"})]
    if kind == "unigram":
        backend = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    else:
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({p: i for i, p in enumerate(pieces)}, "<unk>"))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.normalizer = tokenizers.normalizers.NFKC()
    backend.add_special_tokens(MARKS)
    names = dict(zip(["sep_token", "cls_token", "pad_token", "mask_token"], MARKS))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", **names)


@pytest.mark.parametrize("kind", ["unigram", "words"])
def test_marks_that_the_vocabulary_holds_as_pieces_stay_text(kind):
    tokenizer = tokenizer_with_marks_as_pieces(kind)
    wide = "\N{FULLWIDTH LESS-THAN SIGN}/s>"  # a separator only once it is normalised
    lists = raykg.tokenize_labels([f"fox {mark} fox" for mark in [*MARKS, wide]], tokenizer)
    for mark, ids in zip([*MARKS, "</s>"], lists):
        tokens = tokenizer.convert_ids_to_tokens(ids)
        assert [token for token in tokens if token != "▁"] == ["fox", *mark, "fox"]
    assert raykg.tokenize_labels(["fox ☃"], tokenizer)[0] == tokenizer.encode("fox ☃", add_special_tokens=False)


def test_markers_are_never_guessed():
    with pytest.raises(ValueError, match="needs cls_id, sep_id, pad_id, since"):
        raykg.TripleText(partitioned(), ENTITIES, RELATIONS)
    with pytest.raises(ValueError, match="needs mask_id, since"):
        raykg.TripleText(partitioned(), ENTITIES, RELATIONS, mask_probability=0.1, cls_id=1, sep_id=2, pad_id=0)


def bert_tokenizer(*words):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    return pytest.importorskip("transformers").BertTokenizer(vocab={word: i for i, word in enumerate(words)})


def test_entities_and_relations_must_share_a_tokenizer_which_may_grow():
    triples, tokenizer = partitioned(np.array([[0, 0, 1]]), n_shard=1, n_entity=2), bert_tokenizer("fox", "hen")
    entities = raykg.tokenize_labels(["fox", "hen"], tokenizer)
    with pytest.raises(ValueError, match="different tokenizers: id 5 is 'fox' in one and 'hen' in the other"):
        raykg.TripleText(triples, entities, raykg.tokenize_labels(["hen"], bert_tokenizer("hen", "fox")))
    tokenizer.add_tokens(["eats"])
    relations = raykg.tokenize_labels(["eats"], tokenizer)
    for tokens in (entities, list(entities)):
        assert raykg.TripleText(triples, tokens, relations).encode(0, 0, 1)["input_ids"].tolist() == [
            [2, 5, 3, 7, 3, 6, 3]
        ]


@pytest.mark.parametrize("kind", [dict, pd.Series])
def test_texts_by_label_are_aligned_and_never_taken_by_position(kind):
    graph, tokenizer = raykg.KGDataset.read([("aspirin", "treats", "pain")]), bert_tokenizer("drug", "illness")
    texts = kind({"pain": "illness", "aspirin": "drug"})
    with pytest.raises(TypeError, match=r"graph\.entity_dict\.align"):
        raykg.tokenize_labels(texts, tokenizer)
    assert list(raykg.tokenize_labels(graph.entity_dict.align(texts), tokenizer)) == [[5], [6]]


@pytest.mark.parametrize("texts", [{"a", "b"}, pd.DataFrame({"text": ["a"]}), "ab"])
def test_what_is_no_list_of_texts_is_refused(texts):
    with pytest.raises(TypeError, match="a text for each id"):
        raykg.tokenize_labels(texts, None)


@pytest.mark.parametrize("max_length", [None, 9])
def test_encode_spells_triples_as_the_batches_do_without_their_draws(max_length):
    source = triple_text(partitioned(), mask_probability=0.5, corruption_probability=0.5, pad_id=7)
    head, relation, tails = torch.tensor([[3], [8]]), np.array([[1], [4]]), [5, 6, 199]
    triples = [(h, r, t) for h, r in ((3, 1), (8, 4)) for t in tails]
    expected = raykg.bert_padding_collate_fn([spelled(triple, max_length) for triple in triples], 7)
    names = {"input_ids": "text", "token_type_ids": "types", "attention_mask": "attention_mask"}
    torch.testing.assert_close(
        source.encode(head, relation, tails, max_length),
        {name: expected[field].long() for name, field in names.items()},
    )
    assert source.encode([], [], [])["input_ids"].shape == (0, 0)
    with pytest.raises(ValueError, match="relation holds 10"):
        source.encode(0, 10, 0)
