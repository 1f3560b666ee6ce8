"""A checkpoint's tokenizer, and the special tokens that its model expects."""

import re
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import AutoTokenizer

from quantplan.data.readers import Row
from quantplan.errors import QuantplanError

# Some templates print today's date, which would give other tokens every day.
TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
TEMPLATE_DATE = datetime(2025, 1, 1)
TWO_TURNS = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


class Encoder:
    """`opening` starts every window: the BOS token, or nothing for a model that expects none."""

    def __init__(self, folder: Path, trust_remote_code: bool = False) -> None:
        remedy = "Copy the tokenizer's files from the original model."
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=trust_remote_code
            )
        except Exception as error:  # the tokenizers library raises no narrower type
            cause = str(error).strip().partition("\n")[0][:200]
            raise QuantplanError(
                f"Cannot load a tokenizer from {folder}: {cause} {remedy}"
            ) from None
        if set(self._ids("a")) <= set(self.tokenizer.all_special_ids):
            raise QuantplanError(f"The tokenizer in {folder} has no vocabulary. {remedy}")
        self.opening = self._opening()
        end = self.tokenizer.eos_token_id
        self.separator = self._ids("\n\n") if end in (None, *self.opening) else [end]

    def encode(self, row: Row) -> list[int]:
        """A row's tokens. An opening of its own is taken out, since each window gets one."""
        try:
            ids = self._ids(row if isinstance(row, str) else self._render(row))
        except (TemplateError, TypeError) as error:
            raise QuantplanError(
                f"The row {str(row)[:60]!a} cannot be tokenized: {error}. Correct or remove it."
            ) from None
        return [token for token in ids if token not in self.opening]

    def open_windows(self, bodies: Tensor) -> Tensor:
        """Put the opening before each row of [windows, tokens]."""
        return torch.cat([bodies.new_tensor(self.opening).expand(len(bodies), -1), bodies], dim=1)

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _render(self, messages: list[dict[str, Any]]) -> str:
        if not self.tokenizer.chat_template:
            raise QuantplanError(
                "The data is a chat, but the model has no chat template. Give a text column, "
                "or add chat_template.jinja to the model's folder."
            )
        template = TODAY.sub(
            lambda call: repr(TEMPLATE_DATE.strftime(call[2])), self.tokenizer.get_chat_template()
        )
        return self.tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False)

    def _opening(self) -> list[int]:
        marked = self.tokenizer("a")["input_ids"]
        if added := marked[: marked.index(self._ids("a")[0])]:
            return added
        # Some models leave BOS to their template. One that repeats it only marks turns with it.
        try:
            chat = self._ids(self._render(TWO_TURNS))
        except (QuantplanError, TemplateError, TypeError):
            return []
        bos = self.tokenizer.bos_token_id
        return [bos] if chat[:1] == [bos] and chat.count(bos) == 1 else []
