"""A table's cells to a row: a text, or a chat in the form that a server gives to its template."""

import ast
import json
import re
from collections.abc import Iterable
from typing import Any

from quantplan.errors import QuantplanError, some

Message = dict[str, Any]  # its content is a string, or a list of {"type": "text", "text": ...}
Cells = dict[str, Any]  # by the column's name in lower case

CHAT_COLUMNS = ("messages", "conversations")  # these never hold plain text
COLUMNS = (*CHAT_COLUMNS, "text", "content")  # in order of preference
SPARE_COLUMNS = ("conversation", "chat")  # beside one of the above, these may be only labels
CHAT_EXTRAS = ("system", "tools")
ROLES = ("system", "developer", "user", "assistant", "tool")
ROLE_ALIASES = {"human": "user", "gpt": "assistant", "model": "assistant"}
TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking")
OBJECTS = re.compile(r"\s*\[\s*\{")
MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")


class Chat(list[Message]):
    """Messages, the tools that were offered with them, and their place in the data."""

    __slots__ = ("tools", "where")

    def __init__(
        self, messages: Iterable[Message], tools: list[Any] | None = None, where: str = "A chat"
    ) -> None:
        super().__init__(messages)
        self.tools, self.where = tools, where


Row = str | Chat  # a blank row is ""


def has_column(names: Iterable[str], column: str | None) -> bool:
    return not set(map(_plain, names)).isdisjoint(_wanted(column))


def find_columns(names: list[str], column: str | None, where: str) -> dict[str, str]:
    """The columns to read, from their names in lower case to those that the table uses."""
    if not has_column(names, column):
        raise QuantplanError(
            f"{where} has no column {column or ' or '.join(COLUMNS)}; it has "
            f"{some((repr(name[:30]) for name in names), 8) or 'none'}. "
            "Name one in calibration.column or evaluation.column."
        )
    found: dict[str, str] = {}
    for name in names:
        if (plain := _plain(name)) in found:
            raise QuantplanError(f"{where} has more than one column {name!r}. Rename the others.")
        if plain in _wanted(column) or plain in CHAT_EXTRAS:
            found[plain] = name
    return found


def to_row(cells: Cells, column: str | None, where: str) -> tuple[str | None, Row]:
    """The first wanted cell that holds anything, and the name of its column."""
    for name in _wanted(column):
        if _blank(value := cells.get(name)):
            continue
        try:
            if isinstance(value, str):
                value = _decoded(value) if name in CHAT_COLUMNS else _chat_or_text(value)
            spare = not column and name in SPARE_COLUMNS and not isinstance(value, list)
            if _blank(value) or (spare and not cells.keys().isdisjoint(COLUMNS)):
                continue
            if isinstance(value, str) and name not in CHAT_COLUMNS:
                return name, value
            return name, _chat(value, cells, where)
        except QuantplanError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError):
            raise QuantplanError(
                f"{where}: {name} is {str(cells[name])[:40]!r}. Give text, or for a chat a JSON "
                'list such as [{"role": "user", "content": "..."}].'
            ) from None
    return None, ""


def unpadded(value: Any) -> Any:
    """Arrow gives each object the fields of all, as nulls, which a template would print."""
    if isinstance(value, list):
        return list(map(unpadded, value))
    if isinstance(value, dict):
        # A message keeps its null content, or it would look like one that names its text otherwise.
        kept = ("content", "value") if "role" in value or "from" in value else ()
        return {k: unpadded(v) for k, v in value.items() if v is not None or k in kept}
    return value


def _plain(name: str) -> str:
    return name.strip().casefold()


def _wanted(column: str | None) -> tuple[str, ...]:
    return (_plain(column),) if column else COLUMNS + SPARE_COLUMNS


def _blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == [] or value != value  # pandas has NaN for an empty cell


def _decoded(value: Any) -> Any:
    """What a string holds as JSON, or as the Python literal that pandas writes in its place."""
    if not isinstance(value, str):
        return value
    try:
        try:
            return json.loads(value)
        except ValueError:
            return ast.literal_eval(value.strip())
    except (SyntaxError, RecursionError, MemoryError, TypeError) as error:
        raise ValueError(value) from error


