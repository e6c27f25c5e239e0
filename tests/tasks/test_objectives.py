from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

import lmkit
from lmkit.data.chunks import Corpus
from lmkit.data.examples import NO_TARGET, Batch, Example
from lmkit.data.store import DataFolder
from lmkit.models.draft import Draft
from lmkit.options import resolve
from lmkit.registry import architectures, tasks
from tests.support import SMALL, logged, write_lines

OBJECTIVES = [
    ("gpt-tiny", "causal-lm"),
    ("bert-tiny", "causal-lm"),
    ("bert-tiny", "masked-lm"),
    ("bert-tiny", "permuted-lm"),
    ("bert-tiny", "multitask-masked-lm"),
    ("bart-tiny", "denoising"),
    ("bart-tiny", "masked-seq2seq"),
]


def set_up(folder, arch, name, **options):
    data = DataFolder(folder)
    torch.manual_seed(0)
    bundle = Draft.new(
        replace(architectures[arch].config, width=16, heads=2, ffn_width=16), data.tokenizer
    )
    task = tasks[name](resolve(tasks[name].Options, {"tokens_per_sample": 48} | options), bundle)
    task.prepare(columns := data.open("train"))
    bundle.use_heads(task.heads())
    bundle.model.eval()
    return task, columns


def sequences_of(task, columns, epochs=1):
    examples = task.examples(columns)
    return [
        examples.example(1, epoch, i).sequences[0]
        for epoch in range(epochs)
        for i in range(len(examples))
    ]


def states_of(task, sequence):
    batch = Batch.of([Example([sequence])])
    with torch.no_grad():
        return task.bundle.model(batch.tokens, batch.source)


@pytest.mark.parametrize(("arch", "name"), OBJECTIVES)
def test_no_prediction_sees_its_own_target(arch, name, corpus):
    """Change one token of the stored text, and build the example again with the same noise."""
    options = {"sentence_task": "none"} if name == "masked-lm" else {}
    options |= {"mask_whole_words": False} if name == "denoising" else {}
    task, columns = set_up(corpus, arch, name, **options)
    before = task.examples(columns).example(1, 1, 0).sequences[0]
    states, checked, influential = states_of(task, before), 0, 0
    for position in range(len(before.ids)):
        tokens = columns["text"].values.copy()
        tokens[position] = 5 + (tokens[position] == 5)
        changed = columns | {"text": replace(columns["text"], values=tokens)}
        after = task.examples(changed).example(1, 1, 0).sequences[0]
        moved = (states_of(task, after) != states).any(1).numpy()
        influential += moved.any()
        own = after.targets != before.targets
        if before.masked is not None:
            own &= before.masked & after.masked
        assert not moved[own].any()
        checked += own.sum()
    assert checked >= 4
    assert influential >= 10


def test_permuted_lm_sees_exactly_the_earlier_targets(corpus):
    task, columns = set_up(corpus, "bert-tiny", "permuted-lm")
    sequence = sequences_of(task, columns)[0]
    queries = np.flatnonzero(sequence.targets != NO_TARGET)
    assert len(queries) == round((len(sequence.ids) - len(queries) - 2) / 6)
    for turn, query in enumerate(queries):
        ids = sequence.ids.copy()
        ids[sequence.positions[query]] += 1
        moved = (states_of(task, replace(sequence, ids=ids)) != states_of(task, sequence)).any(1)
        assert moved[queries].tolist() == [later > turn for later in range(len(queries))]
        assert not moved[sequence.ranks[1] == 0].any()


@pytest.mark.parametrize(("arch", "name"), OBJECTIVES)
def test_examples_are_a_function_of_seed_epoch_and_index_within_their_size(arch, name, corpus):
    task, columns = set_up(corpus, arch, name)
    examples = task.examples(columns)

    def drawn(seed, epoch):
        batch = examples.batch(seed, epoch, np.arange(20))
        return (batch.source or batch.tokens).ids.tolist(), batch.targets.tolist()

    assert drawn(1, 1) == drawn(1, 1)
    assert name == "causal-lm" or drawn(2, 1) != drawn(1, 1) != drawn(1, 2)
    for sequence in sequences_of(task, columns, 3):
        assert sequence.size <= 48 or sequence.positions.max() < 48
        assert (sequence.targets != NO_TARGET).any()


def test_masked_lm_layout_and_budget(corpus):
    task, columns = set_up(corpus, "bert-tiny", "masked-lm")
    bos, eos, mask = (task.tokenizer[role] for role in ("bos", "eos", "mask"))
    shown = Counter()
    for sequence in sequences_of(task, columns, 20):
        ids, chosen = sequence.ids, sequence.targets != NO_TARGET
        first, last = np.flatnonzero(ids == eos)
        assert (ids[0], last) == (bos, len(ids) - 1)
        assert sequence.segments.tolist() == [0] * (first + 1) + [1] * (last - first)
        assert chosen.sum() == max(round(0.15 * len(ids)), 1)
        assert mask not in ids[~chosen]
        assert np.isin(sequence.targets[chosen], task.tokenizer.ordinary_ids).all()
        shown.update(
            np.where(ids == mask, "mask", np.where(ids == sequence.targets, "same", "other"))[
                chosen
            ]
        )
    shares = [shown[kind] / shown.total() for kind in ("mask", "same", "other")]
    assert shares == pytest.approx([0.8, 0.1, 0.1], abs=0.012)


