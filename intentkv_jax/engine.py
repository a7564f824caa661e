"""`Engine`: a model, its cache and its scheduler, behind `Client`'s methods."""

import logging
import os
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from intentkv_jax.balance import balance
from intentkv_jax.cache.prefix import chain
from intentkv_jax.chat import Chat
from intentkv_jax.client import Client, Prompt, as_request
from intentkv_jax.core import Core
from intentkv_jax.device import sizing
from intentkv_jax.device.programs import enable_compile_cache
from intentkv_jax.errors import EngineStoppedError, RequestError, SettingsError
from intentkv_jax.generation import Generation
from intentkv_jax.model import Decoder, find_model, load_decoder, read_config, read_generation_config
from intentkv_jax.model.split import WHOLE
from intentkv_jax.policies import Policy
from intentkv_jax.policies.statistics import AttentionReceived
from intentkv_jax.policy_choice import choose_policy
from intentkv_jax.probe import Probe, Tap
from intentkv_jax.reply import Delta, Reply
from intentkv_jax.request import Request
from intentkv_jax.sampling import Sampling
from intentkv_jax.scheduling.sequence import Sequence
from intentkv_jax.settings import Budget, Settings
from intentkv_jax.stats import Stats
from intentkv_jax.turns import Tokens, find_layout
from intentkv_jax.worker import Worker
from pallas_kernels import Backend

logger = logging.getLogger("intentkv")


