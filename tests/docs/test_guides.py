"""The tutorial and the how-tos, with tiny models in place of those that they name."""

import csv
import itertools
import json
import re
from pathlib import Path

import pytest
import torch
import transformers

import tokenway as tw
from tests.conftest import SMOLLM
from tests.docs.pages import GUIDES, run_page

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def save_tiny(name, task, folder, **sizes):
    torch.manual_seed(0)
    task.from_config(transformers.AutoConfig.from_pretrained(name, **sizes), dtype="float32").save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    sizes = {"hidden_size": 18, "head_dim": 2, "intermediate_size": 16, "num_hidden_layers": 1}
    return {SMOLLM: save_tiny(SMOLLM, transformers.AutoModelForCausalLM, tmp_path_factory.mktemp("tiny"), **sizes)}


def test_every_guide_has_a_test():
    assert [page for page in GUIDES if f'"{page}"' not in Path(__file__).read_text()] == []


def test_the_tutorial_shows_the_answer_and_learns(command, tiny, capsys):
    page = run_page("docs/tutorial.md", command, tiny | {"lr=1e-4": "lr=5e-2"})
    assert "assistant\n⟦Mercury.<|im_end|>⟧" in page["printed"]
    first, _, last = map(float, re.findall(r"epoch \d: loss (.*)", capsys.readouterr().out))
    assert last < 0.8 * first and page["result"].token_ids


def test_fine_tuning_resumes_to_the_same_weights(command, tiny):
    page = run_page("docs/how-to/fine-tune-with-trl.md", command, tiny)
    unbroken = transformers.AutoModelForCausalLM.from_pretrained("build/sft/final")
    torch.testing.assert_close(page["model"].cpu().state_dict(), unbroken.state_dict(), rtol=0, atol=1e-7)
    assert page["lines"] and all("examples/chats.jsonl:" in line for line in page["lines"])
    chosen = page["pairs"][1]["chosen_input_ids"].tolist()
    assert page["result"].prompt_ids == chosen[: (page["pairs"][1]["chosen_labels"] != -100).argmax()]


def test_pretraining_from_a_bucket_resumes_at_the_next_rows(command, tiny, s3):
    s3.put("raw/a.jsonl", "".join(json.dumps({"text": f"Page {n}. " * 9}) + "\n" for n in range(20)).encode())
    swaps = tiny | {"s3://my-bucket": s3.url, "length=2048": "length=16"}
    page = run_page("docs/how-to/pretrain-from-a-bucket.md", command, swaps)
    halves = [batch.rows.tolist() for batch in itertools.islice(page["resumed"], 2)]
    assert sorted(halves[0] + halves[1]) == sorted(next(iter(page["loader"])).rows)


def test_rollouts_are_trained_on_with_the_samplers_log_probabilities(command, tiny):
    page = run_page("docs/how-to/train-on-rollouts.md", command, tiny | {"max_new_tokens=64": "max_new_tokens=4"})
    assert page["batch"].num_items >= 4 and (page["ratio"] - 1).abs().max() < 1e-4


def test_a_compiled_classifier_predicts_as_it_does_in_torch(command, tmp_path):
    sizes = {"dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2, "initializer_range": 1.0}
    folder = save_tiny(DISTILBERT, transformers.AutoModelForSequenceClassification, tmp_path / "tiny", **sizes)
    page = run_page("docs/how-to/classify-on-an-accelerator.md", command, {DISTILBERT: folder})

    texts = [review["text"] for review in csv.DictReader(Path("examples/reviews.csv").read_text().splitlines())]
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")
    expected = page["model"](inputs["input_ids"], inputs["attention_mask"]).logits.argmax(-1).tolist()
    classes = tw.Store.open("build/reviews").classes
    lines = Path("build/predictions.jsonl").read_text().splitlines()
    assert [json.loads(line)["prediction"] for line in lines] == expected and classes == ("negative", "positive")
    assert set(expected) == {0, 1}


def test_generating_over_a_file_answers_each_record_in_order(command, tiny):
    swaps = tiny | {"--max-new-tokens 32": "--max-new-tokens 4", '"maxLength": 60': '"maxLength": 4'}
    page = run_page("docs/how-to/generate-over-a-file.md", command, swaps)
    assert [answer["id"] for answer in page["answers"]] == [1, 2, 3]
    topics = [json.loads(line)["generated_text"] for line in Path("build/topics.jsonl").read_text().splitlines()]
    assert len(topics) == 3 and set(topics) <= {"geography", "maths", "science"}
    assert [list(form) for form in page["forms"].values()] == [["answer", "sure"]] * 3
