"""Trains a small BERT on triples' text, to fill in masked tokens and spot corrupted triples, and ranks with it."""

from __future__ import annotations

import argparse
import itertools
import statistics
from collections.abc import Iterable

import torch
import transformers
from torch import Tensor, nn

import raykg

MAX_LENGTH, N_CANDIDATES = 64, 50


class SmallBert(nn.Module):
    def __init__(self, vocab_size: int, dim: int = 128) -> None:
        super().__init__()
        sizes = {"hidden_size": dim, "intermediate_size": 4 * dim, "num_hidden_layers": 2, "num_attention_heads": 2}
        self.bert = transformers.BertModel(transformers.BertConfig(vocab_size=vocab_size, **sizes))
        self.token_head, self.corruption_head = nn.Linear(dim, vocab_size), nn.Linear(dim, 2)

    def forward(self, batch: raykg.SampleList) -> Tensor:
        # Selecting the real samples also turns [step, shard, sample] into one axis.
        rows = raykg.SampleList({name: tensor[batch.sample_mask] for name, tensor in batch.items()})
        out = self.bert(rows.text, attention_mask=rows.attention_mask, token_type_ids=rows.types)
        # Scoring the whole vocabulary is the costly part, so only the masked tokens are scored.
        guesses, truth = self.token_head(out.last_hidden_state[rows.loss_mask]), rows.labels[rows.loss_mask].long()
        token_loss = nn.functional.cross_entropy(guesses, truth, reduction="sum") / max(len(truth), 1)
        return token_loss + nn.functional.cross_entropy(self.corruption_head(out.pooler_output), rows.is_random.long())


def readable(labels: Iterable[str]) -> list[str]:
    return [label.replace("_", " ") for label in labels]


def triple_text(graph: raykg.KGDataset, tokenizer: transformers.PreTrainedTokenizerBase) -> raykg.TripleText:
    if graph.entity_dict is None or graph.relation_dict is None:
        raise SystemExit("this graph has ids but no labels, so there is no text to train on")
    sharding = raykg.Sharding.create(graph.n_entity, n_shard=2, seed=0)
    return raykg.TripleText(
        raykg.PartitionedTripleSet.create_from_dataset(graph, "train", sharding),
        raykg.tokenize_labels(readable(graph.entity_dict), tokenizer),
        raykg.tokenize_labels(readable(graph.relation_dict), tokenizer),
        mask_probability=0.15,
        corruption_probability=0.5,
    )


def train(model: SmallBert, loader: raykg.Loader, n_steps: int) -> None:
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-3), []
    epochs = itertools.chain.from_iterable(itertools.repeat(loader))
    for step, batch in enumerate(itertools.islice(epochs, n_steps), 1):
        loss = model(batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step % max(n_steps // 10, 1) == 0:
            print(f"step {step:4}  loss {statistics.mean(losses):.3f}", flush=True)
            losses.clear()


def rank(model: SmallBert, text: raykg.TripleText, graph: raykg.KGDataset, n_rows: int) -> raykg.EvaluationResult:
    """Every triple costs a pass through the model, so this ranks a sample of rows among a sample of entities."""

    def score(triples: raykg.SampleList) -> Tensor:
        out = model.bert(**text.encode(triples.head, triples.relation, triples.tail, MAX_LENGTH))
        logits: Tensor = model.corruption_head(out.pooler_output)
        return logits[:, 0] - logits[:, 1]

    generator, device = torch.Generator().manual_seed(0), model.token_head.weight.device
    rows = torch.randperm(graph.splits["test"], generator=generator)[:n_rows]
    some = torch.randperm(graph.n_entity, generator=generator)[:N_CANDIDATES]
    print(f"Ranking {len(rows):,} test triples among {len(some)} random entities", flush=True)
    return raykg.evaluate(score, graph, "test", pairwise=True, rows=rows, candidates=some, device=device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="a labelled graph's file or folder (default: a generated one)")
    parser.add_argument("--tokenizer", default="google-bert/bert-base-uncased", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--rows", type=int, default=200, help="test triples to rank")
    args = parser.parse_args()

    graph = raykg.KGDataset.read(args.data) if args.data else raykg.generated_graph()
    if list(graph.splits) == ["train"]:
        graph = raykg.KGDataset.read(args.data, split=(0.9, 0.05, 0.05))
    if not graph.splits.get("test"):
        raise SystemExit(f"{args.data} has no test triples to rank")
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.tokenizer)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    text, model = triple_text(graph, tokenizer), SmallBert(len(tokenizer)).to(device)
    sampler = raykg.PaddedBatchSampler(text, 32, batches_per_step=1, seed=0, read_ahead=32, max_length=MAX_LENGTH)
    with raykg.joined_or_local_ray(), raykg.Loader(sampler, device=device) as loader:
        train(model, loader, args.steps)
        stats = loader.stats()
    print(f"{stats['samples']:,} samples, {stats['padding_share']:.0%} padding, {stats['truncated_samples']} cut short")
    print(rank(model, text, graph, args.rows))


if __name__ == "__main__":
    main()
