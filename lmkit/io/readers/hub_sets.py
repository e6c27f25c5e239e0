"""Where `--dataset` finds each public set when it is given no files."""

from dataclasses import dataclass

from lmkit.errors import LmkitError
from lmkit.io.readers.datasets import XNLI_LANGUAGES, dataset_name

_REVISIONS = {
    "nyu-mll/glue": "bcdcba79d07bc864c1c254ccfcedcce55bcc9a8c",
    "stanfordnlp/snli": "cdb5c3d5eed6ead6e5a341c8e56e669bb666725b",
    "allenai/scitail": "0cc4353235b289165dfde1c7c5d1be983f99ce44",
    "facebook/xnli": "b8dd5d7af51114dbda02c0e3f6133f332186418e",
    "allenai/swag": "dc48148372b3853a9c7bae7bb06c161b46d8364a",
    "ehovy/race": "2fec9fd81f1dc971569a9b729c43f2f0e6436637",
    "community-datasets/definite_pronoun_resolution": "0fdf659653e37a0a3bf8af0909a43969304b2b19",
    "rajpurkar/squad": "7b6d24c440a36b6815f21b70d25016731768db1f",
    "rajpurkar/squad_v2": "3ffb306f725f7d2ce8394bc1873b24868140c412",
    "mrqa-workshop/mrqa": "df02e042b8345d44acdba68b3b268ecf497a9723",
    "lhoestq/conll2003": "19edcb426bfd625c275c17b9a99b2239243f4377",
    "abisee/cnn_dailymail": "96df5e686bee6baa90b8bee7c28b81fa3fa6223d",
    "EdinburghNLP/xsum": "7d4d486c2f8ef850b1a11aead99b894ff3dd7da9",
    "bavard/personachat_truecased": "be2fcc045e5f4a9a645527ffbf5ea627218f7c5e",
    "wmt/wmt16": "41d8a4013aa1489f28fea60ec0932af246086482",
    "wikimedia/wikipedia": "b04c8d1ceb2f5cd4588862100d08de323dccfbaa",
    "emozilla/pg19": "c021754c8e01c5b1cc83a1f549c1f97fbbb756b8",
    "Skylion007/openwebtext": "b4325f019c648b1641a1784748667e8b74e5e064",
    "vblagoje/cc_news": "81eb2ce0d2a9dad6ad16b68ef750ec290880fa36",
    "Salesforce/wikitext": "b08601e04326c79dfdd32d625aee71d232d685c3",
}


@dataclass(frozen=True)
class HubSet:
    """A data set's repository and files on the Hugging Face hub."""

    repository: str
    files: dict[str, str]
    """A path with wildcards for each split."""
    megabytes: float
    """Roughly, of all the splits."""

    def address(self, split: str) -> str:
        return f"hf://datasets/{self.repository}@{_REVISIONS[self.repository]}/{self.files[split]}"


def _parquet(repository: str, folder: str, megabytes: float, **stems: str) -> HubSet:
    """A set of Parquet shards. `stems` replace the splits' usual prefixes; "" means no split."""
    named = {"train": "train", "valid": "validation", "test": "test"} | stems
    files = {split: f"{folder}/{stem}-*.parquet" for split, stem in named.items() if stem}
    return HubSet(repository, files, megabytes)


_GLUE = {"cola": 0.3, "sst-2": 3, "mrpc": 1, "sts-b": 0.8, "qqp": 74, "qnli": 19, "rte": 1}
HUB_SETS = {
    **{
        f"glue/{name}": _parquet("nyu-mll/glue", name.replace("-", ""), size)
        for name, size in (_GLUE | {"wnli": 0.1}).items()
    },
    **{
        name: _parquet("nyu-mll/glue", "mnli", 57, valid=f"validation_{x}", test=f"test_{x}")
        for name, x in {"glue/mnli": "matched", "glue/mnli-mm": "mismatched"}.items()
    },
    "glue/ax": _parquet("nyu-mll/glue", "ax", 0.1, train="", valid=""),
    "snli": _parquet("stanfordnlp/snli", "plain_text", 20),
    "scitail": _parquet("allenai/scitail", "tsv_format", 2),
    **{f"xnli/{name}": _parquet("facebook/xnli", name, 60) for name in XNLI_LANGUAGES},
    "swag": _parquet("allenai/swag", "regular", 25),
    "race": _parquet("ehovy/race", "all", 42),
    "race/middle": _parquet("ehovy/race", "middle", 8),
    "race/high": _parquet("ehovy/race", "high", 34),
    "dpr": _parquet("community-datasets/definite_pronoun_resolution", "plain_text", 0.1, valid=""),
    "squad": _parquet("rajpurkar/squad", "plain_text", 16, test=""),
    "squad-2": _parquet("rajpurkar/squad_v2", "squad_v2", 18, test=""),
    "triviaqa": _parquet("mrqa-workshop/mrqa", "plain_text", 1700, test=""),
    "conll2003": _parquet("lhoestq/conll2003", "data", 2),
    "cnn-dm": _parquet("abisee/cnn_dailymail", "3.0.0", 840),
    "xsum": _parquet("EdinburghNLP/xsum", "data", 330),
    "convai2": HubSet(
        "bavard/personachat_truecased",
        {split: f"personachat_truecased_full_{split}.json" for split in ("train", "valid")},
        205,
    ),
    "wmt16-ro-en": _parquet("wmt/wmt16", "ro-en", 110),
    "wikipedia": _parquet("wikimedia/wikipedia", "20231101.en", 11_600, valid="", test=""),
    "pg19": _parquet("emozilla/pg19", "data", 7000),
    "openwebtext": _parquet("Skylion007/openwebtext", "plain_text", 24_000, valid="", test=""),
    "cc-news": _parquet("vblagoje/cc_news", "plain_text", 1100, valid="", test=""),
    "wikitext-103": _parquet("Salesforce/wikitext", "wikitext-103-raw-v1", 320),
}
BY_HAND = {
    "story-cloze": "its authors give it out after you register at cs.rochester.edu/nlp/rocstories. "
    "Get the validation and test sets of spring 2016, which are two CSV files",
    "eli5": "it has been withdrawn. If you have a copy, save each split as two files with a line "
    "for each example, such as train.source (the question and its support) and train.target",
}


def hub_set(dataset: str, flag: str) -> HubSet:
    """Look a set up, or say how to get it. `flag` is the option that names the user's own copy."""
    if (name := dataset_name(dataset)) in BY_HAND:
        raise LmkitError(f"{name} cannot be fetched: {BY_HAND[name]}. Then name them with {flag}")
    return HUB_SETS[name]


def split_address(dataset: str | None, split: str, flag: str) -> str:
    if not dataset:
        raise LmkitError(f"--split chooses a part of a --dataset; name other files with {flag}")
    found = hub_set(dataset, flag)
    if split not in found.files:
        raise LmkitError(f"{dataset} has no split {split!r}; it has {', '.join(found.files)}")
    return found.address(split)
