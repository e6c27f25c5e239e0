"""What is loaded is one whole model, or else an error."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from lmkit.checkpoints.loading import load_bundle
from lmkit.training.run_folder import RunFolder
from tests.peers import random_peer
from tests.support import sentences, write_lines


def python(program, *arguments, **environment):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=90, env=os.environ | environment
    )


def test_a_model_that_is_loaded_while_its_run_saves_is_one_checkpoint(pretrained):
    bundle, folder = load_bundle(str(pretrained("gpt"))), RunFolder(Path("run"))
    shapes = bundle.model.state_dict()

    def save(number):
        bundle.metadata.task_state["number"] = number
        weights = {name: torch.full_like(x, number) for name, x in shapes.items()}
        folder.save_model("checkpoint_best", bundle, weights)

    save(0)
    with ThreadPoolExecutor(1) as saver:
        saving, seen = [saver.submit(save, number) for number in range(1, 150)], set()
        while not saving[-1].done():
            loaded = load_bundle("run")
            values = {x.flatten()[0].item() for x in loaded.model.state_dict().values()}
            assert values == {loaded.metadata.task_state["number"]}
            seen |= values
    assert len(seen) > 3


def test_weights_that_are_cut_short_give_an_error_and_never_kill_the_process(classifier):
    shutil.copytree(classifier / "checkpoint_last", "model")
    write_lines("in.txt", ["The cat."])
    program = """
import os, lmkit
predict = lmkit.LoadedModel.predict_records
def cut_first(*given):
    os.truncate("model/model.safetensors", 5000)
    return predict(*given)
lmkit.LoadedModel.predict_records = cut_first
lmkit.predict(model="model", input="in.txt")
"""
    done = python(program)
    assert (done.returncode, "cannot read the weights in model" in done.stderr) == (1, True)


def test_loading_takes_little_more_address_space_than_the_weights():
    random_peer("bert", Path("model"), num_hidden_layers=12, vocab_size=200_000)
    program = """
import lmkit, re
from lmkit.checkpoints.loading import load_bundle
peak = lambda: int(re.search(r"VmPeak:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
load_bundle("model")
before, kept = peak(), [load_bundle("model") for _ in range(2)]
print(peak() - before)
"""
    if not Path("/proc/self/status").exists():
        pytest.skip("needs Linux, which tells a process its address space")
    assert int(python(program).stdout) < 6 * Path("model/model.safetensors").stat().st_size


def test_a_loaded_model_works_in_a_forked_pool(classifier):
    program = """
import lmkit, multiprocessing, signal, sys, torch
torch.set_num_threads(2)
model, texts = lmkit.load(sys.argv[1]), ["The cat sees the dog. " * 8] * 64
def label(texts): return model.predict(texts)[0]["label"]
here = label(texts)
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(pool.map_async(label, [texts] * 2).get(30) == [here] * 2)
    try: pool.map(model.predict, [texts])
    except lmkit.LmkitError as error: print(error)
"""
    assert python(program, classifier).stdout.startswith("True\na loaded model cannot be sent")


@pytest.mark.parametrize("name", ["stack.blocks.0.feed_forward.input.weight", "pooler"])
def test_a_run_refuses_a_model_in_which_one_number_has_changed(name, cli, pretrained):
    write_lines("train.csv", ["text,label", *(f"{x},{n % 2}" for n, x in enumerate(sentences(4)))])
    cli("convert", pretrained("bert"), "base")
    run = "finetune --task classification --train train.csv --model base --max-update 1"
    cli(run)
    assert "is finished" in cli(run).err
    weights = {key: x.clone() for key, x in load_file("base/model.safetensors").items()}
    next(x for key, x in weights.items() if key.startswith(name) and x.ndim > 1)[1, 1] += 1e-3
    save_file(weights, "base/model.safetensors")
    assert "the content of the --model differs" in cli.fails(run)
    shutil.rmtree("base")
    assert "is finished" in cli(run).err
