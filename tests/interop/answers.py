"""A chat model's greedy answers in llama-server, and how far two models' answers agree."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from oracles import llama_cpp
from tests.interop.programs import server

_FORMS = {
    "What is the capital of {}? Answer in one sentence.": "Italy Kenya Peru Norway Vietnam Canada",
    "In one short sentence, what is a {}?": "volcano compiler violin glacier triangle passport",
    "What is the opposite of {}? Be brief.": "early heavy narrow ancient loud empty",
    "Translate '{}' into French. Give only the translation.": "bread window night water dog red",
}
QUESTIONS = [form.format(word) for form, words in _FORMS.items() for word in words.split()]


def answers_of(model):
    """Each is the text, and whether the model ended its turn."""
    with server(llama_cpp.tool("server"), "-m", model) as running, ThreadPoolExecutor(2) as pool:

        def answer(question):
            messages = [{"role": "user", "content": question}]
            choice = running.post("v1/chat/completions", messages=messages, max_tokens=96)[
                "choices"
            ][0]
            return choice["message"]["content"], choice["finish_reason"] == "stop"

        return list(pool.map(answer, QUESTIONS))


def compare(original, answers):
    """How many ended, how many are the original's, and the mean share of its text that they start
    with."""
    pairs = [(old, new) for (old, _), (new, _) in zip(original, answers, strict=True)]
    shares = [len(os.path.commonprefix(pair)) / max(len(pair[0]), 1) for pair in pairs]  # noqa: RUF071
    same = sum(old == new for old, new in pairs)
    return sum(ended for _, ended in answers), same, sum(shares) / len(shares)


def divergences(source, original, copies):
    """Each copy's mean KL divergence along the source's own chat, in ChatML.

    Counts of equal answers are too coarse to test: they move by one or two from run to run.
    """
    turn = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n{}<|im_end|>\n"
    chat = "".join(map(turn.format, QUESTIONS, (text for text, _ in original)))
    logits = llama_cpp.logits_of_each([source, *copies], llama_cpp.tokenize(source, chat))
    old, *rest = (each - np.logaddexp.reduce(each, axis=1, keepdims=True) for each in logits)
    return [(np.exp(old) * (old - new)).sum(axis=1).mean() for new in rest]
