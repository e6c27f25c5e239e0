#!/usr/bin/env bash
# Summarises articles whose first sentence was removed, and shows each beside that sentence.
# Usage: without_first_sentence.sh DATA OUT [MODEL]
# DATA holds test.source, with an article a line. The paper took WikiNews articles that are newer
# than the model's training data, used its XSum model, and gives examples but no score.
# shellcheck source=../common.sh
source "$(dirname "$0")/../common.sh"
# shellcheck source=settings.sh
source "$recipes/bart/settings.sh"
begin xsum bart facebook/bart-large-xsum "$@"

tool lead 1 < "$data/test.source" > "$out/removed.txt"
tool rest < "$data/test.source" > "$out/articles.txt"
generate "$out/summaries.txt" --model "$model" --input "$out/articles.txt" --beam 5 \
    --no-repeat-ngram 3
paste -d '\n' <(sed 's/^/removed: /' "$out/removed.txt") \
    <(sed 's/^/summary: /' "$out/summaries.txt") /dev/null | sed -n 1,15p
report "Against the removed sentences, ROUGE-1/2/L" \
    "$(rouge "$out/summaries.txt" "$out/removed.txt")" none
