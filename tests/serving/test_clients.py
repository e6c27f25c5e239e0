"""What popular clients send works, or the error names the client's own setting."""

import pytest

from lmkit.checkpoints.loading import load_tokenizer
from tests.serving.server import serving

pytestmark = pytest.mark.xdist_group("serving")


def test_langchains_token_ids_get_the_name_of_its_setting(server):
    refusal = server.refusal("embeddings", model="bert", input=[[5, 6]])
    assert "check_embedding_ctx_length=False" in refusal["message"]


def test_a_base_url_without_v1(server):
    body = {"model": "regression", "query": "The cat", "documents": ["A dog.", "The owl."]}
    status, answer = server.ask("/rerank", body)
    assert (status, answer["results"]) == (200, server("rerank", **body)["results"])
    assert "base URL with /v1" in server.ask("/embeddings", {"input": "a"})[1]["error"]["message"]


def test_coheres_other_fields(server):
    def scores(documents, **fields):
        answer = server("rerank", model="regression", query="cat", documents=documents, **fields)
        return [each["relevance_score"] for each in answer["results"]]

    document = {"title": "The cat", "text": "rests", "id": 7}
    assert scores([document], rank_fields=["title", "text"], priority=0) == scores(
        ["The cat rests"]
    )
    assert scores([document], max_chunks_per_doc=1) == scores(["rests"])
    assert scores(["a " * 9], max_tokens_per_doc=999) == scores(["a " * 9])
    assert scores(["a " * 9], max_tokens_per_doc=2) == scores(["a " * 5], max_tokens_per_doc=2)
    body = {"model": "regression", "query": "a", "documents": ["b"], "max_chunks_per_doc": 9}
    assert server.refusal("rerank", **body)["param"] == "max_chunks_per_doc"


@pytest.mark.parametrize("more", [0, 2])
def test_a_prompt_is_scored_with_echo_and_logprobs(more, server, models):
    asked = {"model": "gpt", "logprobs": 3, "temperature": 0}
    ids = load_tokenizer(str(models["gpt"])).encode(["The red cat"])[0]
    (choice,) = server.openai.completions.create(
        prompt=ids, echo=True, max_tokens=more, **asked
    ).choices
    found = choice.logprobs
    assert (len(found.tokens), found.token_logprobs[0]) == (len(ids) + more, None)
    assert "".join(found.tokens).strip() == choice.text.strip()
    for place in range(1, len(ids)):
        (step,) = server("completions", prompt=ids[:place], max_tokens=1, **asked)["choices"]
        best = max(found.top_logprobs[place].values())
        assert best == pytest.approx(step["logprobs"]["token_logprobs"][0], abs=1e-4)
        assert found.token_logprobs[place] <= best


@pytest.mark.hub
def test_an_echoed_character_that_takes_several_tokens_comes_once(hub):
    with serving({"gpt": hub("distilbert/distilgpt2")}) as server:
        (choice,) = server("completions", prompt="é 猫!", echo=True, logprobs=1, max_tokens=0)[
            "choices"
        ]
    tokens, offsets = (choice["logprobs"][name] for name in ("tokens", "text_offset"))
    assert ("".join(tokens), offsets[-1]) == ("é 猫!", 3)
