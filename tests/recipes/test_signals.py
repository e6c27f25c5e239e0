"""A signal reaches a script's own training, and nothing else."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from tests.serving.server import eventually
from tests.support import ROOT, SMALL, corpus_text, logged, one_thread

WORKER = """
import pathlib, signal, sys, time
signal.signal(signal.SIGUSR1, lambda *_: sys.exit(pathlib.Path(sys.argv[1] + ".saved").touch()))
pathlib.Path(sys.argv[1] + ".began").touch()
time.sleep(100)
"""


def stand_in_programs(**scripts):
    Path("bin").mkdir()
    for name, script in scripts.items():
        Path("bin", name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        Path("bin", name).chmod(0o755)
    return os.environ | {"PATH": f"{Path('bin').resolve()}:{os.environ['PATH']}"}


def test_a_slurm_job_saves_through_torchrun_and_goes_on_when_it_is_requeued(corpus):
    Path("worker.py").write_text(WORKER)
    environment = stand_in_programs(
        srun='shift; exec "$@"',
        scontrol='echo "$@" >> scontrol.log; echo 127.0.0.1',
        torchrun=f'exec {sys.executable} -m torch.distributed.run "$@"',
    )
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "node", "SLURM_NNODES": "1"}
    environment |= job | {"WORKERS": "2", "PORT": "0", "OMP_NUM_THREADS": "1"}
    script = ["bash", ROOT / "recipes/slurm.sbatch", "pretrain", corpus, "--arch", "gpt-tiny"]
    script += [*SMALL, "--tokens-per-sample", "32", "--log-interval", "1", "--save-interval", "0"]
    # Another job of the same user, on the same node.
    other = subprocess.Popen([sys.executable, "worker.py", "other", "-u", "-m", "lmkit_cli"])
    batch = subprocess.Popen([*script, "--max-update", "100000"], env=environment)
    try:
        eventually(Path("checkpoints/metrics.jsonl").exists)
        batch.send_signal(signal.SIGUSR1)
        assert batch.wait(60) == 0
        assert not Path("other.saved").exists()
    finally:
        other.kill()
        batch.send_signal(signal.SIGUSR1)
    assert "requeue 7" in Path("scontrol.log").read_text()
    saved = json.loads(Path("checkpoints/checkpoint_last/training.json").read_text())["update"]
    assert saved == logged("checkpoints", "train")[-1]["update"]
    subprocess.run([*script, "--max-update", str(saved + 2)], env=environment, check=True)
    assert [x["update"] for x in logged("checkpoints", "train")] == list(range(1, saved + 3))


def test_a_recipe_that_is_told_to_stop_lets_its_training_save_and_waits_for_it():
    Path("texts").mkdir()
    for name in "ab":
        Path(f"texts/{name}.txt").write_text(corpus_text(40))
    settings = {
        "GPUS": "1",
        "PREPROCESS_OPTIONS": "--vocab-size 72",
        "SIZE_OPTIONS": "--layers 1 --width 16 --heads 1",
        "PRETRAIN_OPTIONS": "--total-batch-size 2 --log-interval 1 --save-interval 0",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    command = [ROOT / "recipes/bert/pretrain.sh", "texts", "out"]
    recipe = subprocess.Popen(command, env=one_thread() | settings, start_new_session=True)
    try:
        eventually(lambda: Path("out/bert-large/metrics.jsonl").exists())
        recipe.terminate()
        assert recipe.wait(60) in (128 + signal.SIGTERM, -signal.SIGTERM)
        state = json.loads(Path("out/bert-large/checkpoint_last/training.json").read_text())
        assert state["update"] > 0
    finally:
        subprocess.run(["pkill", "-KILL", "-s", str(recipe.pid)])


def test_the_quick_start_leaves_a_folder_of_the_users_alone():
    Path("corpus.txt").write_text("Mine.")
    done = subprocess.run([ROOT / "recipes/quickstart.sh", "."], capture_output=True, timeout=60)
    assert (done.returncode, Path("corpus.txt").read_text()) == (1, "Mine.")
