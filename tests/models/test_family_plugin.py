"""The manual's family, against transformers. It runs in processes of its own, as plug-ins do."""

import json
import subprocess
from pathlib import Path

import pytest
import torch
import transformers

from tests.peers import random_peer
from tests.release.pages import MANUALS, blocks, examples_to_run
from tests.support import LMKIT, one_thread, write_lines

PROMPTS = [list(range(5, 25)), [9, 7], [30, 6, 6, 11, 20, 8]]


def run(command):
    words = [*LMKIT, *command.split(), "--user-dir", "neo.py"]
    return subprocess.check_output(words, env=one_thread(), text=True)


def assert_generates_as(peer, folder):
    options = "--beam 3 --min-len 12 --max-len 12 --format jsonl"
    lines = run(f"generate --model {folder} --input prompts.txt {options}").splitlines()
    for prompt, ours in zip(PROMPTS, map(json.loads, lines), strict=True):
        theirs = peer.generate(
            torch.tensor([prompt]),
            num_beams=3,
            min_new_tokens=12,
            max_new_tokens=12,
            return_dict_in_generate=True,
            output_scores=True,
        )
        written = theirs.sequences[0, len(prompt) :].tolist()
        assert ours["text"].split() == [f"w{token}" for token in written if token >= 5]
        assert ours["score"] == pytest.approx(theirs.sequences_scores.item(), abs=1e-4)


def families_in(page):
    return [each for each in blocks(page, "python") if "register_family" in each]


@pytest.mark.parametrize(("manual", "name"), examples_to_run(["plugins.md"], families_in))
def test_it_imports_trains_and_exports(manual, name):
    Path("neo.py").write_text(*families_in(MANUALS[manual][name]))
    write_lines("prompts.txt", [" ".join(f"w{token}" for token in each) for each in PROMPTS])
    original = random_peer("gpt-neo", "original")
    assert_generates_as(original, "original")

    run("preprocess --train prompts.txt --valid prompts.txt --tokenizer original")
    run("pretrain --model original --max-update 8 --lr 1e-2 --lora-rank 2 --save-dir tuned")
    run("pretrain --arch gpt-neo-125m --layers 3 --width 16 --max-update 2 --save-dir new")
    for name in ("tuned", "new"):
        run(f"convert --to hf {name} {name}-hf")
        load = transformers.AutoModelForCausalLM.from_pretrained
        exported, report = load(f"{name}-hf", output_loading_info=True)
        assert type(exported) is type(original)
        assert not any(report.values())
        assert_generates_as(exported, name)
