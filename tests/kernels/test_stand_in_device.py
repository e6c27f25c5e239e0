"""Every task on a stand-in for a GPU: no tensor is misplaced, and little is waited for."""

import contextlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.device_commands import LATER, TRAINING, USING, make_inputs
from tests.release.runs import DURATION, SIZE
from tests.serving.server import approximately, serving
from tests.support import ROOT, logged, one_thread, write_lines

OTHERS = {
    # A fast path's trial, which does wait, comes once for each process.
    "trial": f"{TRAINING['fp16']} --max-update 2 --checkpoint-activations --save-dir trial",
    "detection": f"pretrain corpus --arch bert-tiny {SIZE} --task rtd {DURATION} --save-dir rtd",
    "search": "search --model models/bert --corpus pairs.en --input pairs.de",
    "one by one": f"{USING['features']} --batch-size 1",
    "in bf16": "generate --model bart --input pairs.en --beam 2 --max-len 4 --precision bf16",
    "resumed": f"{TRAINING['bert']} {DURATION} --save-dir runs/bert",
}
pytestmark = pytest.mark.xdist_group("stand-in")


def on_the_device(commands, folder, sabotage=""):
    (folder / "commands").write_text("\n".join(commands.values()))
    program = f"import runpy\n{sabotage}\nrunpy.run_module('tests.stand_in', run_name='__main__')"
    environment = one_thread() | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", program, "commands"]
    lines = subprocess.check_output(command, cwd=folder, env=environment, text=True).splitlines()
    return dict(zip(commands, map(json.loads, lines), strict=True))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with contextlib.chdir(path := tmp_path_factory.mktemp("stand_in")):
        make_inputs(*LATER)
    return path


@pytest.fixture(scope="module")
def results(folder):
    training = {
        f"train {x}": f"{each} {DURATION} --save-dir new/{x}" for x, each in TRAINING.items()
    }
    return on_the_device(OTHERS | training | USING, folder)


@pytest.mark.parametrize("name", TRAINING)
def test_training_waits_once_an_update_and_learns_as_the_host_does(name, results, folder, cli):
    result = results[f"train {name}"]
    assert not result["error"]
    assert result["waits"]["_advance"] == [1] * 6
    assert bool(result["flash"]) == (name in ("fp16", "causal-bf16", "modern-bf16"))
    assert {*result["waits"].get("losses", []), *result["waits"].get("outputs", [])} <= {1}
    make_inputs(*TRAINING[name].split())
    cli(TRAINING[name], DURATION)
    theirs, ours = (
        logged(run, "train")[-1]["loss"] for run in ("checkpoints", folder / "new" / name)
    )
    assert ours == pytest.approx(theirs, rel=0.01 if "16" in name else 1e-4)


@pytest.mark.parametrize("name", USING)
def test_inference_gives_what_the_host_does(name, results, cli):
    assert not results[name]["error"]
    if "generate" in USING[name]:
        # The first graph is compared with the step that it stands for.
        first, *later = results[name]["waits"]["_take_turn"]
        assert (first, later) == (2, [1] * len(later))
        assert results[name]["replays"]
    else:
        assert results[name]["waits"] == {"outputs": [1]}
    make_inputs(*USING[name].split())
    close = partial(json.loads, parse_float=lambda x: pytest.approx(float(x), abs=1e-3))
    found = map(json.loads, results[name]["output"].splitlines())
    assert list(found) == list(map(close, cli(USING[name]).lines))


def test_only_the_last_batch_leaves_the_device_idle_and_a_run_of_the_host_resumes(results):
    assert [results[name]["error"] for name in OTHERS] == [None] * len(OTHERS)
    assert results["one by one"]["waits"] == {"outputs": [1]}
    assert results["detection"]["waits"]["_advance"] == [1] * 6
    assert results["resumed"]["waits"] == {"_advance": [1] * 3}


def test_a_transfer_that_is_left_out_is_caught(folder):
    sabotage = "import torch, lmkit.nn.attention as x; x.to_device = lambda y, _: torch.tensor(y)"
    (result,) = on_the_device({"features": USING["features"]}, folder, sabotage).values()
    assert "got a tensor of the host" in result["error"]


def test_the_host_looks_in_on_a_search_once_in_eight_steps(folder, cli):
    command = "generate --model models/gpt2 --input one.txt --min-len 16 --max-len 16"
    write_lines(folder / "one.txt", ["the"])
    sabotage = (
        "import lmkit.generation.beam_search as x; right = x._sampled\n"
        "x._sampled = lambda y, *rest: right(y + 0 * y.max().item(), *rest)"
    )
    commands = {"replayed": command, "asking": f"{command} --sampling"}
    replayed, asking = on_the_device(commands, folder, sabotage).values()
    assert (replayed["waits"], replayed["replays"]) == ({"_take_turn": [2, 1]}, 16)
    # A step that asks the host cannot be captured, and is run as it is.
    assert (asking["replays"], asking["error"]) == (0, None)
    with contextlib.chdir(folder):
        assert asking["output"].splitlines() == cli(commands["asking"]).lines


