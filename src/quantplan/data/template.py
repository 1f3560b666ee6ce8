"""A chat as text, by the model's own template and in the form of content that it expects."""

import json
import re
from datetime import datetime
from typing import Any

from jinja2 import TemplateError

from quantplan.data.rows import Chat, Message
from quantplan.errors import QuantplanError

# Some templates print today's date, which would give other tokens every day.
TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
TEMPLATE_DATE = datetime(2025, 1, 1)
FAILURES = (TemplateError, TypeError, ValueError, LookupError, AttributeError)
MARK = "Zq7probe"
PRINTED_PART = re.compile(rf"""text['"]: ?['"]{MARK}""")
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {}}}
Tools = list[Any] | None


class Template:
    """Templates want a message's content as a string, or as a list of parts, or take both.

    None says which, and many treat roles differently, so each role is tried with both forms.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._forms: dict[tuple[str, bool], list[type]] = {}

    def render(self, chat: Chat) -> str:
        if not self.tokenizer.chat_template:
            raise QuantplanError(
                f"{chat.where} is a chat, but the model has no chat template. Give a text column, "
                "or add chat_template.jinja to the model's folder."
            )
        messages = [self._shaped(message, chat.tools) for message in chat]
        try:
            try:
                return self._apply(messages, chat.tools)
            except TypeError:  # some templates join a call's arguments to a string
                return self._apply(list(map(_encode_arguments, messages)), chat.tools)
        except FAILURES as error:
            raise QuantplanError(
                f"{chat.where} does not suit the model's chat template: {str(error)[:200]}. "
                "Correct or remove it."
            ) from None

    def _apply(self, messages: list[Message], tools: Tools) -> str:
        template = TODAY.sub(
            lambda call: repr(TEMPLATE_DATE.strftime(call[2])),
            self.tokenizer.get_chat_template(tools=tools),
        )
        return self.tokenizer.apply_chat_template(
            messages, tools=tools, chat_template=template, tokenize=False
        )

    def _shaped(self, message: Message, tools: Tools) -> Message:
        content, forms = message["content"], self._accepted(message["role"], tools)
        if isinstance(content, str):
            content = content if str in forms else _parts(content)
        elif list not in forms or (not content and str in forms):
            content = "\n".join(part["text"] for part in content)  # as vLLM joins them
        return message | {"content": content}

    def _accepted(self, role: str, tools: Tools) -> list[type]:
        if (key := (role, bool(tools))) not in self._forms:
            forms: list[tuple[type, object]] = [(str, MARK), (list, _parts(MARK))]
            shown = [form for form, content in forms if self._shows(role, content, tools)]
            # A role that the trial cannot reach is given what the user's turns are.
            self._forms[key] = shown or ([str] if role == "user" else self._accepted("user", tools))
        return self._forms[key]

    def _shows(self, role: str, content: object, tools: Tools) -> bool:
        """Whether the template writes out the text of this content, and not its structure."""
        message = {"role": role, "content": content}
        trial = [message]
        if role != "user":
            user = self._shaped({"role": "user", "content": "a"}, tools)
            trial = [user, message] if role == "assistant" else [message, user]
        if role == "tool":
            call = self._shaped({"role": "assistant", "content": "", "tool_calls": [CALL]}, tools)
            trial = [user, call, message | {"tool_call_id": CALL["id"], "name": "f"}]
        try:
            text = self._apply(trial, tools)
        except FAILURES:
            return False
        return MARK in text and not PRINTED_PART.search(text)


def _parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def _encode_arguments(message: Message) -> Message:
    def encoded(call: dict[str, Any]) -> dict[str, Any]:
        if call.get("function"):
            return call | {"function": encoded(call["function"])}
        return call | {"arguments": json.dumps(call["arguments"], ensure_ascii=False)}

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(encoded, calls))} if calls else message
