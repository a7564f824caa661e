"""A whole agent session, recorded or generated."""

from dataclasses import dataclass
from typing import Any

type Message = dict[str, Any]


@dataclass(frozen=True)
class Session:
    id: str
    tools: list[dict[str, Any]]
    messages: list[Message]

    def prompts(self) -> list[list[Message]]:
        """The history before each assistant turn."""
        return [self.messages[:at] for at, message in enumerate(self.messages) if message["role"] == "assistant"]
