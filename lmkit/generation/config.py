"""`GenerationConfig`: the user's options, then the model's own settings, then the defaults."""

from dataclasses import asdict, dataclass, replace
from typing import Literal

from lmkit.errors import LmkitError
from lmkit.generation.bans import BannedPhrases
from lmkit.generation.stop_strings import StopMatcher
from lmkit.options import Flags, given, names, option, refuse, resolve
from lmkit.progress import log

MAX_BEAM = 256
_MAX_LENGTH = 1 << 20
_SAMPLING_ONLY = ("top_k", "top_p", "temperature")
LONG_TEXTS = (
    "How a text is read; see docs/documents.md. Default: the model's own, or else sentences to "
    "translate, whole to write other text, and windows for labels and vectors; cut for a --dataset."
)


@dataclass(frozen=True)
class GenerationOptions:
    """Search (the model's own settings come before these defaults)"""

    beam: int = option(1, "Beam size; 1 is greedy search.", minimum=1, maximum=MAX_BEAM)
    nbest: int = option(1, "Outputs for each input.", minimum=1, maximum=MAX_BEAM)
    no_repeat_ngram: int = option(
        0,
        "Never repeat this many tokens in a row; 0 allows it.",
        aliases=("--no-repeat-ngram-size",),
        minimum=0,
        maximum=_MAX_LENGTH,
    )
    repetition_penalty: float = option(
        1.0, "Above 1, tokens that are already there become less likely.", minimum=0.01, maximum=100
    )
    lenpen: float = option(
        1.0, "Scores are divided by length to this power.", minimum=-10, maximum=10
    )
    min_len: int = option(0, "Fewest tokens before the end.", minimum=0, maximum=_MAX_LENGTH)
    max_len: int | None = option(
        None,
        "Most tokens before the end. Default: as many as the model has positions for.",
        aliases=("--max-len-b",),
        minimum=1,
        maximum=_MAX_LENGTH,
    )
    max_len_a: float = option(
        0.0, "Allow this many more for each input token.", minimum=0, maximum=_MAX_LENGTH
    )
    unkpen: float = option(0.0, "Taken from the unknown token's log-probability.")
    stop_when: Literal["enough", "unpromising", "hopeless"] = option(
        "unpromising",
        "Beam search stops once it has `beam` outputs; or once no open beam scores better as it "
        "stands; or once none could at any length.",
    )
    sampling: bool = option(False, "Draw each token at random.")
    top_k: int = option(
        0, "Draw among this many tokens; 0 is all.", aliases=("--sampling-topk",), minimum=0
    )
    top_p: float = option(
        1.0,
        "Draw among the likeliest tokens that hold this share.",
        aliases=("--sampling-topp",),
        minimum=0,
        maximum=1,
    )
    temperature: float = option(1.0, "Divides the logits before a draw.", minimum=1e-6)
    seed: int = option(1, "Seed for sampling.", minimum=0)


@dataclass(frozen=True)
class LongTextOptions:
    """Long inputs"""

    long_texts: Literal["cut", "windows", "sentences", "whole"] | None = option(None, LONG_TEXTS)
    source_prefix: str | None = option(
        None, "Put this before each source, and each part of one. A tuned model remembers it."
    )


