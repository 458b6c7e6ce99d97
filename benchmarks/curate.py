"""dedup and decontaminate beside datatrove, each on one core.

datatrove works on text, so it gets the same documents, already in memory, and both speeds are given in our tokens. It
splits words at white space, which is quicker than its default, and its index of held-out n-grams is built untimed.
"""

import importlib.util
import tempfile
from pathlib import Path

import numpy as np
import xxhash

import tokenway as tw
from benchmarks import inputs
from benchmarks.timing import seconds, table

N = 13


def documents_with_leaks(limit):
    """The corpus with a held-out problem in every 100th document, and then every 10th document again."""
    problems = inputs.read_jsonl(inputs.data_file("chat/gsm8k_test.jsonl"))
    held_out = [f"{problem['question']}\n{problem['answer']}" for problem in problems]
    texts = [record["text"] for record in inputs.read_jsonl(inputs.corpus())[:limit]]
    for number in range(0, len(texts), 100):
        texts[number] += f"\n{held_out[number // 100]}"
    leaks = {*texts[::100]}
    texts += texts[::10]
    return texts, held_out, {number for number, text in enumerate(texts) if text in leaks}


def peer_dedup(documents):
    from datatrove.pipeline.dedup import exact_dedup as peer

    def text_of(document) -> bytes:
        return document.text.encode()

    config = peer.ExactDedupConfig(text_of)
    with tempfile.TemporaryDirectory() as folder:
        peer.ExactDedupSignature(f"{folder}/hashes", config).run(documents)
        peer.ExactFindDedups(f"{folder}/hashes", f"{folder}/repeats", config).run()
        return [int(document.id) for document in peer.ExactDedupFilter(f"{folder}/repeats", config).run(documents)]


def peer_filter(held_out, folder):
    """Its own indexer needs lighteval, so its file of hashes is written here, with its functions."""
    from datatrove.pipeline.decont import NGramsDecontConfig, NGramsDecontFilter
    from datatrove.utils.text import ngrams, simplify_text
    from datatrove.utils.word_tokenizers import WordTokenizer

    class Words(WordTokenizer):
        word_tokenize = sent_tokenize = span_tokenize = staticmethod(str.split)

    step = NGramsDecontFilter(str(folder), NGramsDecontConfig(N), language=Words())
    step.hash_func = lambda text: xxhash.xxh64_intdigest(
        text.encode()
    )  # Its own hash, but xxhash now takes only bytes.
    words = (simplify_text(text, step.config.norm_config).split() for text in held_out)
    hashes = {step.hash_func(" ".join(ngram)) for each in words for ngram in ngrams(each, N)}
    np.array(list(hashes), np.uint64).tofile(folder / "held_out.index.hashes")
    return step


def main(limit=None):
    if not importlib.util.find_spec("datatrove"):
        raise inputs.MissingInputError("datatrove is not installed; see benchmarks/peers.txt")
    from datatrove.data import Document
    from loguru import logger

    logger.disable("datatrove")
    texts, held_out, leaks = documents_with_leaks(limit)
    documents = [Document(text, str(number)) for number, text in enumerate(texts)]
    with tempfile.TemporaryDirectory() as name:
        folder, options = Path(name), {"tokenizer": inputs.GPT2, "special_tokens": [], "quiet": True}
        store = tw.prepare(({"text": text} for text in texts), folder / "store", **options)
        tests = tw.prepare(({"text": text} for text in held_out), folder / "tests", **options)
        millions, step, kept = store.manifest.counts["tokens"] / 1e6, peer_filter(held_out, folder), {}
        cases = {
            "dedup": (lambda: tw.dedup(store), lambda: peer_dedup(documents)),
            "decontaminate": (
                lambda: tw.decontaminate(store, tests, N),
                lambda: [int(document.id) for document in step.run(documents)],
            ),
        }
        title = f"Curating {len(store):,} documents, {millions:.0f}M tokens: million tokens a second"
        row = table(title, "Job", "Tokenway", "datatrove", "Times faster", "Rows left out", "By datatrove")
        for job, (ours, peers) in cases.items():
            own, peer = seconds(ours), seconds(lambda peers=peers: kept.update(rows=peers()), least=0)
            left_out, peer_left_out = {*ours().left_out.tolist()}, {*range(len(store))} - {*kept["rows"]}
            # It matches words, without case, punctuation or digits. So beyond the planted leaks the two may differ.
            assert left_out == peer_left_out if job == "dedup" else leaks <= left_out & peer_left_out
            row(job, millions / own, millions / peer, peer / own, len(left_out), len(peer_left_out))
