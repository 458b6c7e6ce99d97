"""Records in the schemas of much-used datasets: each is read with no flag, or asks where it has two readings."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tokenway as tw
from tests.text.chats import chat, trained

LONG = "The cod lives in cold seas and has been caught there for a thousand years"
URL, DAY = "https://example.org/a", "2023-04-25T12:57:54Z"
TEXT, Q, A = {"text": "A page."}, "Which is a fish?", "Cod"
TALK, TURNS = chat(Q, A), [{"from": "human", "value": Q}, {"from": "gpt", "value": A}]
PAIR = {"chosen": TALK, "rejected": chat(Q, "Cow")}
NLI = {"premise": "A dog runs.", "hypothesis": "It moves.", "label": 0}
LETTERED = {"choices": {"text": ["Cow", A], "label": ["A", "B"]}, "answerKey": "B"}
SPAN = {"id": "q", "context": LONG, "question": Q, "answers": {"text": ["cod"], "answer_start": [4]}}
CRAWL = {"id": "<urn:uuid:1>", "dump": "CC-MAIN-2024-10", "url": URL, "file_path": "a.warc.gz", "language": "en"}
REPO = {"repo_name": "a/b", "path": "a.py", "license": "mit", "size": 5}
WEIGHED = [turn | {"weight": weight} for turn, weight in zip(TURNS, (0.0, 1.0), strict=True)]

# For each kind of row and each dataset: the fields that are used, and the others.
# fmt: off
READ = {
    "text": {
        "c4": (TEXT, {"timestamp": DAY, "url": URL}),
        "fineweb-edu": (TEXT, CRAWL | {"language_score": 0.9, "token_count": 3, "score": 2.7, "int_score": 3}),
        "fineweb-2": (TEXT, CRAWL | {"language_script": "Latn", "minhash_cluster_size": 2, "top_langs": "{}"}),
        "finemath": (TEXT, {"url": URL, "fetch_time": 16, "content_mime_type": "text/html", "score": 3.1}),
        "refinedweb": ({"content": "A page."}, {"url": URL, "dump": "CC", "segment": "1.2", "image_urls": [[URL, ""]]}),
        "dolma": (TEXT, {"id": "a", "added": DAY, "source": "cc", "version": "v1", "metadata": {"about": LONG}}),
        "dclm": (TEXT, {"url": URL, "warcinfo": LONG, "fasttext_eli5_vs_rw_train_prob": 0.4, "quality_label": "high"}),
        "pile": (TEXT, {"meta": {"pile_set_name": "Pile-CC"}}),
        "redpajama": (TEXT, {"meta": "{}", "red_pajama_subset": "c4"}),
        "redpajama-2": ({"raw_content": "A page."}, {"doc_id": "a", "meta": "{}", "quality_signals": '{"a": [0, 1]}'}),
        "culturax": (TEXT, {"timestamp": DAY, "url": URL, "source": "mC4"}),
        "wikipedia": (TEXT, {"id": "1", "url": URL, "title": "Cod"}),
        "cc-news": (TEXT, {"title": LONG, "domain": "a.org", "description": LONG, "url": URL, "image_url": URL}),
        "pg19": (TEXT, {"short_book_title": "Cod", "publication_date": 1901, "url": URL}),
        "cosmopedia": (TEXT, {"prompt": LONG, "text_token_length": 3, "seed_data": "web", "audience": "general"}),
        "stack": ({"content": "pass"}, {"ext": "py", "max_stars_repo_licenses": ["MIT"], "avg_line_length": 4.0}),
        "starcoderdata": ({"content": "pass"}, {"max_stars_repo_path": "a.py", "max_stars_count": 0, "id": "1"}),
        "github-code": ({"code": "x = 1"}, REPO | {"language": "Python"}),
        "measured-code": ({"content": "x = 1"}, REPO | {"alpha_frac": 0.5, "line_max": 5}),
        "scored": (TEXT, {"source": "web", "score": 3, "quality": "high", "tags": ["a"], "tokens": 3, "loss": 2.1}),
        "scraped": (TEXT, {"url": URL, "site": "a", "month": 4, "nsfw_prob": 1.0, "toxicity": 0.2, "about": LONG}),
        "books": ({"text": f"{LONG}. " * 9}, {"id": 1, "author": "Poe"}),
        "poems": (TEXT, {"title": "Cod", "author": "Poe"}),
        "counted": (TEXT, {"docid": 1, "n_words": 2, "perplexity": 9.5, "language_code": "en", "split": "test"}),
    },
    "chat": {
        "alpaca": ({"instruction": "Add.", "input": "1, 2", "output": "3"}, {"text": "Task: Add.\n1, 2\nReply: 3"}),
        "dolly": ({"instruction": Q, "context": "", "response": A}, {"category": "open_qa"}),
        "openorca": ({"system_prompt": "S", "question": Q, "response": A}, {"id": "niv.1"}),
        "slimorca": ({"conversations": WEIGHED}, {}),
        "ultrachat": ({"messages": TALK}, {"prompt": "what fish is there", "prompt_id": "f0"}),
        "no_robots": ({"messages": TALK}, {"prompt": Q, "prompt_id": "f0", "category": "Open QA"}),
        "tulu": ({"messages": TALK}, {"id": "o_1", "source": "ai2-adapt-dev/oasst1_converted"}),
        "smoltalk": ({"messages": TALK}, {"quality": "good", "reward_model_score": 0.1, "difficulty": "easy"}),
        "finetome": ({"conversations": TURNS}, {"source": "infini-instruct", "score": 5.2}),
        "openhermes": ({"conversations": WEIGHED}, {"custom_instruction": False, "avatarUrl": "a.png", "topic": LONG}),
        "lmsys": ({"conversation": TALK}, {"turn": 1, "openai_moderation": [{"flagged": False}], "redacted": False}),
        "wildchat": ({"conversation": [turn | {"toxic": False} for turn in TALK]}, {"toxic": False, "state": "Ohio"}),
        "lima": ({"conversations": [Q, A]}, {"source": "stackexchange"}),
        "capybara": ({"conversation": [{"input": Q, "output": A}]}, {"source": "Dove"}),
        "aya": ({"inputs": Q, "targets": A}, {"language_code": "eng", "annotation_type": "original", "user_id": "a"}),
        "flan": ({"inputs": Q, "targets": A}, {"_template_idx": 3, "_task_source": "P3", "_task_name": "quiz"}),
        "airoboros": ({"instruction": Q, "response": A}, {"skip_prompt_formatting": False, "category": "general"}),
        "magicoder": ({"problem": Q, "solution": A}, {"raw_index": 3, "seed": LONG, "openai_fingerprint": "fp_1"}),
        "gsm8k": ({"question": Q, "answer": A}, {}),
        "math": ({"problem": Q, "solution": A}, {"level": 1, "type": "Algebra"}),
        "math-500": ({"problem": Q, "solution": f"{LONG}: $\\frac12$."}, {"answer": "\\frac12", "subject": "Algebra",
            "level": 2, "unique_id": "test/algebra/1.json"}),
        "metamath": ({"query": Q, "response": A}, {"type": "GSM_SV", "original_question": LONG}),
        "openmathinstruct": ({"problem": Q, "generated_solution": LONG}, {"expected_answer": "\\frac12",
            "problem_source": "math"}),
        "numina": ({"messages": TALK}, {"source": "cn_k12", "problem": Q, "solution": A}),
        "openr1": ({"messages": TALK}, {"problem": Q, "solution": LONG, "answer": "4", "generations": [LONG, A],
            "is_reasoning_complete": [True, True], "correctness_math_verify": [False, True], "correctness_count": 1,
            "finish_reasons": ["stop", "stop"]}),
        "counseling": ({"Context": LONG, "Response": A}, {}),
        "sql-create-context": ({"question": Q, "context": "CREATE TABLE fish", "answer": "SELECT 1"}, {}),
        "nq_open": ({"question": Q, "answer": [A, "Eel"]}, {}),
        "trivia_qa": ({"question": Q, "answer": {"value": A, "aliases": [A]}}, {"question_source": URL}),
    },
    "preference": {
        "hh-rlhf": ({"chosen": "Human: Hi\nAssistant: Hello.", "rejected": "Human: Hi\nAssistant: Go."}, {}),
        "ultrafeedback": ({"prompt": Q, **PAIR}, {"messages": TALK, "score_chosen": 8.0, "prompt_id": "a"}),
        "argilla": ({"prompt": Q, **PAIR}, {"source": "evol", "chosen-rating": 5.0, "chosen-model": "gpt-4"}),
        "orca-dpo": ({"system": "S", "question": Q, "chosen": A, "rejected": "Cow"}, {}),
        "skywork": (PAIR, {"source": "helpsteer2"}),
    },
    "kto": {"kto-mix": ({"prompt": TALK[:1], "completion": TALK[1:], "label": True}, {})},
    "classification": {
        "imdb": (TEXT | {"label": 0}, {}),
        "imdb-50k": ({"review": "Dull.", "sentiment": "negative"}, {}),
        "prodigy": (TEXT | {"label": "SPAM"}, {"answer": "accept", "_task_hash": 123456}),
        "sst2": ({"sentence": "Dull.", "label": 0}, {"idx": 0}),
        "sst5": (TEXT | {"label": 0}, {"label_text": "very negative"}),
        "qnli": ({"question": Q, "sentence": LONG, "label": 0}, {"idx": 0}),
        "qqp": ({"question1": Q, "question2": Q, "is_duplicate": 1}, {"id": 0, "qid1": 1, "qid2": 2}),
        "mnli": (NLI, {"promptID": 1, "pairID": "1n", "premise_parse": LONG, "genre": "fiction"}),
        "anli": (NLI, {"uid": "a", "reason": LONG}),
        "boolq": ({"question": Q, "passage": LONG, "answer": True}, {}),
        "sms_spam": ({"sms": "Win cash", "label": 1}, {}),
        "disaster-tweets": (TEXT | {"target": 1}, {"id": 1, "keyword": "fire", "location": "Leeds"}),
        "hate-speech": ({"tweet": "Hello", "class": 2}, {"count": 3, "hate_speech_count": 0, "neither_count": 3}),
    },
    "regression": {"stsb": ({"sentence1": "A cat.", "sentence2": "A car.", "score": 0.4}, {"genre": "captions"})},
    "multi_label": {
        "go_emotions": (TEXT | {"labels": [2, 27]}, {"id": "e1"}),
        "jigsaw": ({"comment_text": "You fool", "toxic": 1, "threat": 0, "insult": 1}, {"id": "00a"}),
    },
    "tagging": {
        "conll2003": ({"tokens": ["a", "b"], "ner_tags": [0, 1]}, {"pos_tags": [1, 2], "chunk_tags": [1, 2]}),
        "wikiann": ({"tokens": ["a", "Bo"], "ner_tags": [0, 1]}, {"langs": ["en", "en"], "spans": ["PER: Bo"]}),
        "few-nerd": ({"tokens": ["a", "b"], "ner_tags": [0, 1]}, {"id": "0", "fine_ner_tags": [0, 9]}),
    },
    "seq2seq": {
        "cnn_dailymail": ({"article": LONG, "highlights": A}, {"id": "a"}),
        "xsum": ({"document": LONG, "summary": A}, {"id": "a"}),
        "samsum": ({"dialogue": "Ann: Hi\nBo: Hello", "summary": "They greet."}, {"id": "1"}),
        "dialogsum": ({"dialogue": "Ann: Hi\nBo: Hello", "summary": "They greet."}, {"topic": "greeting"}),
        "billsum": ({"text": LONG, "summary": A}, {"title": LONG}),
        "arxiv": ({"article": LONG, "abstract": A}, {}),
        "opus_books": ({"translation": {"de": "Hallo", "en": "Hello"}}, {"id": "0"}),
    },
    "multiple_choice": {
        "mmlu": ({"question": Q, "choices": ["Cow", A], "answer": 0}, {"subject": "biology"}),
        "arc": ({"question": Q, **LETTERED}, {"id": "a"}),
        "commonsense_qa": ({"question": Q, **LETTERED}, {"id": "a", "question_concept": "sea"}),
        "hellaswag": ({"ctx": "He cuts it. he", "endings": ["eats.", "flies."], "label": "0"}, {"ind": 4,
            "activity_label": "Cooking", "ctx_a": "He cuts it.", "ctx_b": "he", "split": "train"}),
        "piqa": ({"goal": Q, "sol1": A, "sol2": "Cow", "label": 0}, {}),
        "race": ({"article": LONG, "question": Q, "options": ["Cow", A], "answer": "B"}, {"example_id": "h1.txt"}),
        "medmcqa": ({"question": Q, "opa": A, "opb": "Cow", "cop": 0}, {"choice_type": "single", "exp": LONG}),
        "aqua_rat": ({"question": Q, "options": ["A)Cow", "B)Cod"], "correct": "B"}, {"rationale": LONG}),
        "mmlu-pro": ({"question": Q, "options": ["Cow", A], "answer": "B"}, {"answer_index": 1, "cot_content": LONG,
            "category": "biology", "src": "ori_mmlu"}),
    },
    "question_answering": {"squad": (SPAN, {"title": "Cod"})},
    "retrieval": {
        "all-nli": ({"anchor": Q, "positive": A, "negative": "Cow"}, {}),
        "msmarco": ({"query": Q, "positive_passages": [{"docid": "1", "title": A, "text": LONG}],
            "negative_passages": [{"docid": "2", "title": "", "text": "Cow"}]}, {"query_id": "1"}),
    },
    "stepwise": {"math_shepherd": ({"prompt": Q, "completions": ["It swims.", A], "labels": [True, False]}, {})},
}
# Each with a word that its question must hold.
ASKED = {
    "yelp": ("label=stars", TEXT | {"review_id": "r", "stars": 5, "useful": 0, "funny": 0, "cool": 0, "date": DAY}),
    "scraped-reviews": ("label=stars", TEXT | {"url": URL, "stars": 1}),
    "amazon-reviews": ("label=rating", TEXT | {"rating": 5.0, "title": "Good", "user_id": "a", "timestamp": 1588}),
    "amazon_polarity": ("text_pair=title", {"label": 1, "title": "Great", "content": "Loved it."}),
    "civil_comments": ("label=toxicity", TEXT | {"toxicity": 0.8, "obscene": 0.0, "insult": 0.7}),
    "trec": ("label=coarse_label", TEXT | {"coarse_label": 3, "fine_label": 29}),
    "jfleg": ("corrections", {"sentence": "He go.", "corrections": ["He goes.", "He went."]}),
    "mbpp": ("code", {"task_id": 1, "text": "Write a function to add.", "code": "def add(a, b): return a + b"}),
    "code_search_net": ("docstring", {"repo": "a/b", "code": "def add(): ...", "docstring": "Add two numbers."}),
    "gathered": ("generated", TEXT | {"source": "essays", "generated": 1}),
    "hyperpartisan": ("label=bias", TEXT | {"title": "Cod", "url": URL, "bias": 4}),
    "fake-news": ("label=veracity", TEXT | {"article_url": URL, "veracity": "mostly false"}),
    "vulnerable-code": ("label=vulnerable", {"content": "gets(s);", "path": "a.c", "vulnerable": False}),
    "spooky-author": ("label=author", {"id": "id26305", "text": LONG, "author": "EAP"}),
    "daily_dialog": ("each turn", {"dialogue": [Q, A], "emotion": [0, 4]}),
    "oasst": ("role", TEXT | {"message_id": "b", "parent_id": "a", "role": "assistant", "lang": "en"}),
    "helpsteer": ("verdict", {"prompt": Q, "response": "Cow", "helpfulness": 0, "verbosity": 1}),
    "beavertails": ("is_safe", {"prompt": Q, "response": "Cow", "is_safe": False}),
    "medical-o1": ("Complex_CoT", {"Question": Q, "Complex_CoT": LONG, "Response": A}),
    "another-answer": ("answer=answer", {"problem": Q, "solution": LONG, "answer": "Eel"}),
    "pku-saferlhf": ("preference pairs.*map", {"prompt": Q, "response_0": A, "response_1": "Cow", "safer_id": 0}),
    "prodigy": ("only the accepted records", TEXT | {"label": "SPAM", "answer": "reject", "_task_hash": 123456}),
    "labelled-code": ("label=flawed.*--task text", {"content": "gets(s);", "flawed": 1} | REPO),
    "licensed-labels": ("label=tone", TEXT | {"license": "mit", "tone": "angry"}),
    "labels-and-meta": ("label=hateful", TEXT | {"meta": {"from": "web"}, "hateful": False}),
    "seeded-labels": ("label=tone", TEXT | {"seed": 7, "tone": "angry"}),
    "counted-labels": ("label=tone", TEXT | {"source": "web", "num_tokens": 3, "tone": "angry"}),
    "sciq": ("answer=", {"question": Q, "distractor1": "Cow", "correct_answer": A, "support": LONG}),
    "llava": ("media", {"id": "1", "image": "a.jpg", "conversations": TURNS}),
}
# fmt: on


@pytest.fixture
def prepare(tmp_path, smollm):
    return lambda records, **options: tw.prepare(records, tmp_path / "s", smollm, overwrite=True, **options)


def both_forms(record, folder):
    """A table's reader chooses its columns by their names."""
    pq.write_table(pa.Table.from_pylist([record]), folder / "a.parquet")
    return [record], folder / "a.parquet"


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind in READ for name in READ[kind]])
def test_one_plain_reading_needs_no_flag(prepare, tmp_path, kind, name):
    used, others = READ[kind][name]
    for records in both_forms(used | others, tmp_path):
        store = prepare(records)
        assert (store.schema.kind, {*store.manifest.recognised["ignored"]}) == (kind, {*others})


