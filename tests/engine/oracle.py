"""transformers' model with dense attention under a mask, and the paper's rule written from its equations."""

import numpy as np
import torch
from transformers import AttentionInterface, AutoModelForCausalLM


def rows_held(held, position, page_size=16):
    """[heads, position], from a map of rows or of pages."""
    return np.repeat(held != 0, page_size if held.shape[1] < position else 1, axis=1)[:, :position]


def masked_pass(folder, tokens, maps=None, page_size=16, states=None):
    """Log-probabilities at each position, and the post-RoPE queries and keys as [layers, heads, tokens, dim].

    `maps` gives, from each prune point on, which pages or rows each KV head holds.
    """
    queries, keys = [], []

    def attend(module, q, k, v, *args, scaling, **kwargs):
        queries.append(q[0])
        keys.append(k[0])
        kv_heads, count = k.shape[1], len(tokens)
        seen = torch.ones(kv_heads, count, count, dtype=torch.bool).tril()
        for position, pages in (maps or {}).items():
            rows = rows_held(pages, position, page_size).reshape(-1, kv_heads, 1, position)[len(keys) - 1]
            seen[:, position:, :position] &= torch.tensor(rows)
        k, v, seen = (x.repeat_interleave(q.shape[1] // kv_heads, dim=0) for x in (k[0], v[0], seen))
        weights = (q[0] @ k.mT * scaling).masked_fill(~seen, -torch.inf).softmax(-1)
        return (weights @ v).transpose(0, 1)[None], None

    AttentionInterface.register("masked", attend)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="masked")
    with torch.no_grad():
        output = model(torch.tensor(list(map(int, tokens)))[None], output_hidden_states=True)
    if states is not None:
        kinds = getattr(model.config, "layer_types", None) or ["full_attention"] * len(keys)
        states += [x for x, kind in zip(output.hidden_states, kinds, strict=False) if kind == "full_attention"]
    logprobs = output.logits[0].log_softmax(-1)
    return logprobs.numpy(), torch.stack(queries).numpy(), torch.stack(keys).numpy()


def layer_inputs(folder, tokens, maps=None):
    """[tokens, layers, hidden], scaled to unit mean square."""
    masked_pass(folder, tokens, maps, states=(states := []))
    x = torch.cat(states).transpose(0, 1).numpy()
    return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + 1e-6)


def attention(queries, keys, maps=None, page_size=16):
    """Dense attention weights as [kv heads of all layers, group, queries, keys]."""
    layers, kv_heads, count, dim = keys.shape
    logits = queries.reshape(layers * kv_heads, -1, count, dim) @ keys.reshape(-1, 1, count, dim).mT / np.sqrt(dim)
    seen = np.tile(np.tri(count, dtype=bool), (layers * kv_heads, 1, 1, 1))
    for position, pages in (maps or {}).items():
        seen[:, :, position:, :position] &= rows_held(pages, position, page_size)[:, None, None]
    weights = np.where(seen, np.exp(logits.astype(float)), 0)
    return weights / weights.sum(axis=-1, keepdims=True)


def assert_matches(folder, prompt, reply, maps=None, page_size=16, atol=3e-4):
    want = masked_pass(folder, [*prompt, *reply.token_ids], maps, page_size)[0][len(prompt) - 1 : -1]
    for row, entry in zip(want, reply.logprobs, strict=True):
        ids, values = zip((entry.token_id, entry.logprob), *entry.top, strict=True)
        np.testing.assert_allclose(values, row[list(ids)], atol=atol)


def paper_rule(queries, keys, system_end, inputs, budget, page_size):
    """The logical pages kept at each prune point that evicts. `inputs` are (start, end) pairs."""
    keys = np.repeat(keys, queries.shape[1] // keys.shape[1], axis=1)
    memory, gone, kept = 0, set(), {}
    for start, end in inputs:
        memory = np.exp(-0.5) * memory + queries[:, :, start:end].mean(axis=2)
        memory /= np.linalg.norm(memory, axis=-1, keepdims=True)
        pages = [page for page in range(start // page_size) if page * page_size >= system_end and page not in gone]
        if len(pages) * page_size > budget:
            rows = (np.array(pages)[:, None] * page_size + np.arange(page_size)).reshape(-1)
            weights = np.exp(np.einsum("lhd,lhnd->lhn", memory, keys[:, :, rows]) / np.sqrt(keys.shape[-1]))
            rule = (weights / weights.sum(axis=2, keepdims=True)).sum(axis=(0, 1))
            gone |= {pages[i] for i in np.argsort(-rule.reshape(-1, page_size).max(axis=1))[budget // page_size :]}
            kept[end] = [page for page in range(-(-end // page_size)) if page not in gone]
    return kept
