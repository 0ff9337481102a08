"""Measure how often an output gives the same greedy answers as its original.

KL divergence is a mean over single tokens, and stops telling good quants apart. An answer is lost
at its first different token, so this figure still does. It is reported, and fails no output.
"""

import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import TypeAlias

import numpy as np

from ggufkit.check.behaviour import RUNNER, SampleText, runner_of
from ggufkit.check.findings import Check
from ggufkit.container.model import Model
from ggufkit.container.tensors import is_table_only
from ggufkit.errors import GgufkitError, InputError
from ggufkit.job import Job, progress
from ggufkit.kernels import Array
from ggufkit.llamacpp.tools import ToolFolder
from ggufkit.runner.model import Runner, end_tokens, state_size
from ggufkit.table.model import is_paged
from ggufkit.text.chat import ChatTemplate
from ggufkit.text.messages import Conversation
from ggufkit.text.omissions import Omissions

ANSWER_TOKENS = 32
# The questions were written by a language model for ggufkit. They have nearly the same length,
# since each token of difference costs the runner a pass over the weights.
QUESTIONS = Path(__file__).with_name("questions.txt").read_text("utf-8").splitlines()
_OPENING_TOKENS, _OPENING_CHARACTERS = 16, 64
_NO_THINKING = {"enable_thinking": False}  # Reasoning opens with the same words for any question.
_GREEDY = {"temperature": 0, "samplers": ["temperature"], "cache_prompt": False}
_SERVER_CONTEXT = 2048  # This leaves room for a template's own system prompt.
Answers: TypeAlias = list[list[int]]
log = logging.getLogger(__name__)


