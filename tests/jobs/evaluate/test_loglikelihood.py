import numpy as np
import pytest
import torch
import transformers as hf

import tokenway as tw
from tests.conftest import GPT2, SMOLLM, load_tokenizer
from tests.language_models import ATTENTION, SIZES, TINY, tiny_model
from tests.tiny_bert import tiny_bert
from tokenway.integrations.transformers import scoring

T5, BERT = "google-t5/t5-small", "google-bert/bert-base-uncased"
STORY = "A man is standing on a ladder beside a house. He picks up a brush from the bucket, looks at the wall and"
SEAMS = [
    *((STORY, end) for end in (" starts to paint it.", " eats the ladder", " A", " B", " starts to paint it.")),
    ("Question: What is two and two?\nAnswer: ", "four"),
    ("Lines end here.\n\n", "And begin."),
    ("A word is split", "ting in two"),
    ("Zürich 東京", " 😀 ok"),
    ("", "No context at all."),
    ("The capital of France is", " Paris"),
]


def in_harness(model, name, pairs, **options):
    harness = pytest.importorskip("lm_eval.models.huggingface").HFLM
    instance = pytest.importorskip("lm_eval.api.instance").Instance
    scorer = harness(model, tokenizer=hf.AutoTokenizer.from_pretrained(name), batch_size=4, **options)
    return scorer.loglikelihood([instance("loglikelihood", {}, pair, 0) for pair in pairs], disable_tqdm=True)


def assert_same(actual, expected):
    np.testing.assert_allclose([one[0] for one in actual], [one[0] for one in expected], rtol=1e-4, atol=1e-3)
    assert [one[1] for one in actual] == [one[1] for one in expected]


def test_a_real_model_has_the_values_of_the_harness(smollm_model, smollm):
    actual = tw.loglikelihood(smollm_model, smollm, *zip(*SEAMS, strict=True))
    assert_same(actual, in_harness(smollm_model, SMOLLM, SEAMS))
    assert actual[-1].is_greedy and not actual[1].is_greedy and actual[0].logprob > actual[1].logprob


def capped_model():
    torch.manual_seed(0)
    config = hf.Gemma2Config(**SIZES, **ATTENTION, head_dim=16, final_logit_softcapping=2.0, initializer_range=0.3)
    return hf.Gemma2ForCausalLM(config).eval()


@pytest.mark.parametrize("kind", [*TINY, "capped"])
def test_every_architecture_has_them_whatever_the_budget(kind, gpt2):
    model = capped_model() if kind == "capped" else tiny_model(kind)
    expected = in_harness(model, GPT2, SEAMS)
    for budget in (None, 70):
        assert_same(tw.loglikelihood(model.train(), gpt2, *zip(*SEAMS, strict=True), max_batch_tokens=budget), expected)
    assert model.training


def test_an_encoder_decoder_has_them_and_waits_once_for_each_batch(monkeypatch):
    torch.manual_seed(0)
    config = hf.T5Config(d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=0)
    model = hf.T5ForConditionalGeneration(config).eval()
    batches, waits = [], []
    model.lm_head.register_forward_hook(lambda *_: batches.append(1))
    monkeypatch.setattr(scoring, "on_host", lambda values: waits.append(1) or values.numpy())
    actual = tw.loglikelihood(model, load_tokenizer(T5), *zip(*SEAMS, strict=True))
    assert len(waits) == 2 * len(batches) < len(SEAMS)  # For the log-probabilities, and for which are best.
    assert_same(actual, in_harness(model, T5, SEAMS, backend="seq2seq"))


def test_a_tokenizer_that_adds_bos_has_them(tmp_path):
    hf.AutoTokenizer.from_pretrained(GPT2, add_bos_token=True).save_pretrained(tmp_path)
    model, tok = tiny_model(), tw.Tokenizer.load(tmp_path)
    assert tok.wrapping[0] == [50256]
    assert_same(tw.loglikelihood(model, tok, *zip(*SEAMS, strict=True)), in_harness(model, tmp_path, SEAMS))


