"""Seeded tool sessions, in which late calls need ids that appear only in an early tool result."""

import json
import random
import string
from dataclasses import dataclass
from typing import Any

from intentkv_jax.api.session import Message, Session


@dataclass(frozen=True)
class _Domain:
    place: str
    thing: str
    subjects: tuple[str, ...]
    states: tuple[str, ...]


_DOMAINS = (
    _Domain(
        "a shop",
        "order",
        ("lamp", "kettle", "backpack", "keyboard", "blanket", "bicycle", "camera", "jacket"),
        ("packed", "shipped", "delayed", "delivered"),
    ),
    _Domain(
        "a travel agency",
        "booking",
        ("ferry", "hotel", "flight", "train", "cabin", "museum", "car", "cruise"),
        ("confirmed", "pending", "waitlisted", "paid"),
    ),
    _Domain(
        "a help desk",
        "ticket",
        ("printer", "password", "laptop", "network", "calendar", "monitor", "badge", "backup"),
        ("open", "assigned", "blocked", "solved"),
    ),
    _Domain(
        "a bank",
        "payment",
        ("rent", "insurance", "gym", "electricity", "tuition", "phone", "water", "parking"),
        ("scheduled", "cleared", "held", "returned"),
    ),
)
_ADJECTIVES = ("first", "second", "old", "new", "spare", "shared")
_PEOPLE = ("Ada", "Bilal", "Chen", "Dara", "Emeka", "Freya", "Goran", "Hana", "Ines", "Jonas", "Kiri", "Luis")
_CITIES = ("Lisbon", "Osaka", "Denver", "Nairobi", "Tallinn", "Lima", "Perth", "Leeds", "Pune", "Quebec")
_EVENTS = ("created", "reviewed", "moved", "checked", "approved", "amended", "copied", "flagged")
_ID_ALPHABETS = (string.digits, string.digits + "abcdef", string.digits + string.ascii_uppercase)
_LOOK_UPS = ("What is the status of my {}?", "Please check my {}.", "Any news on my {}?")
_CANCELS = ("Cancel my {}, please.", "I no longer need my {}.")


def generate_session(seed: int, *, questions: int = 6, records: int = 6, events: int = 4) -> Session:
    """A search that lists `records` ids, then `questions` follow-ups that each need one of them.

    Each follow-up is a user message, a call, a result with `events` rows of filler, and an answer. No record
    is asked about twice until all have been.
    """
    rng = random.Random(seed)
    domain = rng.choice(_DOMAINS)
    thing, person = domain.thing, rng.choice(_PEOPLE)
    qualified = [f"{adjective} {subject}" for adjective in _ADJECTIVES for subject in domain.subjects]
    if not 1 <= records <= len(qualified) or questions < 0 or events < 0:
        raise ValueError(f"records must be from 1 to {len(qualified)}, and questions and events at least 0.")
    subjects = rng.sample(domain.subjects if records <= len(domain.subjects) else qualified, records)
    alphabet, length = rng.choice(_ID_ALPHABETS), rng.randint(5, 8)
    ids = {subject: f"{thing[0].upper()}-{''.join(rng.choices(alphabet, k=length))}" for subject in subjects}

    system = f"You work for {domain.place}. Use the tools to look up and cancel {thing}s. Never guess an id."
    messages: list[Message] = [{"role": "system", "content": system}]

    def exchange(question: str, tool: str, arguments: dict[str, str], result: Any, answer: str) -> None:
        call_id = f"call_{len(messages)}"
        call = {
            "id": call_id,
            "type": "function",
            "function": {"name": tool, "arguments": json.dumps(arguments)},
        }
        messages.extend(
            [
                {"role": "user", "content": question},
                {"role": "assistant", "content": None, "tool_calls": [call]},
                {"role": "tool", "tool_call_id": call_id, "content": json.dumps(result)},
                {"role": "assistant", "content": answer},
            ]
        )

    exchange(
        f"Hello, I am {person}. Which {thing}s do I have?",
        f"find_{thing}s",
        {"name": person},
        [{"for": subject, "id": ids[subject]} for subject in subjects],
        f"You have {thing}s for: {', '.join(subjects)}.",
    )
    asked = rng.sample(subjects, records)
    for index in range(questions):
        subject = asked[index % records]
        cancel = rng.random() < 0.3
        state = "cancelled" if cancel else rng.choice(domain.states)
        history = [
            {"day": day, "event": rng.choice(_EVENTS), "by": rng.choice(_PEOPLE), "in": rng.choice(_CITIES)}
            for day in sorted(rng.choices(range(1, 29), k=events))
        ]
        exchange(
            rng.choice(_CANCELS if cancel else _LOOK_UPS).format(f"{subject} {thing}"),
            f"{'cancel' if cancel else 'get'}_{thing}",
            {"id": ids[subject]},
            {"for": subject, "status": state, "history": history},
            f"Your {subject} {thing} is {state}.",
        )

    tools = [
        _tool(f"find_{thing}s", f"List a customer's {thing}s.", "name"),
        _tool(f"get_{thing}", f"Show one {thing}.", "id"),
        _tool(f"cancel_{thing}", f"Cancel one {thing}.", "id"),
    ]
    return Session(f"generated-{seed}", tools, messages)


def _tool(name: str, description: str, argument: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}, "required": [argument]}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }
