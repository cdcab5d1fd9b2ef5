"""Works out a `ChatFormat` from what a template puts between the messages of a few short chats.

It compares those gaps in units: an added token, a tag such as `[INST]`, or a word. A guess may be
wrong, so `template.verify` checks the result.
"""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any, TypeVar

from safeops.fsm.chat import probes
from safeops.fsm.chat.formats import ASSISTANT, STANDARD_ROLES, ChatFormat
from safeops.fsm.chat.probes import ANSWER, CHAT, FOLLOW_UP, LAST_ANSWER, QUESTION, Template

T = TypeVar("T")
_TAG = r"<+[^<>\s]+>+|\[[^\[\]\s]+\]"
# Llama 3.1 has these in chats with its built-in tools, which no probe shows.
LLAMA_START, LLAMA_CALL_END, LLAMA_TOOL = "<|start_header_id|>", "<|eom_id|>", "ipython"


def between(text: str, before: str | None, after: str | None = None) -> str:
    """None stands for the text's start or end. It is empty if either is missing."""
    if before is not None:
        text = text.partition(before)[2]
    return text if after is None else text.partition(after)[0] * (after in text)


def common(a: Sequence[T], b: Sequence[T]) -> list[T]:
    return [x for x, _ in takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False))]


def infer_format(tokenizer: Any) -> ChatFormat | None:
    return _Inference(Template(tokenizer)).run()


