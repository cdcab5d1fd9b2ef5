"""Puts messages into the form that a template takes. Given another, many render it wrongly."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from safeops.fsm.chat.probes import Message


def check_messages(messages: Any) -> None:
    for message in messages:
        if not isinstance(message, Mapping) or "role" not in message:
            raise ValueError(f"each message must be a dict with a role, got {message!r:.80}.")


def as_written(x: Any) -> Any:
    """Undo what a table does to nested data: it gives each dict every key that any has, as None."""
    if isinstance(x, Mapping):
        return {key: as_written(value) for key, value in x.items() if value is not None}
    if isinstance(x, (np.ndarray, np.generic)):
        return as_written(x.tolist())
    return list(map(as_written, x)) if isinstance(x, (list, tuple)) else x


def with_content(message: Mapping[str, Any], *, in_parts: bool) -> Message:
    """Its text as one string, or as one part. A tool's result may also be any other data."""
    content = message.get("content")
    if isinstance(content, (list, tuple)):
        texts = [x if isinstance(x, str) else _text_of(x) for x in content]
        if message["role"] == "tool" and not (content and all(map(_text_of, content))):
            return dict(message)
        if None in texts:
            raise ValueError(
                f"a message's parts must be text, got {content[texts.index(None)]!r:.80}."
            )
        content = "".join(map(str, texts))
    if not isinstance(content, str):
        return dict(message)
    return {**message, "content": [{"type": "text", "text": content}] if in_parts else content}


def _text_of(part: Any) -> str | None:
    is_text = isinstance(part, Mapping) and part.get("type") == "text"
    return part.get("text") if is_text else None


def with_calls(message: Message, model: Message | None) -> Message:
    """`model` is a message whose call the template renders. Its content is "" or None."""
    if not (calls := message.get("tool_calls")):
        return {"content": ""} | {key: x for key, x in message.items() if key != "tool_calls"}
    if not isinstance(calls, list) or not all(isinstance(x, dict) for x in calls):
        raise ValueError(f"tool_calls must be a list of dicts, got {calls!r:.80}.")
    if model is None:
        return {"content": ""} | message
    as_json = isinstance(model["tool_calls"][0]["function"]["arguments"], str)

    def converted(call: Message) -> Message:
        if "function" in call:
            return call | {"function": converted(call["function"])}
        arguments = call.get("arguments") or {}  # A table keeps an empty dict as None.
        if isinstance(arguments, str) != as_json:
            arguments = json.dumps(arguments, ensure_ascii=False) if as_json else loaded(arguments)
        return call | {"arguments": arguments}

    content = message.get("content") or model["content"]
    return message | {"content": content, "tool_calls": list(map(converted, calls))}


def loaded(x: Any) -> Any:
    """A dataset may keep nested data as JSON."""
    try:
        return json.loads(x) if isinstance(x, str) else x
    except ValueError as error:
        raise ValueError(f"{x!r:.80} is not JSON: {error}.") from None
