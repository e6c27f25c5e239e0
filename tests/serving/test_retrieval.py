"""Search and long sources through the server give what the command line gives."""

import json

import lmkit
from tests.serving.server import approximately, serving
from tests.support import sentences, write_lines


def test_search(cli, classifier, pretrained):
    write_lines("corpus.txt", sentences(30))
    write_lines("queries.txt", queries := ["Which owl is at the river?", "a red fox"])
    write_lines("pairs.csv", ["text1,text2,label", "a,The cat,1", "a,The dog,0"])
    options = {"task": "classification", "train": "pairs.csv", "max_update": 9, "lr": 1e-3}
    judge = lmkit.finetune(model=pretrained("bert"), **options)
    command = "search --corpus corpus.txt --input queries.txt --index faq --top-k 3"
    cli(command, "--pooling max --model", classifier)
    command += " --pooling max --query-prompt the --model"
    plain = cli(command, classifier)
    reranked = cli(command, classifier, "--rerank-depth 8 --rerank-model", judge)
    assert "none of these models" in cli.fails("serve --port 0 --index faq --model", judge)
    assert "is no index" in cli.fails("serve --port 0 --index absent --model", judge)

    with serving({"judge": judge, "own": classifier}, "--index=faq") as server:
        for expected, more in (
            (plain, {}),
            (reranked, {"rerank_model": "judge", "rerank_depth": 8}),
        ):
            answer = server("search", query=queries, top_k=3, **more)
            assert answer["results"] == approximately(list(map(json.loads, expected.lines)))
        assert server.refusal("search", 404, query="a", index="other")["param"] == "index"
        assert server.refusal("search", query="a", rerank_depth=5)["param"] == "rerank_depth"
        assert server.refusal("search", query="a", top_k=10**9)["code"] == "limit_exceeded"


def test_long_sources(server, models):
    texts, model = [" ".join(sentences(5)), "The cat.", ""], lmkit.load(models["transformer"])
    asked = {"model": "transformer", "prompt": texts, "long_texts": "windows"}
    for search in ({"beam": 2}, {"sampling": True, "seed": 3, "beam": 1}):
        answer = server("completions", **asked, **search, max_len=4, min_len=3)
        expected = model.generate(texts, long_texts="windows", **search, max_len=4, min_len=3)
        assert [choice["text"] for choice in answer["choices"]] == expected
        assert "warnings" not in answer
    assert expected[0] != model.generate(texts[0], **search, max_len=4, min_len=3)
    assert server.refusal("completions", **asked | {"model": "gpt"})["param"] == "long_texts"
    assert "no index" in server.refusal("search", 404, query="a")["message"]
