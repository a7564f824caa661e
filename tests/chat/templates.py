"""Small templates with the habits of real families, on tokenizers that need no files."""

from tokenizers import AddedToken

from benchmarks.byte_tokenizer import byte_tokenizer
from tests.chat.helpers import LLAMA_3, llama_tokenizer

_TOOL_TURN = "<|im_start|>user\n<tool_response>\n{{ m.content }}\n</tool_response><|im_end|>\n"
_TOOL_LIST = "{% if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}"

# As Qwen3: reasoning from its field, and arguments as they are given.
JSON_CALLS = (
    _TOOL_LIST + "{% for m in messages %}{% if m.role == 'tool' %}" + _TOOL_TURN + "{% else %}"
    "<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}{{ '\\n' if m.content or not loop.first }}{% set a = c.function.arguments %}"
    '<tool_call>\n{"name": "{{ c.function.name }}", "arguments": {{ a if a is string else a | tojson }}}\n</tool_call>'
    "{% endfor %}<|im_end|>\n{% endif %}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# As Qwen3.5: XML calls, and no system message but the first, nor a history without a user.
XML_CALLS = (
    "{% if 'user' not in messages | map(attribute='role') %}{{ raise_exception('Who asks?') }}{% endif %}"
    + _TOOL_LIST
    + "{% for m in messages %}{% if m.role == 'system' and not loop.first %}{{ raise_exception('Too late.') }}"
    "{% elif m.role == 'tool' %}" + _TOOL_TURN + "{% else %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content.split('</think>')[-1] if m.role == 'assistant' else m.content }}"
    "{% for c in m.tool_calls %}{{ '\\n' if not loop.first else '\\n\\n' if m.content }}"
    "<tool_call>\n<function={{ c.function.name }}>\n{% for key, a in c.function.arguments.items() %}"
    "<parameter={{ key }}>\n{{ a if a is string else a | tojson }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
    "{% endfor %}<|im_end|>\n{% endif %}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# As Llama 3.1: one bare call a turn, and the tools inside the first message, which is taken to be the user's.
BARE_CALLS = (
    "{% macro head(role) %}<|start_header_id|>{{ role }}<|end_header_id|>\n\n{% endmacro %}{{ bos_token }}"
    "{% set first = 1 if messages[0].role == 'system' else 0 %}{% for m in messages %}"
    "{% if tools and loop.index0 == first %}{{ head('user') }}{{ tools | tojson }} {{ m.content }}"
    "{% elif m.tool_calls %}{% if m.tool_calls[1] %}{{ raise_exception('One call.') }}{% endif %}"
    "{% set f = m.tool_calls[0].function %}{{ head('assistant') }}"
    "{{ {'name': f.name, 'parameters': f.arguments} | tojson }}"
    "{% else %}{{ head('ipython' if m.role == 'tool' else m.role) }}{{ m.content }}{% endif %}<|eot_id|>"
    "{% endfor %}{% if add_generation_prompt %}{{ head('assistant') }}{% endif %}"
)

# As DeepSeek-R1: a token for each role, the last system message on top with no header, and thinking always on.
ROLE_TOKENS = (
    "{{ bos_token }}{% for m in (messages | selectattr('role', 'eq', 'system') | list)[-1:] %}{{ m.content }}"
    "{% endfor %}{% for m in messages %}{% if m.role == 'user' %}<\uff5cUser\uff5c>{{ m.content }}"
    "{% elif m.role == 'assistant' %}<\uff5cBot\uff5c>{{ m.content.split('</think>')[-1] }}{{ eos_token }}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<\uff5cBot\uff5c><think>\n{% endif %}"
)

# As Mistral and Gemma: no system role, strict turns, and no header of the reply's own.
ALTERNATING = (
    "{{ bos_token }}{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('Take turns.') }}{% elif m.role == 'user' %}<|start_header_id|>{{ m.content }}<|end_header_id|>"
    "{% else %}{{ m.content }}<|eot_id|>{% endif %}{% endfor %}"
)

# As Llama 3.1 at its launch: the reply's header, whether it is asked for or not.
ALWAYS_OPEN = LLAMA_3.replace("if add_generation_prompt", "if true")


def chatml_tokenizer(template):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def _bare_calls():
    tokenizer = llama_tokenizer(BARE_CALLS)
    tokenizer.add_tokens(["<|python_tag|>", "<|eom_id|>"], special_tokens=True)
    return tokenizer


def _role_tokens():
    tokenizer = llama_tokenizer(ROLE_TOKENS)
    names = "<\uff5cUser\uff5c>", "<\uff5cBot\uff5c>", "<think>", "</think>"
    tokenizer.add_tokens([AddedToken(name, normalized=False) for name in names])
    return tokenizer


TOKENIZERS = {
    "json-calls": lambda: chatml_tokenizer(JSON_CALLS),
    "xml-calls": lambda: chatml_tokenizer(XML_CALLS),
    "bare-calls": _bare_calls,
    "role-tokens": _role_tokens,
    "alternating": lambda: llama_tokenizer(ALTERNATING),
    "always-open": lambda: llama_tokenizer(ALWAYS_OPEN),
}
