"""Seeded answers with awkward arguments, and the ids that a model would sample for them."""

import re

from tokenway.text.chat.chat import ChatSplitter
from tokenway.text.chat.traits import shared_start

TYPES = {"text": "string", "code": "string", "count": "integer", "ratio": "number", "is-on": "boolean"}
TYPES |= {"items": "array", "options": "object"}
PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": name, "description": "It."} for key, name in TYPES.items()},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": PARAMETERS}}
    for name in ("run", "user.look_up-2")
]
QUESTION = [{"role": "user", "content": "Do it."}]
THOUGHT_TAGS = r"(\s|</?think>|<\|channel>thought|<channel\|>)*"
STRINGS = [
    *("", " ", "\n", "plain words", " padded ", "two\nlines\n", "tab\there", "\r\n", "naïve 東京 😀", "a < b && c > d"),
    *("42", "-1.5", "true", "None", "null", "[1, 2]", '{"a": 1}', "it's", '"quoted"', "'", "C:\\new\\", "\\u00e9"),
    *("}", "]", ")", ", ", "x=1, y=2", "f(a)", "key: value", "```json\n{}\n```", "<b>bold</b>", "&amp;", "]]>"),
    *("</tool_call>", "<tool_call>", "</parameter>", "</arg_value>", "</function>", "<|im_end|>", "<|tool_call_end|>"),
]
SENTENCES = ["Let me see.", 'It is "cold", isn\'t it?', "One.\n\nTwo: {x} < [y]", "大阪 🙂", "f(x) = 1"]


def random_value(rng, kind=None, depth=0):
    kind = kind or rng.choice(["null", *list(TYPES.values())[: 5 if depth > 1 else 7]])
    if kind == "string":
        return "".join(rng.choices(STRINGS, k=rng.choice([1, 1, 2])))
    if kind == "array":
        return [random_value(rng, depth=depth + 1) for _ in range(rng.randrange(3))]
    if kind == "object":
        return {key: random_value(rng, depth=depth + 1) for key in rng.sample(["a", "b c", "é", "1"], rng.randrange(3))}
    choices = {"integer": [0, -7, 2**70], "number": [0.5, -1e-7, 3, 1e30], "boolean": [True, False], "null": [None]}
    return rng.choice(choices[kind])


def calling(*functions, **more):
    calls = [
        {"id": f"call{number:05d}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for number, (name, arguments) in enumerate(functions, 1)
    ]
    return {"role": "assistant", "content": ""} | ({"tool_calls": calls} if calls else {}) | more


def random_answer(rng):
    names = [rng.choice(TOOLS)["function"]["name"] for _ in range(rng.choice([0, 1, 1, 2, 3]))]
    arguments = [
        {key: random_value(rng, TYPES[key]) for key in rng.sample(list(TYPES), rng.randrange(5))} for _ in names
    ]
    answer = calling(*zip(names, arguments, strict=True))
    if not names or rng.random() < 0.4:
        answer["content"] = rng.choice(SENTENCES)
    if rng.random() < 0.5:
        answer["reasoning_content"] = "Hm. " + rng.choice(SENTENCES)[::-1]
    return answer


def written(tok, history, answer, tools=TOOLS, **options):
    """The ids with which the template continues its prompt for this answer. None where it can't write all of it."""
    splitter = ChatSplitter.kept(tok, options)
    traits, (messages, variables) = splitter.traits, splitter.clean([*history, answer], tools)
    prompt = traits.render(messages[:-1], variables, prompt=True)
    whole = traits.attempt(messages, tools=variables.get("tools"))
    if not whole.startswith(prompt):
        # The prompt has a thought's tag that this answer lacks. A model could go on from there only without reasoning.
        shared = shared_start(prompt, whole)
        if not whole or "reasoning_content" in answer or not re.fullmatch(THOUGHT_TAGS, prompt[len(shared) :]):
            return None
        prompt = shared
    text, _ = traits.end_answer(whole[len(prompt) :], messages[-1])
    names = [call["function"]["name"] for call in answer.get("tool_calls", ())]
    has_all = answer["content"] in text and answer.get("reasoning_content", "") in text
    if not has_all or any(text.count(name) < names.count(name) for name in names):
        return None
    if "< |" in text:
        return None  # Muse changes arguments that look like its tags.
    if names and answer["content"] and "<|channel|>analysis" in text:
        return None  # gpt-oss writes the text before a call as reasoning.
    return splitter.pieces.encode_after(prompt[-20:], text).tolist()


def fitted(tok, answer):
    """The answer, less what the template has no place for, and its ids."""
    unreasoned = {key: value for key, value in answer.items() if key != "reasoning_content"}
    forms = [answer, unreasoned]
    if calls := answer.get("tool_calls"):
        forms += [form | {"content": "", "tool_calls": some} for some in (calls, calls[:1]) for form in forms]
    return next(((form, ids) for form in forms if (ids := written(tok, QUESTION, form))), (None, None))
