import pytest
from torch.utils.flop_counter import FlopCounterMode

from lmkit.training.speed import FlopCounter
from lmkit.training.train_step import TrainStep
from tests.support import keep_all_states


@pytest.mark.parametrize("arch", ["gpt-tiny", "bart-tiny", "bert-tiny"])
def test_arithmetic_is_what_torch_counts(arch, corpus, cli, monkeypatch):
    update, counted = TrainStep.update, []

    def counting(train_step, wanted, *rest, **named):
        with FlopCounterMode(display=False) as counter:
            figures = update(train_step, wanted, *rest, **named)
        products = counter.get_flop_counts()["Global"].items()
        counted.append(
            sum(n for name, n in products if str(name) in ("aten.mm", "aten.addmm", "aten.addmm_"))
        )
        counted.append(sum(map(FlopCounter(train_step._objective.model).of, wanted.batches)))
        return figures

    monkeypatch.setattr(TrainStep, "update", counting)
    keep_all_states(monkeypatch)
    monkeypatch.setattr("lmkit.runtime.processor.is_amd", lambda: False)
    cli("pretrain", corpus, f"--arch {arch} --max-update 1 --batch-size 4 --tokens-per-sample 32")
    assert counted[1] == pytest.approx(counted[0], rel=0.03)
