"""The chat templates that TRL ships, on small tokenizers that are built for each."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.fsm.chats import build_tokenizer

TRL = find_spec("trl")
FOLDER = Path(TRL.origin).parent / "chat_templates" if TRL else Path("chat_templates")
NAMES = sorted(x.stem for x in FOLDER.glob("*.jinja"))
# What the real tokenizers have as one token, as far as it can be told from a template.
TOKEN = re.compile(
    r"<\|[^<>\s]+?\|?>|<[^<>\s|]+\|>|<｜[^<>\s]+｜>|</?(?:think|tool_call|tool_response)>"
    r"|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|\[gMASK\]|<sop>"
)


@cache
def template_tokenizer(name, spelled_out=False):
    """With `spelled_out`, every marker but the first and last of a text takes several tokens."""
    if TRL is None:
        pytest.skip("needs trl")
    template = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    markers = [] if spelled_out else sorted(set(TOKEN.findall(template)))
    markers += ["<|assistant|>", "<|user|>", "<|system|>", "<|tool|>"] * ("<|' +" in template)
    tokenizer = build_tokenizer(template, ["<bos>", "<eos>", *dict.fromkeys(markers)])
    tokenizer.bos_token, tokenizer.eos_token = "<bos>", "<eos>"
    return tokenizer


def call(city):
    function = {"name": "weather", "arguments": {"city": city}}
    return {"type": "function", "id": f"call{city:_<5}", "function": function}


def result(city, content):
    return {
        "role": "tool",
        "name": "weather",
        "tool_call_id": f"call{city:_<5}",
        "content": content,
    }


def thinks(thought):
    return dict.fromkeys(["reasoning_content", "reasoning", "thinking"], thought)


PLAIN = [
    {"role": "user", "content": "What is 2 + 2?"},
    {"role": "assistant", "content": "It is 4."},
    {"role": "user", "content": "And the user's <b>age</b> [in years]?"},
    {"role": "assistant", "content": "Unknown: [1] <b>no</b>\nassistant data."},
]
CHATS = {
    "plain": PLAIN,
    "system": [{"role": "system", "content": "Be brief."}, *PLAIN],
    "thinking": [*PLAIN[:3], PLAIN[3] | thinks("Let me see.")],
    "tools": [
        PLAIN[0],
        {"role": "assistant", "content": "", "tool_calls": [call("Oslo")], **thinks("Look it up.")},
        result("Oslo", "Snowing"),
        PLAIN[1] | thinks("So it is cold."),
    ],
    "parallel tools": [
        PLAIN[0],
        {"role": "assistant", "content": "", "tool_calls": [call("Oslo"), call("Rome")]},
        result("Oslo", "Snowing"),
        result("Rome", "Sunny"),
        *PLAIN[1:],
    ],
}

# A turn's template, and what is trained of an answer. The markers aren't tokens.
SPELLED_OUT = {
    "Zephyr": ("{{ '<|' + m.role + '|>\n' + m.content + '</s>\n' }}", "{}</s>"),
    "[INST]": (
        "{{ raise_exception('No tools') if m.role == 'tool' else '' }}"
        "{{ '[INST] ' + m.content + ' [/INST]' if m.role != 'assistant'"
        " else ' ' + m.content + '</s>' }}",
        " {}</s>",
    ),
    "Alpaca": (
        "{{ '### Response:\n' + m.content + '</s>' if m.role == 'assistant'"
        " else '### Instruction:\n' + m.content + '\n\n' }}",
        "{}</s>",
    ),
    "tags": ("{{ '<' + m.role + '>\n' + m.content + '</' + m.role + '>\n' }}", "{}</assistant>"),
}