class _Inference:
    def __init__(self, template: Template) -> None:
        self.template = template
        added = sorted((x for x in template.added if x.strip()), key=len, reverse=True)
        self._added = re.compile(f"({'|'.join(map(re.escape, added)) or '(?!)'})")
        self.shared: str | None = None  # the start marker, if all roles have the same
        self.starts: list[str] = []
        self.ends: list[str] = []
        self.header_ends: list[str] = []
        self.roles: dict[str, str] = {}
        self.resume: list[str] = []
        self.spoken: list[str] = []
        self.interim: list[str] = []
        self.tokens_after_header, self.ends_at_name, self.ends_at_newline = 0, False, False
        self.answer_header = ""  # its last unit

    def units(self, text: str) -> list[str]:
        found: list[str] = []
        for n, part in enumerate(self._added.split(text)):
            found += [part] if n % 2 else re.findall(rf"{_TAG}|(?:(?!{_TAG})\S)+", part)
        return found

    def tags(self, text: str) -> list[str]:
        return [x for x in self.units(text) if self.is_tag(x)]

    def is_tag(self, unit: str) -> bool:
        return unit in self.template.added or re.fullmatch(_TAG, unit) is not None

    def run(self) -> ChatFormat | None:
        if not self._learn_turns():
            return None
        self._learn_system()
        self._learn_thinking()
        self._learn_tools()
        if self.shared == LLAMA_START:
            self.ends += [LLAMA_CALL_END] * (LLAMA_CALL_END in self.template.added)
            self.roles[LLAMA_TOOL] = "tool"
        if self.shared is None and not self.ends_at_newline:
            self.header_ends = self.starts

        def given(markers: list[str]) -> tuple[str, ...] | None:
            return tuple(dict.fromkeys(markers)) or None

        return ChatFormat(
            given(self.starts) or (),
            given([x for x in self.ends if x not in self.starts + self.resume]),
            given(self.header_ends),
            self.tokens_after_header,
            {header: role for header, role in self.roles.items() if header not in STANDARD_ROLES},
            name="inferred",
            resume=given(self.resume),
            spoken=given(self.spoken),
            interim=given(self.interim),
            ends_at_name=self.ends_at_name,
            prefills=self._prefills(),
        )

    def _learn_turns(self) -> bool:
        """The markers of the user and the assistant."""
        template, chat = self.template, self.template.text(CHAT)
        prompt = between(template.text(CHAT[:3], prompt=True), FOLLOW_UP)
        answer_gap, user_gap = between(chat, QUESTION, ANSWER), between(chat, ANSWER, FOLLOW_UP)
        prompt = prompt if template.has_prompt else answer_gap
        before_answer = common(self.units(answer_gap), self.units(prompt))
        before_user = self.units(user_gap)

        # What ends the last answer ends the others too, or else it takes their end's place.
        last = self.units(between(chat, LAST_ANSWER))
        # A template that ignores add_generation_prompt may always add one.
        count = len(common(last if template.has_prompt else last[:1], before_user))
        if count == len(before_user):  # The user's header ends an answer, even the last.
            count = 0
        elif last and not count:
            self.ends, count = self.tags(last[0]), 1
        answer_end, user_header = before_user[:count], before_user[count:]
        self.ends[:0] = answer_end[-1:]
        if user_header[1:] and user_header[0] == template.tokenizer.bos_token not in before_answer:
            user_header = user_header[1:]
        if not user_header or not before_answer:
            return False
        if user_header[1:] and user_header[0] in before_answer and self.is_tag(user_header[0]):
            return self._learn_shared_start(user_header, before_answer, prompt)

        # A user's turn ends with what follows it even when no answer does.
        user_end = common(self.units(between(template.text(CHAT[:3]), FOLLOW_UP)), before_answer)
        if len(user_end) == len(before_answer):
            user_end = user_end[:-1]
        self.ends += [x for x in user_end[-1:] if x not in answer_end[:-1]]
        user = self._marker(user_header, user_gap)
        self.answer_header = self._marker(before_answer[len(user_end) :], answer_gap)
        self._add_start(user, "user")
        if self.answer_header == f"{user[0]}/{user[1:]}":  # as [/INST] closes [INST]
            self.resume.append(self.answer_header)
        else:
            self._add_start(self.answer_header, ASSISTANT)
        self.spoken += [] if answer_end else [user]
        self.ends_at_newline = f"{user}\n" in user_gap and f"{self.answer_header}\n" in prompt
        return True

    def _marker(self, units: list[str], gap: str) -> str:
        """A header's first tag, or all its words, as in "### Response:"."""
        if self.is_tag(units[0]):
            return units[0]
        words = takewhile(lambda x: not self.is_tag(x), units)
        return str(re.findall(r"\s*".join(map(re.escape, words)), gap)[-1])

    def _add_start(self, marker: str, role: str) -> None:
        self.starts.append(marker)
        self.roles[marker] = role

    def _learn_shared_start(self, user: list[str], before_answer: list[str], prompt: str) -> bool:
        """Each header is the same marker and then a word, or a second marker, for the role."""
        self.shared = start = user[0]
        self.starts, answer = [start], before_answer[before_answer.index(start) :]
        if len(answer) < 2:
            return False
        self.ends += [x for x in before_answer[: -len(answer)][-1:] if self.is_tag(x)]
        if self.is_tag(user[1]):
            self.header_ends = [user[1], answer[1]]
        elif user[2:] and self.is_tag(user[2]):
            self.header_ends = [user[2]]
        self.roles = {user[1]: "user", answer[1]: ASSISTANT}
        self.answer_header = next((x for x in answer[1:] if x in self.header_ends), answer[1])
        self.ends_at_name = self.answer_header not in self.header_ends and prompt.endswith(
            answer[1]
        )
        self.ends_at_newline = not self.header_ends
        if self.header_ends:
            pieces = self._after(self.header_ends[0], self.template.render(CHAT[:3]).pieces)
            self.tokens_after_header = len(
                list(takewhile(lambda x: x.isspace() and "\n" in x, pieces))
            )
        return True

    def _learn_role(self, gap: str, role: str) -> None:
        """Where roles share a start marker, from the last header in a gap."""
        assert self.shared is not None
        header = self.units(gap.rpartition(self.shared)[2])[:1] if self.shared in gap else []
        for name in header:
            self.roles.setdefault(re.sub(f"{probes.FUNCTION}.*", "*", name), role)
            if self.is_tag(name) and name not in self.header_ends:
                self.header_ends.append(name)

    def _learn_system(self) -> None:
        text = self.template.text(probes.WITH_SYSTEM)
        gap = between(text, None, probes.RULES)
        if self.shared is not None:
            return self._learn_role(gap, "system")
        plain = between(self.template.text(CHAT), ANSWER, FOLLOW_UP)
        tags = [
            x for x in self.tags(gap) if x not in plain and x != self.template.tokenizer.bos_token
        ]
        if tags and not any(x in gap for x in self.starts):
            self._add_start(tags[-1], "system")
        return None

    def _learn_thinking(self) -> None:
        """A thought may be a message of its own, after which the model starts the next itself."""
        text = self.template.text(probes.WITH_THINKING)
        gap = between(text, probes.THOUGHT, LAST_ANSWER)
        self.spoken += [x for x in self.starts if x in gap]
        if any(x in gap for x in self.ends):
            opening = between(text, QUESTION, probes.THOUGHT).partition(self.answer_header)[2]
            self.interim += [opening.strip()] * bool(opening.strip())

    def _learn_tools(self) -> None:
        if (chat := self.template.tool_chat()) is None:
            return
        text = self.template.text(chat)
        call = probes.ARGUMENT if probes.ARGUMENT in text else QUESTION
        gap = between(text, call, probes.RESULT)
        last = probes.LAST_RESULT if probes.LAST_RESULT in text else probes.RESULT
        call_end = self.units(between(self.template.text(chat[:2]), call))
        if self.shared is not None and self.shared in gap.removeprefix(
            self._before_call(text, call)
        ):
            self._learn_role(gap, "tool")
            before = gap.rpartition(self.shared)[0].removeprefix(self._before_call(text, call))
            self.ends += [] if any(x in before for x in self.ends) else self.tags(before)[-1:]
            return

        # The results' marker follows the call. A template may add it even before they come.
        units = self.units(gap)
        after_call = units[len(common(units, call_end)) :]
        for unit in call_end[-1:]:
            is_repeated = unit in self.tags(between(text, probes.RESULT, last))
            if is_repeated or not (self.ends or unit.startswith("</")):
                after_call = [unit]
        if (
            start := next((x for x in after_call if self.is_tag(x) and x not in self.ends), None)
        ) is None:
            return
        if start not in self.starts:
            self._add_start(start, "tool")
            self.header_ends += [] if self.ends_at_newline and f"{start}\n" in gap else [start]
        if not any(x in self.ends for x in self.units(gap.rpartition(start)[0])[-1:]):
            self.spoken.append(start)
        closing = self.tags(between(text, last, LAST_ANSWER))
        if not any(x in self.starts for x in closing):
            prompt = self.tags(between(self.template.text(chat[:-2], prompt=True), last))
            self.resume += (common(closing, prompt) or closing)[-1:]

    def _before_call(self, text: str, call: str) -> str:
        """If a template drops a call, the gap before its result holds the assistant's header."""
        prompt = between(self.template.text(CHAT[:1], prompt=True), QUESTION)
        return "".join(common(between(text, QUESTION), prompt)) if call == QUESTION else ""

    def _after(self, marker: str, pieces: list[str]) -> list[str]:
        """The tokens after the one in which `marker` last ends."""
        end = "".join(pieces).rfind(marker) + len(marker)
        while end > 0:
            end, pieces = end - len(pieces[0]), pieces[1:]
        return pieces

    def _prefills(self) -> tuple[tuple[str, ...], ...]:
        """What a model writes in any of the template's modes is no prefill."""
        found = set()
        for mode in probes.MODES:
            if self.template.text(CHAT[:3], prompt=True, **mode):
                pieces = self.template.render(CHAT[:3], prompt=True, **mode).pieces
                pieces = self._after(FOLLOW_UP, pieces)
                if self.ends_at_newline and not self.ends_at_name:
                    header = "".join(pieces).partition(self.answer_header)
                    marker = header[1] + "".join(header[2].partition("\n")[:2])
                else:
                    marker = self.answer_header
                if marker and marker in "".join(pieces):
                    found.add(tuple(self._after(marker, pieces)[self.tokens_after_header :]))
        shortest = (x for x in found if not any(x[:n] in found for n in range(len(x))))
        return tuple(sorted(x for x in shortest if x and all(x)))
