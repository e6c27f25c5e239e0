"""The plug-ins that each release's manual shows, each in a process of its own."""

import subprocess
from pathlib import Path

import pytest

from tests.release.pages import RELEASES, blocks
from tests.release.runs import DURATION, REVERSAL, copy_inputs
from tests.release.test_runs import assert_ended_as_recorded
from tests.support import LMKIT, one_thread


@pytest.mark.parametrize("release", RELEASES)
def test_the_objective_finishes_a_run_that_it_began_in_the_first_release(release):
    copy_inputs()
    Path("reversal.py").write_text(blocks(RELEASES[release]["plugins.md"], "python")[0])
    command = f"{REVERSAL} {DURATION} --save-dir runs/reversal"
    subprocess.run([*LMKIT, *command.split()], env=one_thread(), check=True)
    assert_ended_as_recorded("reversal")