@pytest.mark.parametrize("name", ASKED)
def test_two_readings_are_asked_about(prepare, tmp_path, name):
    word, record = ASKED[name]
    for records in both_forms(record, tmp_path):
        with pytest.raises(tw.DataError, match=word):
            prepare(records)


@pytest.mark.parametrize(
    "record",
    [
        {"system": "S", "conversations": [Q, A]},
        {"system": "S", "inputs": Q, "targets": A},
        {"system": "S", "question": Q, "answer": [A]},
        {
            "messages": [
                {"role": role, "content": text} for role, text in (("System", "S"), ("User", Q), ("Chatbot", A))
            ]
        },
        {"system": [{"text": "S"}], "messages": [turn | {"content": [{"text": turn["content"]}]} for turn in TALK]},
    ],
    ids=["lima", "aya", "nq_open", "cohere", "bedrock"],
)
def test_the_same_chat_in_other_forms(prepare, record):
    wanted = str(prepare([{"system": "S", "messages": TALK}])[0])
    assert str(prepare([record])[0]) == wanted


@pytest.mark.parametrize("answer", [[A, "Eel"], {"value": A, "aliases": ["Eel", A]}], ids=["list", "aliases"])
def test_the_first_right_answer_is_trained_and_the_rest_counted(prepare, smollm, answer):
    store = prepare([{"question": Q, "answer": answer}])
    assert trained(store[0], smollm) == [f"{A}<|im_end|>"]
    assert store.manifest.notes == {"has several right answers, of which the first is trained": 1}


