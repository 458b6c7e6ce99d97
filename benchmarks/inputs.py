"""The inputs, built once into build/bench."""

import functools
import gzip
import json
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
BERT, T5 = "google-bert/bert-base-uncased", "google-t5/t5-small"
GPT2 = "openai-community/gpt2"
ROOT = Path(__file__).parent.parent
BUILD = ROOT / "build" / "bench"
DATA = Path(os.environ.get("TOKENWAY_TEST_DATA", ROOT.parent / "shared")) / "data"


class MissingInputError(Exception):
    pass


def data_file(name):
    if not (DATA / name).exists():
        raise MissingInputError(f"{DATA / name} is missing; set TOKENWAY_TEST_DATA")
    return DATA / name


def built(name, write):
    path = BUILD / name
    if not path.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        write(draft := BUILD / f"draft-{name}")
        draft.rename(path)
    return path


def jsonl(name, make_records):
    return built(
        name, lambda path: path.write_text("".join(json.dumps(r, ensure_ascii=False) + "\n" for r in make_records()))
    )


def read_jsonl(path):
    with path.open() as file:
        return [json.loads(line) for line in file]


def corpus():
    """64 MB of text with no document twice: the Linux documentation and the GCIDE dictionary, from Debian."""

    def documents():
        with tempfile.TemporaryDirectory() as folder:
            script = "apt-get download linux-doc-6.1 dict-gcide && for f in *.deb; do dpkg-deb -x $f .; done"
            if subprocess.run(script, shell=True, cwd=folder, capture_output=True).returncode:
                raise MissingInputError("the corpus needs Debian 12's packages; run apt-get update")
            for path in sorted(Path(folder).rglob("*.rst.gz")):
                yield gzip.decompress(path.read_bytes()).decode(errors="replace")
            dictionary = gzip.decompress(next(Path(folder).rglob("gcide.dict.dz")).read_bytes())
        lines = dictionary.decode(errors="replace").splitlines(keepends=True)
        yield from ("".join(lines[start : start + 100]) for start in range(0, len(lines), 100))

    return jsonl("corpus.jsonl", lambda: ({"text": text} for text in documents()))


def chats():
    """The real conversations at hand, each once, as OpenAI-style messages."""

    def conversations():
        yield from (record["messages"] for record in read_jsonl(data_file("chat/openai_gsm8k_chat.jsonl")))
        yield from (record["messages"] for record in json.loads(data_file("preference/kto_en_demo.json").read_text()))
        pairs = [(record["question"], record["answer"]) for record in read_jsonl(data_file("chat/gsm8k_test.jsonl"))]
        for name in ("chat/alpaca_en_demo", "chat/alpaca_zh_demo", "preference/instruction_preference_strings"):
            records = json.loads(data_file(f"{name}.json").read_text())
            pairs += [(f"{record['instruction']}\n{record['input']}".strip(), record["output"]) for record in records]
        yield from ([{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in pairs)

    return jsonl("chats.jsonl", lambda: ({"messages": messages} for messages in conversations()))


@functools.cache
def smollm():
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)


def logits(kind, rows, size):
    """float32 `[rows, size]`. `real` is SmolLM2's on Wikipedia, widened with values from each row's own lower half."""
    rng = np.random.default_rng(0)
    if kind == "flat":
        return rng.standard_normal((rows, size), np.float32)
    if kind == "zipf":
        return np.stack([-1.1 * np.log1p(rng.permutation(size), dtype=np.float32) for _ in range(rows)])
    real = np.load(built("logits.npy", _write_real_logits))[:rows]
    tails = np.sort(real, axis=1)[:, : real.shape[1] // 2]
    return np.hstack([real, np.stack([rng.choice(tail, size - real.shape[1]) for tail in tails])])


def _write_real_logits(path):
    import torch

    import tokenway as tw

    ids = tw.Tokenizer.load(SMOLLM).encode(data_file("text/wiki_demo.txt").read_text()[:5000])[:288]
    with torch.inference_mode():
        np.save(path, smollm()(torch.tensor(ids[None]).long()).logits[0, 32:].numpy())
