"""A reply's text, sorted into reasoning, content and tool calls as it arrives."""

from collections.abc import Callable
from enum import Enum, auto

from intentkv_jax.api.reply import Delta, ToolCall
from intentkv_jax.chat.calls import ends_in_string, parse_call
from intentkv_jax.chat.scanner import Scanner
from intentkv_jax.chat.tags import CALL, END_CALL, END_THINK, THINK


class Thinking(Enum):
    """Where the prompt leaves the think block."""

    OFF = auto()
    ALLOWED = auto()
    OPEN = auto()


class Splitter:
    """Drops only the line breaks that a template writes around tags, so a reply renders back as written.

    Each state is a method that takes text, and returns what it leaves for the next state.
    """

    def __init__(self, thinking: Thinking, *, read_calls: bool, single_call: bool) -> None:
        self.called = False
        self.done = False
        """The one allowed call has closed, and any further text is dropped."""
        self.single_call = single_call
        self._call_openers = (CALL, "\n" + CALL) if read_calls else ()
        self._content = self._reasoning = ""
        self._calls: tuple[ToolCall, ...] = ()
        self._held: list[str] = []
        self._checked = 0  # How many held pieces `_in_string` accounts for.
        self._in_string = False
        self._after_call = False
        self._state: Callable[[str], str]
        if thinking is Thinking.OPEN:
            self._open_reasoning()
        elif thinking is Thinking.ALLOWED:
            self._enter(self._at_start, THINK)
        else:
            self._open_content()

    def feed(self, text: str, *, last: bool = False) -> Delta:
        while text and not self.done:
            text = self._state(text)
        if last:
            self._flush()
        delta = Delta(self._content, self._reasoning, self._calls)
        self._content, self._reasoning, self._calls = "", "", ()
        return delta

    def _enter(self, state: Callable[[str], str], *targets: str) -> None:
        self._state, self._scanner = state, Scanner(targets)

    def _open_reasoning(self) -> None:
        self._enter(self._before_reasoning, END_THINK)

    def _open_content(self) -> None:
        self._enter(self._in_content, *self._call_openers)

    def _release(self) -> str:
        text = "".join(self._held)
        self._held.clear()
        return text

    def _at_start(self, text: str) -> str:
        before, tag, rest = self._scanner.feed(text)
        self._held.append(before)
        if before.strip():
            rest = self._release() + tag + rest + self._scanner.flush()
            self._open_content()
        elif tag:
            self._held.clear()
            self._open_reasoning()
        return rest

    def _before_reasoning(self, text: str) -> str:
        if text := text.lstrip("\n"):
            self._state = self._in_reasoning
        return text

    def _in_reasoning(self, text: str) -> str:
        before, tag, rest = self._scanner.feed(text)
        if words := before.rstrip("\n"):
            self._reasoning += self._release() + words
        self._held.append(before[len(words) :])
        if tag:
            self._held.clear()
            self._enter(self._after_reasoning)
        return rest

    def _after_reasoning(self, text: str) -> str:
        if text := text.lstrip("\n"):
            self._open_content()
        return text

    def _in_content(self, text: str) -> str:
        before, tag, rest = self._scanner.feed(text)
        if self._after_call and not before.strip():
            self._held.append(before)
        else:
            self._content += self._release() + before
            self._after_call = False
        if tag:
            self._held = [self._release() + tag]
            self._checked = 1
            self._in_string = False
            self._enter(self._in_call, END_CALL)
        return rest

    def _in_call(self, text: str) -> str:
        before, tag, rest = self._scanner.feed(text)
        self._held.append(before + tag)
        if not tag:
            return rest
        # An argument may quote the closing tag.
        self._in_string = ends_in_string("".join(self._held[self._checked :]), self._in_string)
        self._checked = len(self._held)
        if self._in_string:
            return rest
        block = self._release()
        call = parse_call(block.partition(CALL)[2].removesuffix(END_CALL))
        if call:
            self._calls += (call,)
            self.called, self.done = True, self.single_call
        else:
            self._content += block
        self._after_call = call is not None
        self._open_content()
        return rest

    def _flush(self) -> None:
        text = self._release() + self._scanner.flush()
        if self._state == self._in_reasoning:
            self._reasoning += text.rstrip("\n")
        elif text.strip() or not self._after_call:
            self._content += text