def test_a_wrong_flash_kernel_is_not_used(folder):
    sabotage = (
        "import lmkit.kernels.cuda.flash_attention as x; right = x.flash_attention\n"
        "x.flash_attention = lambda qkv, spans, rate, *rest: right(qkv, spans, rate)"
    )
    run = f"{TRAINING['causal-bf16']} {DURATION} --save-dir wrong"
    results = on_the_device({"first": run, "second": f"{run}2"}, folder, sabotage)
    assert [(each["error"], bool(each["flash"])) for each in results.values()] == [
        (None, True),
        (None, False),
    ]


def test_a_device_logs_its_share_of_the_peak_and_its_memory(results, folder):
    for line in logged(folder / "new/bert", "train"):
        assert line["share_of_peak"] > 0
        assert line["peak_memory_gb"] == 3


def test_a_server_runs_its_models_on_the_device(folder):
    program = "import tests.stand_in as s\ns.install()\nkept = s.register_kernels()\n"
    program += "with s.OnDevice(): s.main()"
    models = {name: folder / "models" / name for name in ("gpt2", "regression")}
    questions = [
        ("completions", {"model": "gpt2", "prompt": ["The", "A cat"], "beam": 2, "logprobs": 2}),
        ("predict", {"model": "regression", "inputs": [["A cat.", "The dog."]]}),
    ] * 4

    def answers(*options, **how):
        with serving(models, *options, **how) as server, ThreadPoolExecutor(8) as clients:
            found = clients.map(lambda each: server(each[0], **each[1]), questions)
            return [each.get("choices") or each["results"] for each in found], server.log

    found, log = answers("--device", "stand-in", program=[sys.executable, "-c", program])
    assert "on cpu" not in log
    assert found == approximately(answers()[0], 1e-3)


def test_generate_keeps_a_large_batch_full_from_the_first_input_to_the_last(folder):
    """Outputs end at many lengths, and a window holds only half of a batch."""
    write_lines(folder / "many.txt", ["the cat" + " the" * (n * 7 % 23) for n in range(256)])
    sabotage = (
        "from lmkit.generation.running_batch import RunningBatch as x; right = x.advance\n"
        "def counting(batch, steps):\n"
        "    print(sum(len(each.requests) for each in batch._groups.values()))\n"
        "    right(batch, steps)\n"
        "x.advance = counting\n"
        "import lmkit.io.writers.options as y; y._WINDOW = 32"
    )
    command = "generate --model bart --input many.txt --output many.out"
    command += " --batch-size 64 --beam 1 --max-len-a 1 --max-len 1 --min-len 1"
    (result,) = on_the_device({"many": command}, folder, sabotage).values()
    sizes = list(map(int, result["output"].split()))
    full = [n for n, size in enumerate(sizes) if size > 48]
    assert sizes[0] == 64
    assert full == list(range(len(full)))
    # Once the last input has joined, the batch only empties.
    assert sizes[len(full) :] == sorted(sizes[len(full) :], reverse=True)
    assert len(full) >= 256 // 64
    assert len((folder / "many.out").read_text().splitlines()) == 256


def test_a_graph_that_does_not_fit_is_done_without(folder, cli):
    command = "generate --model models/gpt2 --input pairs.en --min-len 12 --max-len 12"
    sabotage = (
        "import torch, lmkit.kernels.cuda.graphs as x; right = x._Graph\n"
        "def graph(step, state, *rest):\n"
        "    if len(state[0].sums) > 1:\n"
        "        print('tried'); raise torch.OutOfMemoryError('out of memory')\n"
        "    return right(step, state, *rest)\n"
        "x._Graph = graph"
    )
    commands = {"large": command, "small": f"{command} --batch-size 1"}
    large, small = on_the_device(commands, folder, sabotage).values()
    with contextlib.chdir(folder):
        assert large["output"].splitlines() == ["tried", *cli(command).lines]
    assert (large["replays"], small["replays"] > 0) == (0, True)


def test_an_index_is_sent_to_the_device_once(folder):
    sabotage = (
        "import torch; right = torch.from_numpy\n"
        "torch.from_numpy = lambda x: (hasattr(x, 'filename') and print('sent'), right(x))[1]\n"
        "import lmkit.pipeline.nearest as x; plain = x.to_device\n"
        "x.to_device = lambda y, *r: (hasattr(y, 'filename') and print('sent'), plain(y, *r))[1]"
    )
    (result,) = on_the_device(
        {"": f"{OTHERS['search']} --buffer-size 1"}, folder, sabotage
    ).values()
    lines = result["output"].splitlines()
    assert (lines.count("sent"), len(lines) > 3) == (1, True)


def test_micro_batches_are_tried_and_made_to_fit_before_the_first_update(folder):
    sabotage = (
        "import torch; from lmkit.training.parallel import ModelWithLoss as x; right = x.forward\n"
        "def forward(self, batch, scales):\n"
        "    if batch.size > 3: raise torch.OutOfMemoryError('CUDA out of memory')\n"
        "    return right(self, batch, scales)\n"
        "x.forward = forward"
    )
    command = f"pretrain corpus --arch gpt-tiny {SIZE} --total-batch-size 12 --tokens-per-sample 8"
    (result,) = on_the_device({"": f"{command} --dry-run --json"}, folder, sabotage).values()
    options = json.loads(result["output"])["options"]
    # With 24 the first micro-batch would fit, but a later one has three examples and a short one.
    assert (options["total_batch_size"], options["max_tokens"]) == (12, 12)
