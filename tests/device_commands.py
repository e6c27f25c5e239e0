"""A command for each task, to run on a GPU or on its stand-in, and the files that they read."""

from pathlib import Path

from tests.peers import random_peer, set_generation
from tests.release.runs import RUNS, SIZE, copy_inputs
from tests.support import write_lines

TRAINING = {name: command for name, (command, _) in RUNS.items()}
TRAINING |= {
    "permuted": f"pretrain corpus --arch bert-tiny {SIZE} --task permuted-lm",
    "multitask": f"pretrain corpus --arch bert-tiny {SIZE} --task multitask-masked-lm",
    "mass": f"pretrain corpus --arch bart-tiny {SIZE} --task masked-seq2seq --update-freq 2",
    "multi-label": "finetune --task multi-label --model models/bert --train labelled.tsv",
    "in-batch": "finetune --task embedding --model models/bert --train matches.csv",
    "cached-gradients": "finetune --task embedding --model models/bert --train matches.csv "
    "--update-freq 2",
    "reranking": "finetune --task reranking --model models/bert --train lists.csv",
    "weighted": "finetune --task classification --model models/bert --train labelled.tsv "
    "--class-weights balanced",
    "few-shot": "finetune --task few-shot --model models/bert --train labelled.tsv",
    "distilled": f"pretrain corpus --arch gpt2 {SIZE} --teacher models/gpt",
    "modern": f"pretrain corpus --arch bart-tiny {SIZE} --rotary --gated-ffn --pre-norm",
    "recomputed": f"pretrain corpus --arch bart-tiny {SIZE} --checkpoint-activations",
    "bf16": f"{RUNS['answers'][0]} --bilstm --precision bf16",
    "fp16": f"pretrain corpus --arch bart-tiny {SIZE} --heads 1 --precision fp16",
    "causal-bf16": f"pretrain corpus --arch gpt2 {SIZE} --heads 1 --precision bf16",
    "ranked-bf16": f"pretrain corpus --arch bert-tiny {SIZE} --heads 1 --task permuted-lm --bf16",
}
LATER = {
    "albert": {},
    "deberta": {"conv_kernel_size": 3},
    "modernbert": {"classifier_pooling": "mean", "local_attention": 2},
    "distilbert": {},
    "mpnet": {},
    "mbart": {},
    "marian": {},
    "t5": {},
}
TRAINING |= {
    kind: f"finetune --model {kind} --task classification --train long.csv --valid long.csv"
    for kind in LATER
}
TRAINING["modern-bf16"] = f"{TRAINING['modernbert']} --precision bf16"
USING = {
    name: f"{use} --model models/{name}" for name, (_, use) in RUNS.items() if name in TRAINING
}
JOINING = "generate --model models/gpt2 --input pairs.en --max-len-a 1 --max-len 12 --format jsonl"
USING |= {
    "sampling": "generate --model bart --input pairs.en --sampling --top-p 0.5 --format jsonl",
    "t5": "generate --model t5 --input long.csv --beam 2 --max-len 4 --format jsonl",
    "marian": "generate --model marian --input long.csv --beam 2 --max-len 4 --format jsonl",
    "joining": f"{JOINING} --beam 3 --no-repeat-ngram 2 --repetition-penalty 2 --batch-size 7",
    "features": "predict --model models/bert --task features --input pairs.en",
    "zero-shot": "predict --model models/gpt2 --task zero-shot --labels a,b --template {} "
    "--input pairs.en",
    "perplexity": "score --json --model models/gpt2 --input pairs.en",
    "bertscore": "score --json --metric bertscore --bertscore-model models/bert "
    "--sys pairs.en --ref pairs.de",
}


def make_inputs(*kinds):
    """With a published model for each of the `kinds` that names one."""
    copy_inputs()
    write_lines("long.csv", ["text,label", f"{'w5 w6 ' * 40},a", "w7,b", "w8 w9,a", "w9,b"])
    write_lines("matches.csv", ["query,document", "a,the cat", "b,a dog", "a,rain", "the,noon"])
    write_lines("lists.csv", ["query,positive,negative", *(f"{x},the cat,a dog" for x in "abcd")])
    for kind in LATER.keys() & kinds:
        random_peer(kind, Path(kind), spread=0.05, **LATER[kind])
    if "marian" in kinds:
        search = {"eos_token_id": 2, "bad_words_ids": [[1]], "renormalize_logits": True}
        set_generation(Path("marian"), search)
