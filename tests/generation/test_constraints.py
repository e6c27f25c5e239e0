"""Terms, bans and prefixes hold for any model, in any company."""

import json
import random
import re
from pathlib import Path

import pytest
import torch

import lmkit
from lmkit.generation.bans import bans_for
from lmkit.generation.running_batch import RunningBatch
from lmkit.io.readers.phrases import read_phrases
from tests.peers import VOCABULARY, random_peer, set_generation
from tests.support import ANIMALS, sentences, set_cpu_traits, write_lines

TERMS = {"w10": "w25 w26", "w11": "w27", "w12 w13": "w28 w29 w25"}
SOURCES = ["w20 w10 w21", "w22 w23", "w11 w12 w13 w10", "w12 w24 w11"]


@pytest.fixture(scope="module", params=["bart", "t5"])
def peer(request, tmp_path_factory):
    model = random_peer(request.param, path := tmp_path_factory.mktemp("peer"), spread=0.1)
    # With several end tokens, a random model ends soon.
    set_generation(path, {"eos_token_id": [2, *range(30, 40)], "decoder_start_token_id": 2})
    return path, model


@pytest.mark.parametrize("steps", [1, 4])
def test_each_output_has_the_terms_of_its_own_source(peer, steps, monkeypatch):
    set_cpu_traits(monkeypatch, steps_between_syncs=steps)
    model = lmkit.load(peer[0])
    plain, found = (model.generate(SOURCES, max_len=30, terms=x) for x in (None, TERMS))
    for source, before, after in zip(SOURCES, plain, found, strict=True):
        asked = [target for term, target in TERMS.items() if term in source]
        assert all(target in after for target in asked)
        assert (before == after) == (not asked)
    assert found == [model.generate(each, max_len=30, terms=TERMS) for each in SOURCES]


def test_inputs_with_other_terms_and_prefixes_share_their_steps(peer, monkeypatch):
    sizes, advance = [], RunningBatch.advance

    def counting(batch, steps):
        sizes.append([len(group.requests) for group in batch._groups.values()])
        advance(batch, steps)

    monkeypatch.setattr(RunningBatch, "advance", counting)
    lmkit.load(peer[0]).generate(["w10", "w11"], prefix=["w9", "w8 w7"], terms=TERMS, max_len=9)
    assert sizes[0] == [2]


def test_a_prefix_is_continued_as_transformers_continues_it(peer):
    folder, theirs = peer
    model, starts = lmkit.load(folder), ["w9 w8", "", "w15", "w16 w17 w18"]
    config = model.generation_config({"max_len": 12})
    generation = model.generation(SOURCES, config, starts=starts)
    for request, start, (output,) in zip(
        generation.requests, starts, generation.run(), strict=True
    ):
        given = [2, *(int(word[1:]) for word in start.split())]
        expected = theirs.generate(
            torch.tensor(request.prompt.source)[None],
            decoder_input_ids=torch.tensor([given]),
            max_length=len(output.hypothesis.tokens) + 1,
            eos_token_id=VOCABULARY,
            forced_eos_token_id=None,
            use_cache=False,
            decoder_start_token_id=2,
        )
        assert output.hypothesis.tokens == expected[0, 1:].tolist()
        assert output.text.startswith(start)


def test_a_ban_holds_however_a_phrase_is_spelled_in_tokens(pretrained):
    """A search that draws at random over a few letters tries every spelling."""
    tokenizer, rng = lmkit.load(pretrained("bart")).bundle.tokenizer, random.Random(0)
    size, phrases = len(tokenizer), ("the", "he e", "at")
    spellings = tokenizer.spellings(size)
    few = [n for n in tokenizer.ordinary_ids.tolist() if set(spellings[n]) <= set(b"Thea t.")]
    bans, forms = bans_for(phrases, tokenizer, size), r"\b(the|The|he e|at)\b"

    def written(is_banning):
        tokens = [tokenizer["bos"]]
        for _ in range(1000):
            log_probs = torch.zeros(1, 1, size)
            if is_banning:
                bans.apply(log_probs, torch.tensor([[tokens[-20:]]]))
            tokens.append(rng.choice([n for n in few if log_probs[0, 0, n] == 0]))
        return b"".join(spellings[n] for n in tokens[1:]).decode()

    assert re.search(forms, written(False))
    assert not re.search(forms, text := written(True))
    assert re.search(r"\wthe\b|\wat\b", text)


