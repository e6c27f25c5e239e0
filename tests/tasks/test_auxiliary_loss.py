import pytest
import torch
import transformers

from tests.peers import random_peer
from tests.support import logged, write_lines


def test_gpt_adds_half_the_mean_of_each_sequences_own_loss(cli, tmp_path):
    random_peer("gpt2", tmp_path / "peer", "GPT2LMHeadModel")
    texts = ["w5", "w6 w7 w8", "w9 w5 w6 w8 w7 w9 w5 w5 w6 w7 w8 w9"]
    write_lines("rows.csv", ["text,label", *(f"{text},{n % 2}" for n, text in enumerate(texts))])
    # The head's bias stays 0, so the export has nothing to move into the last norm.
    frozen = "--max-epoch 1 --lr 0"
    cli("finetune --task classification --model peer --train rows.csv --valid rows.csv", frozen)
    cli("convert --to hf checkpoints exported")
    body = transformers.AutoModel.from_pretrained("exported")
    tokenizer = transformers.AutoTokenizer.from_pretrained("exported")

    def loss_of(text):
        ids = torch.tensor(tokenizer(text).input_ids)
        logits = body(ids[None]).last_hidden_state[0] @ body.wte.weight.T
        return torch.nn.functional.cross_entropy(logits[:-1], ids[1:]).item()

    figures = logged("checkpoints", "valid")[-1]
    assert figures["lm_loss"] == pytest.approx(sum(map(loss_of, texts)) / len(texts), abs=1e-4)
    assert figures["loss"] == pytest.approx(figures["task_loss"] + figures["lm_loss"] / 2)
