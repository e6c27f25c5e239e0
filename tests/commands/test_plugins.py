"""The manual's plug-in, in a process of its own so that its names stay there."""

import re
import subprocess
from pathlib import Path

from tests.support import LMKIT, ROOT, logged, one_thread

CRITERION = """
import lmkit
from lmkit.criteria.cross_entropy import CrossEntropy

@lmkit.register_criterion("doubled")
class Doubled(CrossEntropy):
    fits = ("reversal",)
    weights = {"nll_loss": 2.0}
"""


def test_user_dir_and_entry_points(corpus, cli):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/plugins.md").read_text(), re.S)[1]
    Path("mine/tasks").mkdir(parents=True)
    Path("mine/tasks/reversal.py").write_text(example)
    Path("site/extra-1.dist-info").mkdir(parents=True)
    Path("site/extra.py").write_text(CRITERION)
    Path("site/extra-1.dist-info/METADATA").write_text("Name: extra\nVersion: 1\n")
    Path("site/extra-1.dist-info/entry_points.txt").write_text("[lmkit.plugins]\nextra = extra\n")
    options = (
        "--arch bart-slim --task reversal --reverse-prob 0.5 --criterion doubled --max-update 3"
    )
    command = [*LMKIT, "pretrain", corpus, "--user-dir", "mine", *options.split()]
    subprocess.run(command, env=one_thread() | {"PYTHONPATH": "site"}, check=True)
    (figures,) = logged("checkpoints", "valid")
    assert figures["loss"] == 2 * figures["nll_loss"]
    assert "--user-dir" in cli.fails("generate --input mine/tasks/reversal.py")


def test_mistakes(cli):
    assert "neither" in cli.fails("inspect --user-dir absent")
    Path("json.py").write_text("raise SystemExit")
    assert "rename it" in cli.fails("inspect --user-dir json.py")