def test_multitask_masks_have_the_papers_shares(corpus):
    task, columns = set_up(corpus, "bert-tiny", "multitask-masked-lm")
    kinds = Counter()
    for sequence in sequences_of(task, columns, 12):
        steps = np.diff(sequence.ranks[0])
        kinds[int(steps[0]), int(steps[-1])] += 1
    shares = {kind: count / kinds.total() for kind, count in kinds.items()}
    assert shares == pytest.approx(
        {(1, 1): 1 / 6, (-1, -1): 1 / 6, (0, 0): 1 / 3, (0, 1): 1 / 3}, abs=0.03
    )


def test_masked_seq2seq_hides_one_span_of_half_the_text(corpus):
    task, columns = set_up(corpus, "bart-tiny", "masked-seq2seq")
    corpus_ = Corpus(columns)
    for sequence, start in zip(sequences_of(task, columns), corpus_.chunks(46), strict=False):
        span = np.flatnonzero(sequence.source == task.tokenizer["mask"])
        assert (np.diff(span) == 1).all()
        assert abs(len(span) - (len(sequence.source) - 2) / 2) <= 0.5
        assert sequence.targets.tolist() == corpus_.tokens[start + span - 1].tolist()


@pytest.mark.parametrize(
    "noise", ["mask", "delete", "infill", "permute", "rotate", "mask,delete,infill,permute,rotate"]
)
def test_denoising_damages_the_source_and_leaves_the_target_whole(noise, corpus):
    task, columns = set_up(corpus, "bart-tiny", "denoising", noise=noise, tokens_per_sample=160)
    sequences, ends = sequences_of(task, columns), [task.tokenizer["bos"], task.tokenizer["eos"]]
    assert (
        np.concatenate([each.targets[1:-1] for each in sequences]).tolist()
        == columns["text"].values.tolist()
    )
    for each in sequences:
        assert each.source[[0, -1]].tolist() == each.targets[[0, -1]].tolist() == ends
        assert each.ids.tolist() == [ends[1], *each.targets[:-1]]
    assert np.mean([each.source.tolist() != each.targets.tolist() for each in sequences]) > 0.4


@pytest.mark.parametrize("kind", ["unigram", "bpe", "wordpiece", "byte-bpe"])
@pytest.mark.parametrize(
    "parts",
    [
        ["One cat!", " Two dogs?", " Ten owls."],
        ["猫がいる。", "犬もいる！", "鳥は？"],
        ["यह घर है।", " वह पेड़ है।", " नदी बहती है।"],
    ],
)
def test_permutation_moves_whole_sentences_with_any_tokenizer_and_script(kind, parts):
    folder = lmkit.preprocess(train=write_lines("text", ["".join(parts)] * 20), tokenizer_type=kind)
    task, columns = set_up(folder, "bart-tiny", "denoising", noise="permute", tokens_per_sample=128)
    orders = set()
    for sequence in sequences_of(task, columns, 4):
        text = task.tokenizer.decode(sequence.source).replace(" ", "")
        order = sorted((part.replace(" ", "") for part in parts), key=text.index)
        assert "".join(order) == text
        orders.add(tuple(order))
    assert len(orders) == 6


@pytest.fixture(scope="module")
def wikitext(real_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wikitext")
    for split, name, size in (("train", "valid", 300_000), ("valid", "test", 20_000)):
        text = (real_data / f"wikitext-2-raw/wiki.{name}.raw").read_text(encoding="utf-8")
        (folder / split).write_text(text[:size], encoding="utf-8")
    return lmkit.preprocess(
        train=folder / "train", valid=folder / "valid", vocab_size=500, destdir=folder / "data"
    )


@pytest.mark.parametrize(
    "options",
    [f"--arch {arch} --task {name}" for arch, name in OBJECTIVES]
    + [
        "--arch bert-tiny --sentence-task sop --mask-whole-words",
        "--arch bart-tiny --noise mask,delete,rotate",
    ],
)
def test_validation_loss_falls_on_real_text(options, wikitext, cli):
    cli(
        "pretrain",
        wikitext,
        options,
        SMALL,
        "--tokens-per-sample 64 --batch-size 8 --max-update 60 --validate-interval-updates 5",
        "--paper-init",  # Otherwise an encoder starts where these few updates end.
    )
    first, *_, last = logged("checkpoints", "valid")
    assert last["nll_loss"] < first["nll_loss"] - 0.3
