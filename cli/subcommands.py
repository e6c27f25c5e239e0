"""What `lmkit --help` says of each subcommand. Listing them imports none."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Subcommand:
    summary: str
    main_options: tuple[str, ...]
    """Those that most users need, which the help shows first."""
    examples: tuple[str, ...]
    arguments: tuple[tuple[str, str], ...] = ()
    """Each positional argument's name and help."""


SUBCOMMANDS = {
    "preprocess": Subcommand(
        "Tokenise text into a data folder.",
        (
            "train",
            "valid",
            "trainpref",
            "source_lang",
            "target_lang",
            "tokenizer",
            "vocab_size",
            "destdir",
        ),
        (
            "--train corpus.txt --valid held.txt",
            "--trainpref train --validpref val -s de -t en",
        ),
    ),
    "pretrain": Subcommand(
        "Train a model on plain text.",
        ("arch", "model", "fast", "max_update", "batch_size", "lr", "save_dir", "dry_run"),
        ("--arch bert-base", "data-bin --arch bart-tiny --max-update 2000"),
        (("data", "A data folder, or several with weights, as A:0.7,B:0.3. Default: data-bin."),),
    ),
    "finetune": Subcommand(
        "Train a model for a task.",
        (
            "task",
            "model",
            "train",
            "valid",
            "valid_fraction",
            "max_epoch",
            "batch_size",
            "lr",
            "save_dir",
        ),
        (
            "--task classification --model roberta-base --train train.csv",
            "data-bin --model checkpoints --save-dir tuned",
        ),
        (("data", "A data folder, unless files are named. Default: data-bin."),),
    ),
    "generate": Subcommand(
        "Write a text for each input line.",
        ("model", "input", "output", "beam", "max_len", "sampling", "precision"),
        (
            "--model facebook/bart-large-cnn --input articles.txt",
            "--beam 5 --no-repeat-ngram 3 < in.txt",
        ),
        (("data", "A data folder to read instead of --input."),),
    ),
    "score": Subcommand(
        "Score outputs, or take a model's perplexity.",
        ("metric", "sys", "ref", "as_json"),
        (
            "--metric rouge --sys summaries.txt --ref highlights.txt",
            "--sys predictions.jsonl --ref dev.csv",
            "--model gpt2 --input held.txt",
        ),
    ),
    "predict": Subcommand(
        "Apply a model to each record of a file.",
        ("model", "input", "output", "task", "format", "keep_column"),
        ("--model clf --input new.csv", "--model roberta-base --task fill-mask < masked.txt"),
    ),
    "search": Subcommand(
        "Find the documents that best fit each query.",
        ("model", "corpus", "input", "index", "top_k", "rerank_model"),
        ("--model embedder --corpus faq.txt --input queries.txt",),
    ),
    "serve": Subcommand(
        "Answer HTTP requests, as OpenAI's API does.",
        ("model", "host", "port", "api_key"),
        (
            "--model checkpoints",
            "--model news=facebook/bart-large-cnn --model topics=clf",
        ),
    ),
    "convert": Subcommand(
        "Write a model as a folder of its own.",
        ("to", "average"),
        ("facebook/bart-base bart-base", "--to hf checkpoints exported"),
        (("source", "Anything that --model takes."), ("dest", "The folder to make.")),
    ),
    "inspect": Subcommand(
        "List names; show examples, a model, runs or a sweep.",
        ("task", "examples", "figure", "format", "plot"),
        ("", "data-bin --task denoising --noise delete,rotate", "run1 run2 --plot loss.png"),
        (("targets", "A data folder, a model, or the folders of runs and sweeps."),),
    ),
}