@dataclass(frozen=True)
class GenerationConfig(LongTextOptions, GenerationOptions):
    """All the settings of generation: the options, and the model's special tokens and rules."""

    start_token: int | None = option(None, "The decoder's first input.", minimum=0)
    first_token: int | None = option(None, "Forced as the first output.", minimum=0)
    end_token: int | None = option(None, "Ends an output.", minimum=0)
    query_token: int | None = option(None, "Asks a two-stream model for the next token.", minimum=0)
    force_end: bool = option(False, "An output at the length limit gets the end token.")
    pad_token: int | None = option(None, "Never written under fairseq's rules.", minimum=0)
    unknown_token: int | None = option(None, "For `unkpen`.", minimum=0)
    rules: Literal["transformers", "fairseq"] = option(
        "transformers",
        "In fairseq a forced token costs its probability, and a finished output is never replaced.",
    )

    # `identity` leaves these out while they are unset.
    other_end_tokens: tuple[int, ...] = option((), "They end an output too.", minimum=0)
    forced_token: int | None = option(None, "Forced in the end token's place.", minimum=0)
    opening_token: int | None = option(None, "Stands before each prompt.", minimum=0)
    min_total_len: int | None = option(None, "Like `min_len`, counting the prompt.", minimum=0)
    max_total_len: int | None = option(None, "Most tokens, counting prompt and end.", minimum=1)
    banned_tokens: tuple[int, ...] = option((), "They are never written.", minimum=0)
    renormalize: bool | None = option(None, "What the rules leave sums to 1 again.")
    source_language: str | None = option(None, "Takes the place of the model's own.")
    alternatives: int | None = option(
        None, "Keep so many likeliest tokens of each step.", minimum=1
    )

    banned_phrases: tuple[tuple, ...] = option((), "Runs of tokens that are never written.")
    banned_first_tokens: tuple[int, ...] = option((), "They never open an output.", minimum=0)
    biases: tuple[tuple, ...] = option((), "Each is a number for a score, and a run of tokens.")
    input_no_repeat_ngram: int | None = option(None, "Never copy so many in a row.", minimum=1)
    input_reward: float | None = option(
        None, "Above 1, it favours the input's tokens.", minimum=0.01
    )
    end_reward: tuple[float, ...] = option((), "After so many tokens, an end gains by this factor.")
    min_p: float | None = option(
        None, "Draw among tokens with this share of the best one's chance."
    )
    typical_p: float | None = option(None, "Draw among the most typical that hold this share.")
    epsilon_cutoff: float | None = option(None, "Draw among tokens with at least this chance.")
    eta_cutoff: float | None = option(None, "The same, but lower where the entropy is high.")
    top_h: float | None = option(None, "Draw among the likeliest that hold this share of entropy.")
    stop_strings: tuple[str, ...] = option((), "An output ends with the token that completes one.")
    stop_matcher: StopMatcher | None = option(None, "Finds them among the model's tokens.")
    bans: BannedPhrases | None = option(None, "The user's phrases that are never written.")
    glossary: tuple[tuple, ...] = option((), "The user's source terms, each with its target term.")
    term_length: int | None = option(None, "In a request with terms: the most tokens of one.")
    word_edges: bytes | None = option(None, "And which tokens start or end with a letter.")

    @property
    def end_tokens(self) -> list[int]:
        return [*self.other_end_tokens, *([] if self.end_token is None else [self.end_token])]

    def identity(self) -> str:
        """The text that an unfinished output records. A new setting is in it only if set."""
        values, later = asdict(self), names(GenerationConfig).index("other_end_tokens")
        kept = [x for n, x in enumerate(values.items()) if n < later or x[1] not in (None, ())]
        unset = (("repetition_penalty", 1), ("source_prefix", None))
        kept = [x for x in kept if x not in unset and x[0] not in ("long_texts", "word_edges")]
        return f"Search({', '.join(f'{name}={value!r}' for name, value in kept)})"

    @property
    def width(self) -> int:
        """Hypotheses that are open at once for one input."""
        return self.nbest if self.sampling else self.beam

    @property
    def reads_history(self) -> bool:
        phrases = self.banned_phrases or self.biases or self.stop_strings
        asked = self.bans or self.term_length
        blocks = self.no_repeat_ngram or self.input_no_repeat_ngram
        return bool(phrases or asked or blocks) or self.repetition_penalty != 1

    @property
    def reads_input(self) -> bool:
        return bool(self.input_no_repeat_ngram or self.input_reward)

    @property
    def penalises_logits(self) -> bool:
        """transformers does so in a search with no beam, and else penalises log-probabilities."""
        return self.sampling or self.beam == 1

    def __str__(self) -> str:
        if self.sampling:
            mode = (
                f"sampling (top-k {self.top_k}, top-p {self.top_p}, temperature {self.temperature})"
            )
        else:
            mode = f"beam {self.beam}, lenpen {self.lenpen}"
        if self.repetition_penalty != 1:
            mode += f", repetition-penalty {self.repetition_penalty}"
        limits = f"min-len {self.min_len}, max-len {self.max_len or 'unlimited'}"
        if self.max_total_len or self.min_total_len:
            limits += (
                f", {self.min_total_len or 0} to {self.max_total_len or 'any'} with the prompt"
            )
        return f"{mode}, no-repeat-ngram {self.no_repeat_ngram}, {limits}"


def resolve_generation(flags: Flags, model_settings: Flags) -> GenerationConfig:
    """The user's options over the model's own settings, with any conflicts between them settled."""
    chosen = set(given(flags, GenerationOptions))
    config = resolve(GenerationConfig, model_settings, flags)
    if "min_len" in chosen:
        config = replace(config, min_total_len=None)
    if "max_len" in chosen:
        config = replace(config, max_total_len=None)
    if config.sampling and "sampling" not in chosen and "beam" in chosen:
        config = replace(config, sampling=False)
    if config.max_len_a and config.max_len is None:
        raise LmkitError("--max-len-a adds to a limit; set one with --max-len")
    if not config.sampling:
        refuse([name for name in _SAMPLING_ONLY if name in chosen], "a search without --sampling")
        if config.nbest > config.beam:
            raise LmkitError(f"--nbest {config.nbest} needs --beam {config.nbest} or more")
    elif "beam" in chosen and config.beam not in (1, config.nbest):
        raise LmkitError("--sampling draws --nbest outputs and has no beam; leave out --beam")
    if config.max_len is None or config.min_len <= config.max_len:
        return config
    if {"min_len", "max_len"} <= chosen:
        raise LmkitError(f"--min-len {config.min_len} is above --max-len {config.max_len}")
    if "min_len" in chosen:
        log.warning("--min-len raises the model's maximum length of %d", config.max_len)
        return replace(config, max_len=config.min_len)
    log.warning("--max-len lowers the model's minimum length of %d", config.min_len)
    return replace(config, min_len=config.max_len)