@pytest.mark.parametrize(
    "record",
    [{"question": Q, "answer": [LONG, LONG]}, {"prompt": [Q, Q], "completion": A}, {"conversations": ["S", Q, A]}],
    ids=["steps", "prompts", "odd turns"],
)
def test_other_lists_of_texts_are_not_guessed_at(prepare, record):
    with pytest.raises(tw.DataError, match=r"several texts|odd number of strings"):
        prepare([record])


def test_answers_beside_tools_are_calls(prepare, tmp_path, smollm):
    tools, calls = [{"name": "find", "parameters": {}}], [{"name": "find", "arguments": {"fish": A}}]
    xlam = {"id": 1, "query": Q, "answers": json.dumps(calls), "tools": json.dumps(tools)}
    messages = [TALK[0], {"role": "assistant", "tool_calls": calls}]
    wanted = str(prepare([{"messages": messages, "tools": tools}], chat_template="chatml")[0])
    for records in both_forms(xlam, tmp_path):
        (row,) = prepare(records, chat_template="chatml")
        assert str(row) == wanted and A in trained(row, smollm)[0]
    with pytest.raises(tw.DataError, match="call"):
        prepare([xlam | {"answers": [A]}], chat_template="chatml")


@pytest.mark.parametrize(
    ("name", "texts"), [("completion", {"prompt": Q, "completion": A}), ("messages", {"messages": TALK})]
)
def test_ids_beside_their_prompt_and_answer_are_not_all_trained_unasked(prepare, tmp_path, name, texts):
    record = texts | {"input_ids": [5, 6, 7]}
    for records in both_forms(record, tmp_path):
        with pytest.raises(tw.DataError, match=f"every token would be trained.*--field {name}={name}"):
            prepare(records, on_error="skip")
        assert prepare(records, fields={name: name}).schema.kind == "chat"
        assert prepare(records, task="text")[0]["input_ids"].tolist() == [5, 6, 7]
        assert prepare(records, ignore=name).schema.kind == "text"
    assert prepare([record | {"completion_mask": [0, 0, 1]}])[0]["labels"].tolist() == [-100, -100, 7]


