"""A chat endpoint as hosted services document theirs, over a model that matches words.

The model gives each answer that the prompt shows a weight, by the words that its examples share
with the query, and writes it one word to a token.
"""

import json
import math
import re
import threading
from collections import Counter
from dataclasses import dataclass, field

FILLERS = [f"filler{n}" for n in range(30)]


def pieces(text):
    return re.findall(r" ?\w+|\W", text)


def error(status, message, param=None, code=None, **headers):
    body = {"message": message, "type": "invalid_request_error", "param": param, "code": code}
    return status, {"error": body}, {k.replace("_", "-"): v for k, v in headers.items()}


def by_shared_words(messages):
    query, weights = set(pieces(" " + messages[-1]["content"].lower())), Counter()
    for shown, answer in zip(messages, messages[1:]):  # noqa: B905, RUF007
        if answer["role"] == "assistant":
            shared = query & set(pieces(" " + shown["content"].lower()))
            weights[answer["content"]] += math.exp(len(shared))
    return weights or {"Cat": 3, "Dog": 2}


@dataclass
class Chat:
    model: object = by_shared_words  # messages -> {answer: weight}
    top: int = 20  # the most log-probabilities that it gives; with 0 it refuses to
    ignores_logprobs: bool = False
    prefill: bool = False
    schema: bool = True
    efforts: tuple | None = None  # a reasoning model's choices
    system_role: bool = True
    snapshot: str = "chat-2026-01-01"
    base: str = "/v1"
    reads: int = 10**6  # messages; earlier ones are dropped in silence
    before: object = lambda body: None  # may answer in its place
    served: list = field(default_factory=list)  # each paid request, with its tokens
    seen: list = field(default_factory=list)  # each request's path and headers
    lock: object = field(default_factory=threading.Lock)

    @property
    def tokens(self):
        return sum(tokens for _, tokens in self.served)

    @property
    def calls(self):
        """The paid requests, other than the probe's."""
        return [body for body, _ in self.served if "animal" not in json.dumps(body)]

    def __call__(self, path, body, headers):
        self.seen.append((path, {name.lower(): value for name, value in headers.items()}))
        if path == f"{self.base}/models":
            return 200, {"data": [{"id": name, "owned_by": "system"} for name in ("chat", "big")]}
        if path != f"{self.base}/chat/completions":
            return error(404, "Invalid URL")
        return self.before(body) or self.refusal(body) or self.completion(body)

    def thinks(self, body):
        return self.efforts is not None and body.get("reasoning_effort") != "none"

    def refusal(self, body):
        if self.efforts is not None and "max_tokens" in body:
            return error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens'.")
        if self.thinks(body) and body.get("temperature", 1) != 1:
            return error(400, "Unsupported value: 'temperature' does not support 0.")
        if body.get("logprobs") and (self.thinks(body) or not self.top):
            return error(403, "You are not allowed to request logprobs from this model")
        if body.get("top_logprobs", 0) > self.top:
            return error(400, f"Invalid value for 'top_logprobs': must be at most {self.top}.")
        if "reasoning_effort" in body and body["reasoning_effort"] not in (self.efforts or ()):
            return error(400, "Unsupported value: 'reasoning_effort'.")
        if "chat_template_kwargs" in body or ("response_format" in body and not self.schema):
            return error(400, "Unrecognized request argument supplied")
        if body["messages"][0]["role"] == "system" and not self.system_role:
            return error(400, "Unsupported value: 'messages[0].role' does not support 'system'.")
        return None

    def completion(self, body):
        messages, start = body["messages"][-self.reads :], []
        if self.prefill and messages[-1]["role"] == "assistant":
            messages, start = messages[:-1], pieces(messages[-1]["content"])
        prompt = sum(len(pieces(m["content"])) + 4 for m in messages) + 3 + len(start)
        limit = body.get("max_tokens") or body["max_completion_tokens"]
        thought = min(limit, 40) * self.thinks(body)
        weights = self.model(messages)
        if "response_format" in body:
            schema = body["response_format"]["json_schema"]["schema"]
            allowed = schema["properties"]["label"]["enum"]
            weights = {json.dumps({"label": x}): weights.get(x, 1e-6) for x in allowed}
        positions = self.write(weights or {}, start, limit - thought)
        message = {"role": "assistant", "content": "".join(p["token"] for p in positions)}
        if weights is None:
            message |= {"content": None, "refusal": "I can't help with that."}
        shows = body.get("logprobs") and not self.ignores_logprobs
        for position in positions:
            del position["top_logprobs"][body.get("top_logprobs", 0) :]
        written = len(positions) + thought
        with self.lock:
            self.served.append((body, prompt + written))
        choice = {
            "index": 0,
            "message": message,
            "logprobs": {"content": positions} if shows else None,
            "finish_reason": "length" if written == limit else "stop",
        }
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "completion_tokens_details": {"reasoning_tokens": thought},
        }
        return 200, {"model": self.snapshot, "choices": [choice], "usage": usage}

    def write(self, weights, written, limit):
        """Greedy tokens. A hundredth of the probability goes to words that are no answer."""
        positions = []
        while len(positions) < limit:
            following = Counter()
            for answer, weight in weights.items():
                tokens = [*pieces(answer), "<|end|>"]
                if tokens[: len(written)] == written:
                    following[tokens[len(written)]] += weight
            total = sum(following.values())
            shares = {token: 0.99 * weight / total for token, weight in following.items()}
            shares |= {word: 0.01 * 0.5 ** (n + 1) for n, word in enumerate(FILLERS)}
            top = [{"token": t, "logprob": math.log(p)} for t, p in Counter(shares).most_common()]
            if not weights or top[0]["token"] == "<|end|>":
                break
            positions.append(top[0] | {"top_logprobs": top})
            written = [*written, top[0]["token"]]
        return positions
