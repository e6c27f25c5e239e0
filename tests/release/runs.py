"""The runs in format1_runs, and a record of how the first release made that folder.

Each run is stored after three of its six updates. Beside it are the model that the first release
ended it with, and that model's outputs. Making the folder again would defeat the tests.
"""

import json
import re
import shutil
import subprocess
from pathlib import Path

from tests.support import LMKIT, ROOT

FOLDER = ROOT / "tests/release/format1_runs"
SIZE = "--layers 1 --width 8 --heads 2 --ffn-width 12 --positions 32"
DURATION = "--batch-size 2 --max-update 6 --log-interval 2 --adam-eps 1e-3 --dropout 0"
GENERATE = "generate --input pairs.en --format jsonl --max-len 6 --beam 2"
FILL = "predict --task fill-mask --input masked.txt"
PREDICT = "predict --input"
LABELLED = "--train labelled.tsv --valid labelled.tsv"

# A run's command, and a command that uses its model. `bart` and `corpus` are those of format1.
RUNS = {
    "gpt": (f"pretrain corpus --arch gpt-tiny {SIZE}", GENERATE),
    "gpt2": (f"pretrain corpus --arch gpt2 {SIZE} --lr-scheduler gpt-cosine", GENERATE),
    "bert": (f"pretrain corpus --arch bert-tiny {SIZE} --no-bias-correction", FILL),
    "roberta": (f"pretrain corpus --arch roberta-base {SIZE} --optimizer muon", FILL),
    "transformer": (
        f"finetune --task translation --arch transformer-base {SIZE} --trainpref pairs "
        "--validpref pairs -s de -t en --vocab-size 40 --beam 2 --warmup-updates 2",
        GENERATE,
    ),
    "stage1": ("finetune pairs --model bart --stage 1 --source-layers 1", GENERATE),
    "lora": (
        f"finetune --task classification --model models/gpt2 --lora-rank 2 {LABELLED}",
        f"{PREDICT} labelled.tsv",
    ),
    "regression": (
        "finetune --task regression --model models/gpt --train scored.tsv",
        f"{PREDICT} scored.tsv",
    ),
    "embedding": (
        "finetune --task embedding --model models/roberta --train scored.tsv --pooling max",
        f"{PREDICT} scored.tsv",
    ),
    "choice": (
        "finetune --task multiple-choice --model models/bert --train choices.jsonl",
        f"{PREDICT} choices.jsonl",
    ),
    "answers": (
        "finetune --task span-qa --model bart --train questions.jsonl --valid questions.jsonl",
        f"{PREDICT} questions.jsonl",
    ),
    "tagger": (
        "finetune --task tagging --model models/bert --train tagged.txt --feature-based",
        f"{PREDICT} tagged.txt",
    ),
}
# This one has the objective of the manual's first plug-in.
REVERSAL = (
    "pretrain corpus --user-dir reversal.py --arch bart-slim --task reversal --reverse-prob 0.5"
)
# Its input had a bad third line at first, which left the output unfinished.
UNFINISHED = "generate --model bart --input lines.txt --output unfinished.txt --buffer-size 1"


def training(name, save_dir):
    return f"{RUNS[name][0]} {DURATION} --save-dir {save_dir}"


def copy_inputs():
    for folder in (ROOT / "tests/release/format1", FOLDER):
        shutil.copytree(folder, ".", dirs_exist_ok=True)


def make(run):
    for name, (_, use) in RUNS.items():
        for _ in range(3):
            run(f"{training(name, f'runs/{name}')} --stop-time-hours 0")
        run(training(name, f"whole/{name}"))
        left_out = shutil.ignore_patterns("optimizer.safetensors", "training.json")
        shutil.copytree(f"whole/{name}/checkpoint_last", f"models/{name}", ignore=left_out)
        Path(f"outputs/{name}.jsonl").write_text(run(f"{use} --model models/{name}"))
    Path("lines.txt").write_bytes(b"The cat rests.\nThe dog barks.\n\xff\n")
    subprocess.run([*LMKIT, *UNFINISHED.split()])
    shutil.copy("pairs.en", "lines.txt")
    Path("outputs/unfinished.txt").write_text(run("generate --model bart --input lines.txt"))


if __name__ == "__main__":
    copy_inputs()
    Path("outputs").mkdir()
    make(lambda command: subprocess.check_output([*LMKIT, *command.split()], text=True))
    here = re.escape(json.dumps(f"{Path.cwd()}/")[1:-1])
    for file in Path().rglob("*.json"):
        file.write_text(re.sub(here, "", file.read_text()))
    for name in ("runs", "models", "outputs"):
        shutil.copytree(name, FOLDER / name, ignore=shutil.ignore_patterns(".lock"))
    for name in ("lines.txt", "unfinished.txt", ".unfinished.txt.progress"):
        shutil.copy(name, FOLDER)