def test_a_shared_context_is_read_once_and_only_scored_tokens_get_logits(gpt2):
    model, context, ends = tiny_model(), " ".join([STORY] * 8), [" paints it red", " falls off it", " sings a song"]
    tw.loglikelihood(model, gpt2, context, ends)  # The first call probes the model.
    read, headed = [], []
    model.model.embed_tokens.register_forward_hook(lambda _, inputs, __: read.append(inputs[0].numel()))
    model.lm_head.register_forward_hook(lambda _, inputs, __: headed.append(len(inputs[0])))
    tw.loglikelihood(model, gpt2, context, ends)
    assert sum(read) <= len(gpt2.encode(context)) + 6 and sum(headed) == 7
    read.clear(), headed.clear()
    tw.loglikelihood(model, gpt2, context, [" A", " B", " C"])
    assert (sum(read), sum(headed)) == (len(gpt2.encode(context)), 1)


def test_logits_may_be_made_a_few_rows_at_a_time(gpt2, monkeypatch):
    model = tiny_model()
    expected = tw.loglikelihood(model, gpt2, *zip(*SEAMS, strict=True))
    monkeypatch.setattr(scoring, "logits_at_once", lambda _: 3 * SIZES["vocab_size"])
    assert_same(tw.loglikelihood(model, gpt2, *zip(*SEAMS, strict=True)), expected)


def test_a_chat_ids_and_a_rendered_string_agree(smollm):
    model, messages = tiny_model(), [{"role": "user", "content": "Say hi."}]
    ids = tw.encode_prompts([messages], smollm)["input_ids"][0]
    by_chat, by_ids = tw.loglikelihood(model, smollm, [messages, ids], ["Hi there", smollm.encode("Hi there")])
    assert by_chat == by_ids
    started = tw.loglikelihood(model, smollm, [[*ids, *smollm.encode("Hi")]], [" there"])
    assert_same(tw.loglikelihood(model, smollm, smollm.decode(ids) + "Hi", " there", rendered=True), started)
    with pytest.raises(tw.DataError, match=r"pair 0: .* rendered=True"):
        tw.loglikelihood(model, smollm, smollm.decode(ids), "Hi")


def test_one_context_in_any_form_is_for_all(smollm):
    model, ends = tiny_model(), ["Yes", "No"]
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Is it?"}]
    expected = tw.loglikelihood(model, smollm, [messages] * 2, ends)
    for context in (messages, tw.Conversation(smollm, messages), tw.encode_prompts(messages, smollm)):
        assert tw.loglikelihood(model, smollm, context, ends) == expected
    assert tw.loglikelihood(model, smollm, [5, 6], ends) == tw.loglikelihood(model, smollm, [[5, 6]] * 2, ends)


def test_a_long_context_is_cut_only_when_asked(gpt2):
    model, pairs = tiny_model("gpt2"), [("Hi", " you"), (" ".join([STORY] * 4), " falls off")]
    with pytest.raises(tw.DataError, match=r"pair 1: the model would read \d+ tokens, and the limit is 64"):
        tw.loglikelihood(model, gpt2, *zip(*pairs, strict=True))
    actual = tw.loglikelihood(model, gpt2, *zip(*pairs, strict=True), overflow="truncate")
    assert_same(actual, in_harness(model, GPT2, pairs))


@pytest.mark.parametrize(
    ("contexts", "continuations", "message"),
    [
        (["a", "b"], ["c"], "there are 2 contexts and 1 continuations"),
        (["a", "The ca"], [" b", "t"], "pair 1: the continuation 't' adds no token"),
        (["a"], [[99_999]], "pair 0: it holds an id outside"),
        ([None], [" b"], "pair 0, the context: "),
        ("a", 5, "continuations is 5"),
    ],
)
def test_bad_pairs_are_named(contexts, continuations, message, gpt2):
    with pytest.raises(tw.DataError, match=message):
        tw.loglikelihood(tiny_model(), gpt2, contexts, continuations)


def test_no_pairs_give_no_results(gpt2):
    assert tw.loglikelihood(tiny_model(), gpt2, [], []) == []


def test_a_model_that_sees_ahead_is_refused():
    with pytest.raises(tw.DataError, match="sees the tokens that it is to predict"):
        tw.loglikelihood(tiny_bert(hf.BertForMaskedLM, initializer_range=0.3), load_tokenizer(BERT), "a", " cat")
