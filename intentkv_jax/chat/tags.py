"""The markup around reasoning, tool calls and tool results, as Qwen and Hermes models write it."""

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
RESULT, END_RESULT = "<tool_response>", "</tool_response>"

ALL = frozenset({THINK, END_THINK, CALL, END_CALL, RESULT, END_RESULT})