def _chat_or_text(text: str) -> Any:
    if not OBJECTS.match(text):
        return text
    try:
        items = _decoded(text)
    except ValueError:
        if MESSAGES.match(text) and text.count("role") > 1:  # a chat that was cut short
            raise
        return text
    keys = [
        {_plain(str(key)) for key in item} if isinstance(item, dict) else set() for item in items
    ]
    pairs = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
    is_chat = any(pair <= keys[0] for pair in pairs) and all(k & {"role", "from"} for k in keys)
    return items if is_chat else text


def _chat(value: Any, cells: Cells, where: str) -> Chat:
    messages = [_message(message, where) for message in value]
    system = cells.get("system")
    if not _blank(system) and messages[0]["role"] not in ("system", "developer"):
        if not isinstance(system, str | list):
            raise QuantplanError(f"{where}: system is {str(system)[:40]!r}. Give it as text.")
        messages.insert(0, {"role": "system", "content": _content(system, where)})
    return Chat(messages, _tools(cells.get("tools"), where), where)


def _message(message: Message, where: str) -> Message:
    given = {_plain(name): value for name, value in message.items()}
    if not given.keys() & {"content", "value", "tool_calls"}:
        raise KeyError("content")
    # Templates act on a field's presence, so a null one is left out.
    fields = {name: value for name, value in given.items() if value is not None}
    role = _plain(fields.pop("from", None) or fields["role"])
    role = ROLE_ALIASES.get(role, role)
    # Many templates pass over a role that they do not know, and its text would be lost.
    if role not in ROLES:
        raise QuantplanError(f"{where} has the role {role[:30]!r}. Use {', '.join(ROLES)}.")
    content = fields.get("content", fields.pop("value", []))
    if role == "tool" and not isinstance(content, str) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False)  # a server is sent a result as text
    if calls := _decoded(fields.pop("tool_calls", None) or None):
        fields["tool_calls"] = [_call(call, where) for call in calls]
    return fields | {"role": role, "content": _content(content, where)}


def _are_parts(content: Any) -> bool:
    kinds = (*TEXT_PARTS, "image", "image_url", "audio", "input_audio", "video")
    return isinstance(content, list) and all(
        isinstance(part, dict) and part.get("type") in kinds for part in content
    )


def _content(content: Any, where: str) -> str | list[dict[str, str]]:
    if isinstance(content, str):
        return content
    if isinstance(content, int | float):  # an answer such as 42, which a tool saved as a number
        return json.dumps(content)
    parts = []
    for part in content if isinstance(content, list) else [content]:
        if not isinstance(part, str):
            kind = part.get("type") or ("text" if "text" in part else next(iter(part), "empty"))
            if kind not in TEXT_PARTS:
                raise QuantplanError(
                    f"{where} has a content part of type {str(kind)[:30]!r}, and only text can be "
                    "read. Remove that part, or the row."
                )
            part = part[kind if kind in part else "text"]
        if not isinstance(part, str):
            raise TypeError(part)
        parts.append({"type": "text", "text": part})
    return parts


def _call(call: Any, where: str) -> dict[str, Any]:
    """OpenAI's form holds the arguments as JSON in a string, and templates expect the object."""
    call = _decoded(call)
    function = call.get("function") or call
    try:
        function = function | {"arguments": _decoded(function.get("arguments") or {})}
    except ValueError:
        raise QuantplanError(
            f"{where}: a tool call has the arguments {function['arguments'][:40]!r}, which are "
            "not JSON. Correct or remove the row."
        ) from None
    return call | {"function": function} if call.get("function") else function


def _tools(value: Any, where: str) -> list[Any] | None:
    try:
        tools = None if _blank(value) else _decoded(value)
        tools = [tools] if isinstance(tools, dict) else list(map(_decoded, tools or []))
        if not all(isinstance(tool, dict) for tool in tools):
            raise TypeError(tools)
    except (ValueError, TypeError):
        raise QuantplanError(
            f"{where}: tools is {str(value)[:40]!r}. Give a JSON list of the tools' schemas."
        ) from None
    return _schema(tools) or None


def _schema(value: Any) -> Any:
    """Without the nulls that a table pads objects with. A schema means one only as a value."""
    if isinstance(value, list):
        return list(map(_schema, value))
    if isinstance(value, dict):
        return {
            k: v if k in ("default", "const") else _schema(v)
            for k, v in value.items()
            if v is not None or k in ("default", "const")
        }
    return value
