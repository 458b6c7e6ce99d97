"""What a reasoning model writes between its prompt and its answer."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

from tokenway.core.ragged import Array
from tokenway.text.chat.chat import ChatSplitter
from tokenway.text.chat.conversation.probes import CONTENT, START, TAG, Probes
from tokenway.text.chat.traits import SAMPLE_TOOLS, Traits, sample_call, sample_result, say
from tokenway.text.tokenizer.tokenizer import Tokenizer

_PROMPT_END = 64  # In tokens: enough to hold the header of an answer.


class Reasoning(NamedTuple):
    """The template's text around a thought.

    Attributes:
        opener: empty if the prompt has opened the thought. Otherwise the model may also answer without one.
        closer: with the white space that follows it.
        lead: what stands before the answer, with or without a thought, such as a channel's name.
    """

    opener: str
    closer: str
    lead: str

    @property
    def is_optional(self) -> bool:
        """The answer may come at once, with nothing before it."""
        return bool(self.opener) and not self.lead

    def thought_in(self, text: str) -> str:
        """From what was written before the answer, which may have been cut short."""
        if not text.startswith(self.opener):
            return ""
        return text.removeprefix(self.opener).rsplit(self.closer.rstrip(), 1)[0].strip()


def reasoning_after(ids: Array, tokenizer: Tokenizer, template_options: Mapping[str, object]) -> Reasoning | None:
    """None unless the prompt ends in an open thought, or where the template lets the model open one."""
    if "default" not in tokenizer.definition.templates:
        return None
    by_ending = _by_ending(ChatSplitter.kept(tokenizer, template_options).traits)
    if not by_ending:
        return None
    end = tokenizer.decode(ids[-_PROMPT_END:]).rstrip()
    found = next((reasoning for ending, reasoning in by_ending.items() if end.endswith(ending)), None)
    # Any model may be given a template with a place for reasoning. One that opens its own thoughts has a token for it.
    if found and found.is_optional and tokenizer.definition.added_ids.keys().isdisjoint(TAG.findall(found.opener)):
        return None
    return found


@functools.lru_cache(maxsize=16)
def _by_ending(traits: Traits) -> dict[str, Reasoning]:
    """Each end of a prompt that reasoning can follow."""
    probes = Probes(traits)
    if probes.thought is None:
        return {}
    leads = (link.text for link in probes.links if (link.source, link.target) == (START, CONTENT))
    reasoning = Reasoning(probes.thought[0].rstrip(), probes.thought[1].lstrip(), next(filter(TAG.search, leads), ""))
    by_ending = {reasoning.opener.strip(): reasoning._replace(opener="")}
    if _is_switched_off(traits):
        return by_ending
    asked = [say("user", "Hi")]
    for messages in (asked, [*asked, sample_call(), sample_result("ok")]):
        prompt = traits.attempt(messages, prompt=True, tools=SAMPLE_TOOLS).rstrip()
        tags = list(TAG.finditer(prompt))
        if tags and reasoning.closer.strip() not in (header := prompt[tags[-1].start() :]):
            by_ending.setdefault(header, reasoning)
    return by_ending


def _is_switched_off(traits: Traits) -> bool:
    """Some templates show this only in the system message."""
    if "enable_thinking" not in traits.template.variables:
        return False
    given, off, on = (
        traits.render([say("user", "Hi")], {**traits.options, **switch}, prompt=True)
        for switch in ({}, {"enable_thinking": False}, {"enable_thinking": True})
    )
    return given == off != on