class GreedyComparison:
    """Compares the greedy answers of several outputs with those of one original, which answers
    once. A chat model gets `QUESTIONS`, and any other continues excerpts of the text."""

    def __init__(self, text: SampleText, tools: ToolFolder | None) -> None:
        self._text, self._tools = text, tools
        self._is_chat = "tokenizer.chat_template" in text.original.metadata
        self._expected: Answers = []
        self._answers_of: Callable[[Model], Answers]
        if tools:
            tools.require("server")

    def add_to(self, check: Check, output: Model) -> Check:
        """Return the behaviour check with the agreement added, measured by the same judge."""
        if "judge" not in check.measures:
            return check
        try:
            if not self._expected and self._tools and check.measures["judge"] != RUNNER:
                self._start_in_server(self._tools)
            elif not self._expected:
                self._start_in_runner()
            shares = list(map(_share_reproduced, self._expected, self._answers_of(output)))
        except GgufkitError as error:
            log.warning("greedy answers were not compared: %s", error)
            return check
        same, prefix = shares.count(1), float(np.mean(shares))
        summary = f"{same} of {len(shares)} greedy answers the same, {prefix:.0%} of their tokens"
        measures = {"greedy_exact": same / len(shares), "greedy_prefix": prefix}
        measures |= {"greedy_prompts": len(shares), "greedy_chat": self._is_chat}
        summary, measures = f"{check.summary}; {summary}", check.measures | measures
        return replace(check, summary=summary, measures=measures)

    def _start_in_runner(self) -> None:
        text, original = self._text, self._text.original
        if self._is_chat:
            prompts = _chat_prompts(text)
        else:
            prompts = text.short_sequences(len(QUESTIONS), _OPENING_TOKENS).tolist()
        starts = np.array(list(map(len, prompts)))
        tokens = _generate(original, prompts, text.job)
        self._answers_of = lambda model: _teacher_forced(
            runner_of(original, model), tokens, starts, text.job
        )
        # The original takes the outputs' path too, so that float rounding cannot part equal models.
        endings = end_tokens(original)
        for answer in self._answers_of(original):
            end = next((i for i, token in enumerate(answer) if token in endings), len(answer))
            self._expected.append(answer[: end + 1])

    def _start_in_server(self, tools: ToolFolder) -> None:
        original, prompts = self._text.original, []
        if not self._is_chat:
            excerpts = self._text.passages(_OPENING_CHARACTERS)
            prompts = excerpts[:: max(len(excerpts) // len(QUESTIONS), 1)][: len(QUESTIONS)]

        def answers_of(output: Model) -> Answers:
            table = ("--ple", output.path.absolute()) if is_table_only(output) else ()
            model = original if table else output
            with tools.serve(model.path, is_paged(model), "-c", _SERVER_CONTEXT, *table) as post:
                for question in () if prompts else QUESTIONS:
                    chat = {"messages": _asking(question), "chat_template_kwargs": _NO_THINKING}
                    prompts.append(post("apply-template", **chat)["prompt"])
                request = {"n_predict": ANSWER_TOKENS, "return_tokens": True, **_GREEDY}
                return [post("completion", prompt=each, **request)["tokens"] for each in prompts]

        self._answers_of, self._expected = answers_of, answers_of(original)


def _share_reproduced(expected: list[int], answer: list[int]) -> float:
    """Return the share of the expected tokens that come before the first difference."""
    same = takewhile(lambda pair: pair[0] == pair[1], zip(expected, answer, strict=False))
    return len(list(same)) / len(expected)


def _asking(question: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": question}]


def _chat_prompts(text: SampleText) -> list[list[int]]:
    prompts, prefix = [], text.tokenizer.prefix
    with closing(ChatTemplate(text.tokenizer, text.job)) as template:
        for question in QUESTIONS:
            variables = {"add_generation_prompt": True, **_NO_THINKING}
            chat = Conversation(_asking(question), variables=variables)
            if not (prompt := template.apply(chat, "a question", Omissions())):
                raise InputError(f"the chat template in {text.original.path} refuses a question")
            ids = text.tokenizer.encode(prompt.decode()).tolist()
            prompts.append(ids if ids[: len(prefix)] == prefix else prefix + ids)
    return prompts


def _generate(model: Model, prompts: list[list[int]], job: Job) -> Array:
    """Return [sequence, token] ids: each prompt, and then its greedy continuation.

    Every step dequantizes all the weights, so the sequences take their steps together. A longer
    prompt is still being read while the shorter ones generate. Half of the memory goes to the KV
    cache, a quarter to dequantized weights, and a quarter to activations."""
    length, spare = max(map(len, prompts)) + ANSWER_TOKENS, job.spare_memory()
    tokens = np.array([each + [-1] * (length - len(each)) for each in prompts], np.int32)
    runner = Runner(model, cache_size=spare // 4)
    runner.context = length
    per_sequence = state_size(model, length) + runner.memory_per_token + _logits_size(runner)
    size = max(spare // 2 // per_sequence, 1)
    with progress(f"answering with {model.path.name}", tokens.size, " tokens") as advance:
        for batch in np.split(tokens, range(size, len(tokens), size)):
            memory: dict[str, Array] = {}
            start, step = 0, max(runner.tokens_at_once(job) // 2 // len(batch), 1)
            while start < length - 1:
                known = int((batch >= 0).all(axis=0).sum())
                stop = min(known, start + step)
                hidden = runner.hidden(batch[:, start:stop], start=start, memory=memory)
                if (due := batch[:, stop] < 0).any():
                    batch[due, stop] = runner.logits(hidden[due, -1]).argmax(axis=-1)
                advance(len(batch) * (stop - start))
                start = stop
    return tokens


def _teacher_forced(runner: Runner, tokens: Array, starts: Array, job: Job) -> Answers:
    """Return the model's likeliest token at each position of the answers, which begin at `starts`.

    Up to the first token that differs from `tokens`, this is the model's own greedy answer."""
    per_sequence = tokens.shape[1] * runner.memory_per_token + ANSWER_TOKENS * _logits_size(runner)
    size, answers = max(job.spare_memory() // 2 // per_sequence, 1), []
    for at in range(0, len(tokens), size):
        positions = starts[at : at + size, None, None] - 1 + np.arange(ANSWER_TOKENS)[:, None]
        hidden = np.take_along_axis(runner.hidden(tokens[at : at + size]), positions, axis=1)
        answers += runner.logits(hidden).argmax(axis=-1).tolist()
    return answers


def _logits_size(runner: Runner) -> int:
    return 4 * runner.weights.tensor("token_embd.weight").rows
