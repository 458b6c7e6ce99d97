"""A conversation's turns and its parsing, beside PrimeIntellect's `renderers` and transformers' `parse_response`.

The real tokenizers of these families need an account, so all three get GPT-2's vocabulary with the family's tags.
"""

import contextlib
import importlib.util
import json
import random
import re
import statistics
import time
import warnings
from pathlib import Path

import tokenizers
import transformers
from trl.chat_template_utils import add_response_schema

import tokenway as tw
from benchmarks import inputs
from benchmarks.timing import table
from tests.text.chat.conversation.answers import QUESTION, TOOLS, calling, fitted, random_answer
from tests.text.chats import NAMES, family, in_transformers

# By trl's name for the template: the peer's module and config.
FAMILIES = {
    "qwen3": ("qwen3", "Qwen3"),
    "qwen3_6": ("qwen35", "Qwen36"),
    "glm4moe": ("glm45", "GLM45"),
    "glm5_1": ("glm5", "GLM51"),
    "gemma4_v5": ("gemma4", "Gemma4"),
    "llama3_2": ("llama_3", "Llama3"),
    "nemotron_3_nano": ("nemotron3", "Nemotron3"),
    "inkling": ("inkling", "Inkling"),
}
TEXT = "The weather in Oslo is cold, with some snow later in the day and a wind from the north."
CALL = calling(("run", {"text": "weather in Oslo", "count": 3}), reasoning_content=" ".join([TEXT] * 3))
ANSWER = calling(content=TEXT, reasoning_content=" ".join([TEXT] * 3))
TURNS, ROUNDS, MESSAGES = 202, 7, 100


def with_renderer(name):
    """A tokenizer for this template, and the peer's renderer on the same one."""
    import renderers

    (module, config), small = FAMILIES[name], family(name)[0]
    source = Path(renderers.__file__).with_name(f"{module}.py").read_text()
    tags = re.findall(r"""_id\(\s*["'](\S+)["']""", source)
    backend = tokenizers.Tokenizer.from_str(tw.Tokenizer.load(inputs.GPT2).files["tokenizer.json"].decode())
    backend.add_special_tokens(sorted({*tags, *small.exact.special_ids}))
    peer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<BOS>", eos_token="<EOS>")
    stops = {"eos_token_id": list(map(backend.token_to_id, family(name)[1]))}
    files = {"tokenizer.json": backend.to_str().encode(), "generation_config.json": json.dumps(stops).encode()}
    renderer = renderers.create_renderer(peer, getattr(renderers, f"{config}RendererConfig")())
    return tw.Tokenizer(small.files | files), renderer


def our_turns(tok, ids, following):
    chat = tw.Conversation(tok, QUESTION, TOOLS)
    while True:
        yield chat.prompt_ids
        chat.add_sampled(ids)
        chat.add(following)


def their_turns(renderer, ids, following):
    """As its manual says: extend the prompt where it can, and render the chat again where it can't."""
    messages, prompt = list(QUESTION), renderer.render_ids(QUESTION, tools=TOOLS, add_generation_prompt=True)
    while True:
        yield prompt
        parsed = renderer.parse_response(ids, tools=TOOLS, prompt_ids=prompt)
        messages += [as_message(parsed), following]
        bridged = renderer.bridge_to_next_turn(prompt, ids, [following], tools=TOOLS)
        prompt = (
            bridged.token_ids if bridged else renderer.render_ids(messages, tools=TOOLS, add_generation_prompt=True)
        )


def as_message(parsed):
    functions = [(call.name, call.arguments) for call in parsed.tool_calls]
    return calling(*functions, content=parsed.content, reasoning_content=parsed.reasoning_content)


def timed(turns):
    """Each turn's microseconds, and the ids that the last one added."""
    times, prompt = [], next(turns)
    for _ in range(TURNS):
        before, start = len(prompt), time.perf_counter()
        prompt = next(turns)
        times.append(1e6 * (time.perf_counter() - start))
    return times, list(prompt[before:])