def test_a_passage_has_its_title_first(prepare, smollm):
    (row,) = prepare([READ["retrieval"]["msmarco"][0]])
    assert [smollm.decode(row[f"{side}_input_ids"]) for side in ("positive", "negative")] == [f"{A} {LONG}", "Cow"]


def test_a_column_for_each_class(prepare, tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("id,comment_text,toxic,threat,insult\n0,Nice,0,0,0\n1,Fool,1,0,1\n")
    store = prepare(path)
    assert store.classes == ("insult", "threat", "toxic")
    assert [row["labels"].tolist() for row in store] == [[0, 0, 0], [1, 0, 1]]
    path.write_text(f"{path.read_text()}2,Hm,-1,-1,-1\n")
    with pytest.raises(tw.DataError, match=r":4: each column is read as a class, but 'insult' is '-1'"):
        prepare(path)
    with pytest.raises(tw.DataError, match=r"'language' \(it looks like a class\)"):
        prepare([TEXT | {"maths": 1, "physics": 0, "art": 0, "language": 1}])


def test_naming_the_task_trains_no_rejected_label_and_loses_no_answer(prepare):
    records = [TEXT | {"label": "SPAM", "answer": answer} for answer in ("accept", "reject")]
    with pytest.raises(tw.DataError, match=r"record 2: .*only the accepted records"):
        prepare(records, task="classification")
    assert len(prepare(records, where=lambda record: record["answer"] == "accept")) == 1
    with pytest.raises(tw.DataError, match="answer=answer"):
        prepare([{"problem": Q, "solution": A, "answer": LONG}], task="chat")
