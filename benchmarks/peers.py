"""The peers' processes for inference.py: python peers.py PEER JOB INPUT BATCH [CONVERTED TYPE]

Each sorts its inputs by length, and prints its outputs in the order of the input.
"""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

MODELS = {
    "summarise": "facebook/bart-large-cnn",
    "continue": "openai-community/gpt2",
    "tag": "dslim/bert-base-NER",
}
BEAM, BLOCKED, NEW_TOKENS, LONGEST_TRANSLATION = 5, 3, 128, 100
Work = Callable[[list[str]], list[str]]


def transformers_work(job: str) -> Work:
    import torch
    import transformers

    kind = {"summarise": "Seq2SeqLM", "continue": "CausalLM", "tag": "TokenClassification"}[job]
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(MODELS[job])
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[job])
    if job == "continue":
        tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"

    def generate(lines: list[str]) -> list[str]:
        batch = tokenizer(
            lines, padding=True, truncation=True, max_length=1024, return_tensors="pt"
        )
        if job == "summarise":
            outputs = model.generate(**batch, num_beams=BEAM, no_repeat_ngram_size=BLOCKED)
        else:
            outputs = model.generate(**batch, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS)
            outputs = outputs[:, -NEW_TOKENS:]
        return tokenizer.batch_decode(outputs, skip_special_tokens=True)

    @torch.inference_mode()
    def tag(lines: list[str]) -> list[str]:
        sentences = [json.loads(line)["words"] for line in lines]
        batch = tokenizer(sentences, is_split_into_words=True, padding=True, return_tensors="pt")
        found = []
        for row, best in enumerate(model(**batch).logits.argmax(2).tolist()):
            owners, words = batch.word_ids(row), sentences[row]
            tags = [model.config.id2label[best[owners.index(n)]] for n in range(len(words))]
            found.append(json.dumps({"words": words, "tags": tags}, ensure_ascii=False))
        return found

    return tag if job == "tag" else generate


def ctranslate2_work(job: str, folder: str, kind: str) -> Work:
    # It needs neither, and would spend seconds on importing them for its converters.
    sys.modules["torch"] = sys.modules["transformers"] = None
    import ctranslate2
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.enable_truncation(1024)
    threads = int(os.environ.get("OMP_NUM_THREADS") or os.cpu_count())
    runner = ctranslate2.Generator if job == "continue" else ctranslate2.Translator
    model = runner(folder, compute_type=kind, intra_threads=threads)

    def generate(lines: list[str]) -> list[str]:
        inputs = [each.tokens for each in tokenizer.encode_batch(lines)]
        if job != "continue":
            search = {"max_decoding_length": LONGEST_TRANSLATION + 1}
            if job == "summarise":
                search = {"min_decoding_length": 55, "max_decoding_length": 141}
                search |= {"no_repeat_ngram_size": BLOCKED, "length_penalty": 2.0}
            found = model.translate_batch(inputs, [["<s>"]] * len(inputs), beam_size=BEAM, **search)
            outputs = [list(map(tokenizer.token_to_id, each.hypotheses[0])) for each in found]
        else:
            lengths = {"min_length": NEW_TOKENS, "max_length": NEW_TOKENS}
            found = model.generate_batch(inputs, include_prompt_in_result=False, **lengths)
            outputs = [each.sequences_ids[0] for each in found]
        return tokenizer.decode_batch(outputs)

    return generate


if __name__ == "__main__":
    peer, job, path, size, *rest = sys.argv[1:]
    work = {"transformers": transformers_work, "ctranslate2": ctranslate2_work}[peer](job, *rest)
    lines = Path(path).read_text(encoding="utf-8").removesuffix("\n").split("\n")
    order, outputs = sorted(range(len(lines)), key=lambda number: len(lines[number])), {}
    for start in range(0, len(order), int(size)):
        numbers = order[start : start + int(size)]
        outputs.update(zip(numbers, work([lines[number] for number in numbers]), strict=True))
    print("\n".join(outputs[number].replace("\n", " ") for number in range(len(lines))))