def time_turns():
    headers = ("Turn 2", "Turn 200", "renderers, turn 2", "Turn 200", "Same new ids")
    row = table("A turn (parse, add a message, next prompt): µs", "Template", "Message", *headers)
    cases = [(name, CALL, {"role": "tool", "content": " ".join([TEXT] * 3), "name": "run"}) for name in FAMILIES]
    for name, answer, following in [*cases, ("qwen3", ANSWER, {"role": "user", "content": TEXT})]:
        tok, renderer = with_renderer(name)
        _, ids = fitted(tok, answer)
        ours = [timed(our_turns(tok, ids, following)) for _ in range(ROUNDS)]
        theirs = [timed(their_turns(renderer, ids, following)) for _ in range(ROUNDS if answer is CALL else 1)]
        medians = [
            statistics.median(one for times, _ in runs for one in times[turn - 1 : turn + 2])
            for runs in (ours, theirs)
            for turn in (2, TURNS - 2)
        ]
        row(name, following["role"], *medians, "yes" if ours[0][1] == theirs[0][1] else "NO")


def essence(message):
    """What is compared. The peers trim the content and the reasoning, which is not held against them."""
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    reasoning = message.get("reasoning_content") or message.get("thinking") or ""
    return json.dumps([(message.get("content") or "").strip(), reasoning.strip(), functions], sort_keys=True)


def outcomes(tok, parse):
    """How many seeded answers come back right, refused and wrong. `parse` gives None to refuse."""
    rng, counts = random.Random(0), [0, 0, 0]
    for answer, ids in (fitted(tok, random_answer(rng)) for _ in range(MESSAGES)):
        if answer:
            message = parse(ids)
            counts[1 if message is None else 0 if essence(message) == essence(answer) else 2] += 1
    return counts


def ours(tok):
    chat = tw.Conversation(tok, QUESTION, TOOLS)
    return outcomes(tok, lambda ids: None if "error" in (message := chat.parse(ids)) else message)


def of_transformers(tok):
    peer = add_response_schema(in_transformers(tok))
    prompt = tw.Conversation(tok, QUESTION, TOOLS).prompt_ids.tolist()

    def parse(ids):
        with contextlib.suppress(ValueError, TypeError):
            message = peer.parse_response(ids, prefix=prompt, tools=TOOLS)
            return message | {"content": (message.get("content") or "").removesuffix("<EOS>")}

    return outcomes(tok, parse)


def of_renderers(tok, renderer):
    prompt = tw.Conversation(tok, QUESTION, TOOLS).prompt_ids.tolist()

    def parse(ids):
        parsed = renderer.parse_response(ids, tools=TOOLS, prompt_ids=prompt)
        return as_message(parsed) if all(call.status == "ok" for call in parsed.tool_calls) else None

    return outcomes(tok, parse)


def count_round_trips():
    own, in_peer = {}, {}
    for name in NAMES:
        with contextlib.suppress(ValueError):  # We refuse the template, or trl has no parser for it.
            own[name] = ours(family(name)[0])
            in_peer[name] = of_transformers(family(name)[0])
    pairs = [with_renderer(name) for name in FAMILIES]
    headers = ("Parser", "Templates", "With every answer right", "Answers right", "Refused", "Wrong")
    row = table(f"{MESSAGES} seeded answers with awkward arguments for each template", *headers)
    for label, results in {
        "Tokenway": list(own.values()),
        "parse_response": list(in_peer.values()),
        "Tokenway, on those": [own[name] for name in in_peer],
        "renderers": [of_renderers(*pair) for pair in pairs],
        "Tokenway, on these": [ours(tok) for tok, _ in pairs],
    }.items():
        row(label, len(results), sum(not any(one[1:]) for one in results), *map(sum, zip(*results, strict=True)))


def main():
    if not importlib.util.find_spec("renderers"):
        raise inputs.MissingInputError("renderers is not installed; see benchmarks/peers.txt")
    warnings.filterwarnings("ignore", "This chat template doesn't show the tools")
    time_turns()
    count_round_trips()
