"""Prompt lookup decoding: greedy search verifies several draft tokens in one step, a row each.

A step for a few rows takes hardly longer than for one, as it waits for the weights to be read.
Only tokens that the model itself chooses are kept, so a draft changes the time and nothing else.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lmkit.generation.beam_search import Beams
from lmkit.generation.logits_processors import StepInputs
from lmkit.generation.requests import Request

_LONGEST_MATCH = 4


def propose_draft_tokens(request: Request, most: int, from_source: bool) -> np.ndarray:
    """What followed the output's last tokens when they last stood in it, or in the input."""
    prompt = request.prompt
    parts: Any = (
        prompt.source if from_source and prompt.source is not None else [],
        prompt.ids,
        request.settled().tokens,
    )
    known = np.concatenate(parts, dtype=np.int64, casting="unsafe")
    ends, latest, matched = np.arange(len(known) - 1), 0, 0
    while matched < min(_LONGEST_MATCH, len(known)):
        ends = ends[ends >= matched]
        if not len(ends := ends[known[ends - matched] == known[-1 - matched]]):
            break
        latest, matched = ends[-1], matched + 1
    return np.resize(known[latest + 1 :], min(2 * matched, most))


def expand_for_drafts(
    beams: Beams, planned_steps: list[StepInputs], drafts: Tensor
) -> tuple[Beams, StepInputs]:
    """A row for each draft token of each request, as it would stand if those before were right."""
    step_inputs = StepInputs(
        *(torch.stack(steps, 1).flatten(0, 1) for steps in zip(*planned_steps, strict=True))
    )
    fresh = step_inputs.fresh.view(len(drafts), -1)[:, :-1]
    history, entries = (
        torch.cat([paths[:, 0], more], 1).unfold(1, paths.size(2), 1).flatten(0, 1)[:, None]
        for paths, more in ((beams.history, drafts), (beams.entries, fresh))
    )
    return Beams(
        history, entries, *(x.repeat_interleave(len(planned_steps), 0) for x in beams[2:])
    ), step_inputs