@pytest.mark.hub
def test_t5_takes_terms_bans_and_prefixes_from_files(hub, cli):
    write_lines("in.csv", ["source,start", "The house is small.,", "The dog is in the garden.,Im"])
    write_lines("terms.tsv", ["English\tGerman", "House\tPalast", "house\tGebäude"])
    write_lines("ban.txt", ["klein", ""])
    command = ("generate --input in.csv --model", hub("google-t5/t5-small"))
    command += (["--source-prefix", "translate English to German:"],)
    first, second = cli(*command, "--source-column source").lines
    assert (first, second) == ("Das Haus ist klein.", "Der Hund ist im Garten.")
    first, second = cli(*command, "--prefix-column start --terms terms.tsv --ban ban.txt").lines
    assert "Gebäude ist" in first
    assert not re.search(r"\bklein\b", first)
    assert second.startswith("Im Garten")


@pytest.mark.hub
def test_a_term_keeps_its_link_and_its_emphasis(hub):
    model, terms = lmkit.load(hub("google-t5/t5-small")), {"printer": "Druckgerät"}
    sources = ["See the [printer](docs/printer.md) page.", "Switch the **printer** on."]
    link, bold = model.generate(sources, terms=terms, source_prefix="translate English to German:")
    assert re.search(r"\[Druckgerät[^]]*\]\(docs/printer\.md\)", link)
    assert "**Druckgerät**" in bold


@pytest.mark.hub
def test_a_term_is_not_run_on_into_a_longer_word(hub):
    model, source = lmkit.load(hub("google-t5/t5-small")), "They use their mobile phones."
    ask = {"source_prefix": "translate English to Romanian:"}
    assert re.search(r"\bmobil\w", model.generate(source, **ask))
    assert re.search(r"\bmobil\b", model.generate(source, terms={"mobile": "mobil"}, **ask))


@pytest.mark.parametrize(
    "content",
    [
        "cat\tfox\nowl\tyak\n",
        "\ufeffSource;Target\r\ncat;fox\r\n\r\nowl;yak\r\n",
        "Our glossary\n\nnote,target,source\nx,fox,cat\n,yak,owl\n",
        "en\tde\n cat \tfox\nowl\tyak\ncat\tfox\n",
    ],
)
def test_a_glossary_may_be_saved_in_many_ways(content, pretrained):
    Path("terms.txt").write_bytes(content.encode())
    config = lmkit.load(pretrained("bart")).generation_config({"terms": "terms.txt"})
    assert config.glossary == (("cat", "fox"), ("owl", "yak"))


@pytest.mark.parametrize(
    ("family", "lines", "options", "said"),
    [
        ("bart", ["cat\tfox", "owl"], "", "line 2: a row needs a term and its translation"),
        ("bart", ["cat\tfox", "cat\tyak"], "", "line 2: 'cat' has another translation"),
        ("bart", [], "", "holds no terms"),
        ("bart", ["cat\t猫"], "", "cannot write '猫'"),
        ("bart", ["cat\tred fox"], "--ban ban.txt", "which --ban forbids"),
        ("bart", ["cat\tfox"], "--sampling", "--terms does not apply to --sampling"),
        ("gpt", ["cat\tfox"], "", "continues its prompt"),
    ],
)
def test_refusals(family, lines, options, said, cli, pretrained):
    write_lines("terms.tsv", lines)
    write_lines("ban.txt", ["fox"])
    command = "generate --terms terms.tsv --input ban.txt", options, "--model", pretrained(family)
    assert said in cli.fails(*command)


def test_a_ban_list_may_be_a_table_and_a_glossary_that_fits_nothing_gets_a_notice(cli, pretrained):
    write_lines("ban.csv", ['"red, fox",rude', ",", "owl,"])
    assert read_phrases(Path("ban.csv"), "utf-8") == ["red, fox", "owl"]
    write_lines("in.txt", ["The cat."])
    for term, is_noticed in (("cat", False), ("dog", True)):
        write_lines("terms.tsv", [f"{term}\tyak"])
        said = cli(
            "generate --input in.txt --terms terms.tsv --max-len 9 --model", pretrained("bart")
        )
        assert ("no input has any of the --terms" in said.err) == is_noticed


def test_a_gpt_keeps_off_banned_words(cli, pretrained):
    def words(*options):
        command = (
            "generate --input in.txt --max-len 30 --format jsonl --sampling --model",
            pretrained("gpt"),
        )
        texts = (json.loads(line)["text"] for line in cli(*command, *options).lines)
        return set(re.findall(r"\w+", " ".join(texts)))

    write_lines("in.txt", sentences(6))
    write_lines("ban.txt", banned := {*words(), *ANIMALS})
    assert banned > set(ANIMALS)
    assert not banned & words("--ban ban.txt")
