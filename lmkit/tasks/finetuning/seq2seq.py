"""Text to text. The source goes into the encoder, or stands before the target in one stack."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, ClassVar

import numpy as np

from lmkit.data.derived import derived
from lmkit.data.examples import (
    NO_TARGET,
    Example,
    Examples,
    LazyRandom,
    Sequence,
    joined,
    with_queries,
)
from lmkit.data.sizes import sizes_of
from lmkit.data.store import Columns, Ragged, StoredColumns
from lmkit.errors import LmkitError
from lmkit.generation.config import (
    GenerationConfig,
    GenerationOptions,
    LongTextOptions,
    resolve_generation,
)
from lmkit.io.readers.pairs import read_pairs
from lmkit.io.readers.records import Pair
from lmkit.models.family import Template
from lmkit.options import names, option, optional_subset_of, parse_flags
from lmkit.progress import log
from lmkit.registry import register_task
from lmkit.tasks.common.cut_notices import report_cut_count
from lmkit.tasks.common.prompts import prompt_length, prompted
from lmkit.tasks.common.targets import lost_characters, markers_in
from lmkit.tasks.common.windows import TOKENS_AT_ONCE
from lmkit.tasks.generative import GenerativeTask, Prompts
from lmkit.tasks.schema import Schema, token_column
from lmkit.tokenization.tokenizer import Tokenizer

_LONGEST_PREFIX = 32
_STORED = "For validation, and stored with the model."
_StoredSearch: Any = optional_subset_of(
    GenerationOptions,
    **dict.fromkeys(("lenpen", "no_repeat_ngram", "min_len"), _STORED),
    beam=f"{_STORED} Default: 5.",
    max_len=f"{_STORED} Default: twice the longest target.",
)


class PairSchema(Schema):
    read_options = ("dataset", "source_column", "target_column", "header")
    token_columns = ("source", "target")
    read = staticmethod(read_pairs)

    def texts(self, record: Pair) -> tuple[str, ...]:
        return record.source, record.target

    def shared_texts(self, record: Pair) -> tuple[str, ...]:
        """A generated source would not show how the model does on real ones."""
        return () if record.backtranslated else (record.source,)

    def encode(self, records: list[Pair], tokenizer: Tokenizer) -> Columns:
        targets = [record.target for record in records]
        return {
            "source": token_column([record.source for record in records], tokenizer.for_sources),
            "target": token_column(targets, tokenizer),
            # Metrics need the target as it was written, which a tokenizer may not give back.
            "reference": Ragged.of_texts(targets),
            "backtranslated": np.array([record.backtranslated for record in records]),
        }


@dataclass(frozen=True)
class Seq2seqOptions(LongTextOptions, _StoredSearch):
    """Text to text"""

    max_source_positions: int | None = option(
        None, "Most source tokens that are read in one piece. Default: what fits.", minimum=8
    )
    max_target_positions: int | None = option(
        None, "Most tokens in a target. Default: what fits.", minimum=4
    )
    keep_source_end: bool | None = option(
        None, "A long source is cut, and loses its start. Default: for ConvAI2's dialogues."
    )
    source_as_prefix: bool = option(
        False, "BART's decoder reads the source before the target, as a single stack always does."
    )
    add_bos: bool = option(True, "BART's texts open with <s>, which fairseq's translations lack.")
    lossy_targets: bool = option(
        False, "Train even on targets with characters that the tokenizer cannot write."
    )
    backtranslated_ratio: float | None = option(
        None,
        "Back-translated pairs for each real one; the scarcer kind is repeated. Default: as given.",
        minimum=0.001,
        maximum=1000,
    )


def keeps_source_end(chosen: bool | None, dataset: str | None) -> bool:
    """In a dialogue, the latest turns matter most."""
    return dataset == "convai2" if chosen is None else chosen


@register_task("seq2seq", "summarization")
class Seq2seq(GenerativeTask):
    Options: ClassVar[type] = Seq2seqOptions
    schema = PairSchema()
    criteria = ("label-smoothed-cross-entropy", "cross-entropy")
    compares = "text"

    @property
    def _has_decoder(self) -> bool:
        return self.bundle.config.decoder_layers > 0

    @property
    def _in_one_stack(self) -> bool:
        return self.options.source_as_prefix or not self._has_decoder

    @property
    def _two_stream(self) -> bool:
        """A model that was pre-trained to fill in a position does not predict the next one."""
        return not self._has_decoder and not self.bundle.config.causal

    @cached_property
    def _template(self) -> Template:
        return self._as_chosen(self.bundle.family.target_template(self.tokenizer))

    @cached_property
    def _start(self) -> int | None:
        return self.bundle.family.opening_tokens(self.tokenizer)["start_token"]

    def _source_template(self, language: str | None = None) -> Template:
        family = (
            self.bundle.in_languages(source_lang=language) if language else self.bundle
        ).family
        return self._as_chosen(family.template(self.tokenizer.for_sources))

    def _as_chosen(self, template: Template) -> Template:
        return template if self.options.add_bos else replace(template, opening=[])

    def training_defaults(self) -> dict[str, Any]:
        if not self._has_decoder:
            return {}
        schedule = {"lr": 3e-5, "max_epoch": 5, "warmup_ratio": 0.025}
        return schedule | {"adam_betas": "0.9,0.999", "clip_norm": 0.1}

    def conventions(self) -> dict[str, Any]:
        """The special tokens that generation must use as training did."""
        ends = {"end_token": self._template.closing[0], "force_end": True}
        if self._in_one_stack:
            return ends | {"query_token": self.tokenizer["mask"] if self._two_stream else None}
        first = next(iter(self._template.opening), None)
        return ends | {"start_token": self._start, "first_token": first}

    def prepare(self, train: Columns) -> None:
        if not self.bundle.family.can_decode:
            raise LmkitError(f"--task {self.name} needs a model that generates, as GPT and BART do")
        if self._in_one_stack and (self.tokenizer.source or not self.options.add_bos):
            raise LmkitError("a source vocabulary and --no-add-bos need BART's two stacks")
        if self.options.backtranslated_ratio and not np.any(train.get("backtranslated", False)):
            raise LmkitError("--backtranslated-ratio needs data made with --backtranslated")
        self.draft.require_roles(*self.bundle.family.template_roles, *["mask"] * self._two_stream)
        self._fit_to_targets(train)
        earlier = self.bundle.metadata.generation
        # Length limits belong to the earlier data, and a pre-trained model's beam of 1 to no data.
        kept = ("lenpen", "no_repeat_ngram", "repetition_penalty")
        inherited: dict[str, Any] = {name: earlier[name] for name in kept if name in earlier}
        usual = {
            "beam": 5,
            "max_len": 2 * int(_length_counts(train, "target")[-1, 0]) + 10,
            **inherited,
        }
        chosen = {name: getattr(self.options, name) for name in names(_StoredSearch)}
        config = resolve_generation(parse_flags(chosen, [_StoredSearch], self.name), usual)
        settings = {name: getattr(config, name) for name in names(_StoredSearch)}
        unasked = ("repetition_penalty", "banned_tokens", "renormalize")
        settings |= {name: earlier[name] for name in unasked if name in earlier}
        self.bundle.metadata.generation = settings | self.conventions()
        log.info("the model will generate with %s", config)

    def _fit_to_targets(self, train: Columns) -> None:
        metadata = self.bundle.metadata
        self.state = replace(self.state, markers=markers_in(train["target"], self.tokenizer))
        # A public set keeps its paper's protocol, and fairseq's data is stored only as tokens.
        if self.options.lossy_targets or metadata.dataset or not isinstance(train, StoredColumns):
            return
        if lost := lost_characters(train["reference"], self.tokenizer):
            shown = " ".join(repr(x)[1:-1] for x in lost[:40]) + " ..." * (len(lost) > 40)
            raise LmkitError(
                f"the targets hold characters that the tokenizer cannot write: {shown}. Choose a "
                "model that has them, such as BART, or --tokenizer-type byte-bpe for a new one; "
                "or pass --lossy-targets to train without them"
            )

    @property
    def _overhead(self) -> int:
        return self.bundle.family.template(self.tokenizer).overhead(1)

    def _limits(self) -> tuple[int, int]:
        """The most tokens of source and of target, special tokens left out."""
        source = self.length_limit(self.options.max_source_positions, "--max-source-positions")
        target = self.length_limit(self.options.max_target_positions, "--max-target-positions")
        if not self._in_one_stack:
            return source - self._overhead, target - self._overhead
        room = self.bundle.config.positions - self._template.overhead(2)
        if not self.options.max_target_positions:
            longest = self.bundle.metadata.generation.get("max_len") or room
            target = max(room - source, min(longest, room // 2)) + 2
        if room - (target - 2) < 1:
            raise LmkitError("--max-target-positions leaves no room for a source in the same stack")
        return min(source - 2, room - (target - 2)), target - 2

    def source_room(self) -> int:
        return self._limits()[0]

    def whole_room(self) -> int:
        room = self.source_room()
        return room if self._in_one_stack else max(room, TOKENS_AT_ONCE)

    @property
    def long_texts(self) -> str | None:
        """The setting that it was trained with, if any."""
        return self.options.long_texts or ("cut" if self.options.keep_source_end else None)

    def _cut(self, source: np.ndarray, limit: int) -> np.ndarray:
        keeps_end = keeps_source_end(self.options.keep_source_end, self.bundle.metadata.dataset)
        return source[-limit:] if keeps_end or self.state.cuts_start else source[:limit]

    def _windows(
        self, source: np.ndarray, room: int, source_prefix: str | None
    ) -> list[np.ndarray]:
        """Stretches that do not overlap, each after the source's prefix."""
        if len(source) <= room:
            return [source]
        tokenizer = self.tokenizer.for_sources
        prefix, _ = self.prefix_of(tokenizer.decode(source[:_LONGEST_PREFIX]), source_prefix)
        size = min(prompt_length(prefix, tokenizer), room // 2)
        opening, rest, room = source[:size], source[size:], room - size
        return [joined(opening, rest[start : start + room]) for start in range(0, len(rest), room)]

    def _prompt(
        self, windows: list[np.ndarray], around: Template, start: int | None = None
    ) -> Sequence:
        """The decoder attends to all the windows at once, as in Fusion-in-Decoder."""
        template = self._template
        if not self._in_one_stack:
            first: Any = self._start if start is None else start
            framed = [around.fill([window]) for window in windows]
            starts = tuple(accumulate(map(len, framed[:-1])))
            return Sequence(joined(first), source=joined(*framed), window_starts=starts)
        (source,) = windows
        ids = joined(template.opening, source, template.between)
        # BART's decoder needs something to attend to, so its encoder reads an empty text.
        empty = template.fill([source[:0]]) if self._has_decoder else None
        return Sequence(ids, source=empty, continued_from=len(ids) - 1)

    def _example(self, windows: list[np.ndarray], target: np.ndarray, around: Template) -> Example:
        prompt = self._prompt(windows, around)
        opening = [] if self._in_one_stack else self._template.opening
        ids, given = joined(prompt.ids, opening, target, self._template.closing), len(prompt.ids)
        if self._two_stream:
            ranks = np.maximum(np.arange(len(ids)) - given + 2, 0)
            asked = np.arange(given, len(ids))
            return Example([with_queries(ids, ranks, asked, self.tokenizer["mask"], len(ids) - 1)])
        targets = joined(np.full(given - 1, NO_TARGET), ids[given:])
        return Example([replace(prompt, ids=ids[:-1], targets=targets, continued_from=0)])

    @cached_property
    def _source_prefix(self) -> str:
        return self.prefix_of("", self.options.source_prefix)[0]

    @cached_property
    def _prefix_size(self) -> int:
        return prompt_length(self._source_prefix, self.tokenizer.for_sources)

    def examples(self, columns: Columns, phase: int = 0) -> Examples:
        """No target is taught from a source that lacks its content, unless sources are cut."""
        (room, target_room), is_translation = self._limits(), self.translates(self._source_prefix)
        if self.long_texts != "cut" and not (
            is_translation or self.long_texts not in (None, "whole")
        ):
            room = self.whole_room()
        longest = {"source": room - self._prefix_size, "target": target_room}
        dropping = () if self.long_texts == "cut" else ("source", "target")[: 1 + is_translation]
        for side in sorted(longest.keys() - set(dropping)):
            _report_cut(columns, side, longest[side])
        kept = _fitting_pairs(columns, {side: longest[side] for side in dropping})
        ratio, made = self.options.backtranslated_ratio, columns.get("backtranslated", False)
        if ratio and np.any(made):
            kept = _mixed(made, ratio) if kept is None else kept[_mixed(made[kept], ratio)]
        examples = self._pairs(columns, room)
        return examples if kept is None else examples.select(kept)

    def _pairs(self, columns: Columns, most: int) -> Examples:
        """An example for each pair, with up to `most` tokens of its source."""
        sources, targets, (room, target_room) = columns["source"], columns["target"], self._limits()
        tokenizer, around = self.tokenizer.for_sources, self._source_template()

        def size_for(source: Any, target: Any) -> Any:
            source, target = (
                np.minimum(source + self._prefix_size, most),
                np.minimum(target, target_room),
            )
            if not self._in_one_stack:
                repeated = np.maximum(source - 1, 0) // room * (self._overhead + self._prefix_size)
                return np.maximum(source + repeated, target) + self._overhead
            return (
                source + target + self._template.overhead(2) - 1 + self._two_stream * (target + 1)
            )

        def build(index: int, _: LazyRandom) -> Example:
            (source,) = prompted([sources[index]], self._source_prefix, tokenizer)
            windows = self._windows(self._cut(source, most), room, self.options.source_prefix)
            return self._example(windows, targets[index][:target_room], around)

        longest = [_length_counts(columns, side)[-1, 0] for side in ("source", "target")]
        sizes = sizes_of(
            len(sources),
            lambda n: size_for(sources.lengths_at(n), targets.lengths_at(n)),
            int(size_for(*longest)),
        )
        return Examples(sizes, build, has_windows=min(longest[0], most) > room)

    def prompts(self, inputs: list[np.ndarray], config: GenerationConfig) -> Prompts:
        room, around = self.source_room(), self._source_template(config.source_language)
        most = room if config.long_texts == "cut" else self.whole_room()
        windows = (self._windows(self._cut(x, most), room, config.source_prefix) for x in inputs)
        prompts = [self._prompt(own, around, config.start_token) for own in windows]
        return prompts, [len(ids) > most for ids in inputs]

    def references(self, columns: Columns) -> list[list[Any]]:
        return [[reference] for reference in columns["reference"].texts()]

    def scored(self, inputs: list[np.ndarray], targets: list[np.ndarray] | None) -> Examples:
        if targets is None:
            raise LmkitError("this model scores targets given inputs; name the targets with --ref")
        columns = {"source": Ragged.of(inputs, np.int64), "target": Ragged.of(targets, np.int64)}
        most = self.source_room() if self.long_texts == "cut" else self.whole_room()
        _report_cut(columns, "source", most - self._prefix_size)
        _report_cut(columns, "target", self._limits()[1])
        examples = self._pairs(columns, most)
        forced = 0 if self._in_one_stack else len(self._template.opening)

        def build(index: int, rng: LazyRandom) -> Example:
            """BART's <s> is given in generation, and so is no prediction."""
            (sequence,) = examples.build(index, rng).sequences
            assert sequence.targets is not None
            sequence.targets[:forced] = NO_TARGET
            return Example([sequence])

        return replace(examples, build=build)


def _length_counts(columns: Columns, side: str) -> np.ndarray:
    """A row for each length that occurs, the shortest first, with how often it does."""

    def rows() -> np.ndarray:
        counts = Counter({0: 0})
        for lengths in columns[side].lengths_in_blocks():
            counts.update(dict(zip(*np.unique(lengths, return_counts=True), strict=True)))
        return np.array(sorted(counts.items()))

    return derived(columns, f"{side}-lengths", rows).reshape(-1, 2)


def _report_cut(columns: Columns, side: str, limit: int) -> None:
    lengths, counts = _length_counts(columns, side).T
    report_cut_count(counts[lengths > limit].sum(), counts.sum(), f"{side}s", limit)


def _fitting_pairs(columns: Columns, longest: dict[str, int]) -> np.ndarray | None:
    """The numbers of the pairs whose sides are within these lengths. None stands for all."""
    if not (over := {x: n for x, n in longest.items() if _length_counts(columns, x)[-1, 0] > n}):
        return None

    def blocks() -> Iterator[np.ndarray]:
        start = 0
        for lengths in zip(*(columns[side].lengths_in_blocks() for side in over), strict=True):
            fits = np.all([x <= most for x, most in zip(lengths, over.values(), strict=True)], 0)
            yield start + np.flatnonzero(fits)
            start += len(fits)

    limits = " or ".join(f"a {side} of over {most:,} tokens" for side, most in over.items())
    name = "-".join(f"{side}-within-{most}" for side, most in over.items())
    kept, total = derived(columns, name, blocks), len(columns["source"])
    if not len(kept):
        raise LmkitError(f"every pair has {limits}; divide them, or pass --long-texts cut")
    log.warning(f"{total - len(kept):,} of {total:,} pairs are dropped, for having {limits}")
    return kept


def _mixed(backtranslated: np.ndarray, ratio: float) -> np.ndarray:
    """An epoch's pairs: every one of them, and as many repeats as the ratio calls for."""
    rng = np.random.default_rng(0)
    real, made = (
        rng.permutation(np.flatnonzero(each)) for each in (~backtranslated, backtranslated)
    )
    if not len(real):
        raise LmkitError("--backtranslated-ratio needs real pairs too; name them with --trainpref")
    count = max(len(real), len(made) / ratio)
    return np.r_[np.resize(real, round(count)), np.resize(made, round(count * ratio))]