class Engine(Client):
    """A reply depends on the request, the model, the policy and the seed: not on the cache or the batch."""

    def __init__(
        self,
        decoder: Decoder,
        chat: Chat,
        settings: Settings,
        *,
        name: str,
        generation_config: Mapping[str, Any] | None = None,
        policy: Policy | None = None,
    ) -> None:
        """`policy` is one of your own, in place of the one that `settings` names."""
        if (devices := decoder.split.devices) != settings.tensor_parallel_size:
            raise SettingsError(f"tensor_parallel_size must be {devices}, for which the decoder was loaded.")
        if settings.compile_cache:
            enable_compile_cache()
        generation_config = generation_config or {}
        backend = Backend.choose(settings.kernels)
        if devices > 1 and backend.interpret and backend.kernels == "mosaic-gpu":
            raise SettingsError("Pallas's GPU interpreter runs on one device only. Choose other kernels.")
        self.name, self.chat, self.config = name, chat, decoder.config
        self.policy = policy or choose_policy(settings, decoder, chat, backend)
        if isinstance(self.policy.statistic, AttentionReceived) and not self.policy.one_kept_set:
            raise SettingsError("A policy that uses AttentionReceived must have, and declare, one_kept_set.")
        self._check_budget(settings.budget, SettingsError)
        self.sampling = Sampling.of_model(generation_config)
        self.limits = limits = sizing.choose_limits(settings, decoder.split, decoder.dtype)
        self.settings = replace(
            settings,
            dtype=decoder.dtype.name,
            kv_memory=limits.pool_pages // devices * limits.page_bytes,
            max_model_len=limits.max_model_len,
            max_sequences=limits.max_sequences,
            max_step_tokens=limits.step_sizes[-1],
        )
        self._eos_ids = frozenset((*generation_config.get("eos_token_id", ()), chat.eos_id))

        core = Core(decoder, min(chat.vocab_size, self.config.vocab_size), self.policy, limits, backend)
        self.kernels = backend.describe(core.runner.cache.pool)
        """The implementation that runs each operation."""
        ends = decoder.replace(layers=())
        self._logits: Callable[..., Array] | None = partial(
            decoder.split.jit(Decoder.logits, (ends.specs, WHOLE)), ends
        )
        self._stats, self._worker = core.stats, Worker(core)
        self.stopped = self._worker.stopped
        """A future that is done once the engine takes no more requests. Its result is the error, if a step failed."""
        self._close = weakref.finalize(self, self._worker.close)

    @classmethod
    def from_pretrained(cls, model: str | os.PathLike[str], **fields: Any) -> Self:
        """Load a hub name or a folder. The keywords are those of `Settings`; `policy` may also be a `Policy`."""
        policy = fields.pop("policy") if isinstance(fields.get("policy"), Policy) else None
        if fields.get("head") is not None:
            fields["head"] = os.fspath(fields["head"])
        settings = Settings(**fields)
        folder = find_model(os.fspath(model))
        config = read_config(
            folder, yarn_factor=settings.yarn_factor, yarn_original_length=settings.yarn_original_length
        )
        sizing.check_context(settings, config)
        sizing.claim_gpu_memory()
        chat, generation_config = Chat.from_folder(folder), read_generation_config(folder)
        decoder = load_decoder(folder, config, sizing.choose_dtype(settings.dtype), settings.tensor_parallel_size)
        if settings.tensor_parallel_size > 1:
            decoder, policy = balance(decoder, settings, partial(cls, chat=chat, name=str(model), policy=policy))
        engine = cls(decoder, chat, settings, name=str(model), generation_config=generation_config, policy=policy)
        engine._announce()
        return engine

    def encode(self, prompt: Prompt, **options: Any) -> Tokens:
        """The token ids that a prompt runs as."""
        request = as_request(prompt, options)
        vocab = self.config.vocab_size
        bad_ids = RequestError(f"Token ids must be a flat list of integers from 0 to {vocab - 1}.", param="token_ids")
        ids = self.chat.encode(request) if request.token_ids is None else request.token_ids
        try:
            ids = np.asarray(ids)
        except ValueError as error:
            raise bad_ids from error
        if not ids.size:
            raise RequestError("The prompt is empty.")
        if ids.ndim != 1 or ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= vocab:
            raise bad_ids
        return ids.astype(np.int32)

    def probe(self, prompt: Prompt, *, hidden_from: int | None = None, **options: Any) -> Future[Probe]:
        """Run a prompt without answering it. Its tokens from `hidden_from` on are computed even if cached."""
        generation = self._prepare(as_request(prompt, {**options, "max_tokens": 1}), None)
        sequence = generation.sequence
        start = sequence.length if hidden_from is None else hidden_from
        if not 0 <= start <= sequence.length:
            raise RequestError(f"hidden_from must be from 0 to {sequence.length}, not {start}.", param="hidden_from")
        sequence.reusable = start
        generation.tap = Tap(start, np.zeros((sequence.length - start, self.config.hidden_size), np.float32))
        self._worker.submit(generation)
        return generation.tap.follow(generation.future)

    def logits(self, hidden: Float[ArrayLike, "tokens hidden"]) -> Float[Array, "tokens vocab"]:
        """Float32 logits for the hidden states of a `Probe`. Each new count of tokens compiles."""
        if self._logits is None:
            raise EngineStoppedError("The engine is closed.")
        return self._logits(hidden)

    def warm_up(self) -> None:
        """Compile every program now. Otherwise each is compiled when it is first needed."""
        self._worker.call(lambda core: core.programs.compile())

    def stats(self) -> Stats:
        return replace(self._stats)

    def close(self) -> None:
        """Fail the requests that are under way, and free the pool and the weights."""
        self._close()
        self._logits = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _announce(self) -> None:
        settings, limits = self.settings, self.limits
        where = f"{limits.devices} x " * (limits.devices > 1) + jax.default_backend()
        logger.info(
            "%s on %s in %s: policy %s, budget %s, %.2f GB of KV, kernels: %s",
            *(self.name, where, settings.dtype, self.policy.name, settings.budget),
            limits.pool_pages * limits.page_bytes / 1e9,
            ", ".join(f"{operation} {path}" for operation, path in self.kernels.items()),
        )
        logger.info("Sampling defaults: %s", self.sampling)
        if self.policy.evicts and self.chat.markers is None:
            logger.warning("The model's chat template marks no assistant turns, so nothing will be evicted.")

    def _start(self, request: Request, on_delta: Callable[[Delta], object] | None = None) -> Future[Reply]:
        generation = self._prepare(request, on_delta)
        self._worker.submit(generation)
        return generation.future

    def _check_budget(self, budget: Budget | None, error: Callable[[str], Exception]) -> None:
        if budget == "auto" and self.policy.evicts and not self.policy.calibrated:
            raise error(f"An automatic budget needs the policy intentkv, not {self.policy.name}.")

    def _prepare(self, request: Request, on_delta: Callable[[Delta], object] | None) -> Generation:
        self._check_budget(request.kv_budget, partial(RequestError, param="kv_budget"))
        prompt, limits = self.encode(request), self.limits
        budget = (request.kv_budget or self.settings.budget) if self.policy.evicts else limits.max_model_len
        salt = () if request.cache_salt is None else (request.cache_salt,)
        sequence = Sequence(
            prompt,
            find_layout(prompt, self.chat.markers),
            root=chain(*(part.encode(errors="surrogatepass") for part in (self.name, repr(self.policy), *salt))),
            budget=budget,
            statistic=self.policy.statistic,
            max_tokens=request.max_tokens,
            limits=limits,
        )
        return Generation(
            engine=self,
            sequence=sequence,
            sampling=self.sampling.for_request(request),
            reader=self.chat.reader(request, prompt),
            grammar=self.chat.grammar(request, prompt, self._eos_ids, self.config.vocab_size),
            eos_ids=frozenset() if request.ignore_eos else self._eos_ids,
            top_logprobs=request.logprobs,
            on_delta=on_delta,
        )
