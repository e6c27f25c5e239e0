"""The bodies of requests and answers. FastAPI checks requests by them, and describes both."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, create_model, field_validator, model_validator

from lmkit.generation.config import GenerationOptions, LongTextOptions
from lmkit.models.languages import LanguageOptions
from lmkit.options import describe

_SOME = Field(min_length=1, fail_fast=True)
Texts = Annotated[list[str], _SOME]
Tokens = Annotated[list[int], _SOME]
Short = Annotated[str, Field(max_length=1000)]
Setting = bool | int | float | Annotated[str, Field(max_length=100)] | None


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_unknown_nulls(cls, fields: Any) -> Any:
        """Clients send null for what their user has left out."""
        if not isinstance(fields, dict):
            return fields
        return {
            x: value for x, value in fields.items() if value is not None or x in cls.model_fields
        }


class Question(Strict):
    model: str | None = Field(None, description="It can be left out if only one is served.")


class StreamOptions(Strict):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


SEARCH_FIELDS: dict[str, Any] = {
    each.name: (each.type | None, Field(None, description=each.help))
    for each in (
        *describe(GenerationOptions),
        *describe(LanguageOptions),
        *describe(LongTextOptions),
    )
}
_Searching: Any = create_model("Searching", __base__=Question, **SEARCH_FIELDS)


class CompletionRequest(_Searching):
    """What is left out comes from the model's own settings."""

    prompt: str | Texts | Tokens | Annotated[list[Tokens], _SOME] | None = Field(
        description="A text, a list of texts, or the same as token ids. For BART it is the source.",
        examples=["The capital of France is"],
    )
    max_tokens: int | None = Field(None, ge=0, description="Most tokens in an output; 0 with echo.")
    n: int | None = Field(None, ge=1, description="Outputs for each prompt.")
    temperature: float | None = Field(
        None, ge=0, le=1e6, description="Above 0 it samples; 0 does not."
    )
    top_p: float | None = Field(None, ge=0, le=1, description="Below 1 it samples.")
    top_k: int | None = Field(None, ge=-1, description="Above 0 it samples among so many tokens.")
    seed: int | None = Field(None, description="Without one, each request gets a fresh sample.")
    unkpen: float | None = Field(
        None, ge=-1e6, le=1e6, description="Taken from the unknown token's log-probability."
    )
    stop: Short | Annotated[list[Short], Field(max_length=16)] | None = None
    logprobs: int | None = Field(None, ge=0, le=20, description="Also list so many alternatives.")
    source_prefix: Short | None = Field(None, description="Goes before each part of each source.")
    prefix: Short | Annotated[list[Short], _SOME] | None = Field(
        None, description="How the outputs start: one text for all prompts, or one for each."
    )
    terms: dict[Short, Short] | None = Field(
        None, max_length=100, description="Source terms, each with the target term to write."
    )
    ban: list[Short] | None = Field(None, max_length=100, description="Phrases never to write.")
    echo: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: str | None = Field(None, description="It has no effect, and is not kept.")
    best_of: int | None = Field(None, description="Only a value equal to n is taken.")
    frequency_penalty: float | None = Field(None, description="Only 0 is taken.")
    presence_penalty: float | None = Field(None, description="Only 0 is taken.")
    logit_bias: dict[str, Any] | None = Field(None, description="Only an empty one is taken.")
    suffix: str | None = Field(None, description="Only an empty one is taken.")


class EmbeddingRequest(Question):
    input: str | Texts = Field(description="A text, or a list of texts.", examples=[["A text."]])
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = Field(None, ge=1, description="Keep only so many first numbers.")
    pooling: str | None = Field(None, description="mean, cls or max. Default: the model's own.")
    long_texts: str | None = Field(None, description="cut or windows. Default: the model's own.")
    prompt_name: str | None = Field(None, description="One of the model's prompts, such as query.")
    normalize: bool | None = Field(None, description="Give vectors of length 1.")
    user: str | None = Field(None, description="It has no effect, and is not kept.")

    @field_validator("input", mode="before")
    @classmethod
    def _without_token_ids(cls, given: Any) -> Any:
        if given and isinstance(given, list) and isinstance(given[0], int | list):
            raise ValueError(
                "send texts and not token ids, which may be another tokenizer's. "
                "In LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False"
            )
        return given


class Document(Strict):
    model_config = ConfigDict(extra="allow")

    text: str = ""


class RerankRequest(Question):
    query: str
    documents: Annotated[list[str | Document], _SOME] = Field(
        description="A list of texts, or of objects with a text."
    )
    top_n: int | None = Field(None, ge=1)
    return_documents: bool | None = None
    rank_fields: Annotated[list[Short], _SOME] | None = Field(
        None, max_length=100, description="The documents' fields to read, joined. Default: text."
    )
    max_tokens_per_doc: int | None = Field(None, ge=1, description="A longer document is cut.")
    max_chunks_per_doc: int | None = Field(None, description="Only 1 is taken.")
    priority: int | None = Field(None, description="It has no effect.")
    label: str | None = Field(None, description="For a classifier: the label that means relevant.")
    long_texts: str | None = Field(None, description="cut or windows. Default: the model's own.")
    raw_scores: bool | None = Field(None, description="Give logits, as `lmkit predict` does.")


class SearchRequest(Strict):
    index: str | None = Field(None, description="It can be left out if only one is served.")
    query: str | Texts = Field(description="A text, or a list of texts.")
    top_k: int | None = Field(None, ge=1, description="Hits for each query. Default: 10.")
    rerank_model: str | None = Field(None, description="A cross-encoder that is served here.")
    rerank_depth: int | None = Field(None, ge=1, description="Hits that it reads. Default: 100.")
    rerank_label: str | None = Field(None, description="The label that means relevant.")


class PredictRequest(Question):
    """Any other field is an option of `lmkit predict` for the task, such as long_texts."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Setting]

    inputs: str | dict[str, Any] | Annotated[list[Any], _SOME] = Field(
        description="A list. An input is a text, a pair, or an object like a line of JSON Lines.",
        examples=[["A text.", "Another."]],
    )
    task: str | None = Field(None, description="Default: the model's own.")
    top_k: int | None = Field(None, le=1000, description="Most labels, or candidates for a mask.")
    labels: Short | Annotated[list[Short], Field(max_length=1000)] | None = Field(
        None, description="For zero-shot: a list of labels."
    )
    template: Short | None = Field(None, description="For zero-shot: a sentence with {} in it.")
    text_column: str | Texts | None = Field(None, description="A name, or a list of names.")


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int | None = None
    total_tokens: int


class Answer(BaseModel):
    model: str
    usage: Usage
    warnings: list[str] = Field([], description="Present if an input was cut, for instance.")


class Logprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(BaseModel):
    index: int
    text: str
    finish_reason: Literal["stop", "length"] | None
    logprobs: Logprobs | None


class Completion(Answer):
    id: str
    object: Literal["text_completion"]
    created: int
    choices: list[CompletionChoice]


class Embedding(BaseModel):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class Embeddings(Answer):
    object: Literal["list"]
    data: list[Embedding]


class Ranked(BaseModel):
    index: int
    relevance_score: float
    document: Document | None = None


class Ranking(Answer):
    id: str
    results: list[Ranked]


class Predictions(Answer):
    results: list[dict[str, Any]]


class ModelCard(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "lmkit"
    task: str


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelCard]


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(BaseModel):
    error: Problem
