"""Loopback servers that answer as vLLM and ameicl do, from a tiny model's plain forward pass."""

import json
import threading
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from support import tiny_tokenizer


@contextmanager
def listening(answer):
    """Yield the URL of `answer(path, body, headers) -> (status, JSON[, headers])`."""

    class Handler(BaseHTTPRequestHandler):
        def reply(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, body, *headers = answer(self.path, json.loads(sent or "null"), self.headers)
            text = json.dumps(body).encode()
            self.send_response(status, self.headers.get("Authorization"))  # a careless echo
            for name, value in {"Content-Length": len(text), **dict(*headers)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(text)

        do_GET = do_POST = reply

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@dataclass
class VLLM:
    model: object
    root: str
    adapters: dict = field(default_factory=dict)  # name -> model
    settings: str | None = "vllm-0.32.0-0a1b2c3d"
    logit_shift: float | None = None  # answers with logits, moved by this much
    noise: float = 0.0
    room: int = 1024
    queued: int = 0
    lock: object = field(default_factory=threading.Lock)

    def __call__(self, path, body, _):
        if path == "/v1/models":
            base = {"id": "served/as/this", "root": self.root, "max_model_len": 512}
            loras = [{"id": n, "root": f"/srv/{n}", "parent": base["id"]} for n in self.adapters]
            return 200, {"data": [base, *loras]}
        if path == "/tokenize":
            with self.lock:
                tokens = tiny_tokenizer().encode(body["prompt"], add_special_tokens=False)
            return 200, {"tokens": tokens}
        if path != "/v1/completions":
            return 404, {}
        with self.lock:
            if self.queued + len(body["prompt"]) > self.room:
                return 503, {"error": "The engine is currently busy"}
            self.queued += len(body["prompt"])
        choices = [self.choice(body, index) for index in range(len(body["prompt"]))]
        with self.lock:
            self.queued -= len(choices)
        return 200, {"choices": choices, "system_fingerprint": self.settings}

    @torch.no_grad()
    def choice(self, body, index):
        model = self.adapters.get(body["model"], self.model)
        logits = model(torch.tensor([body["prompt"][index]])).logits[0, -1].float()
        logits += self.noise * torch.randn_like(logits)
        scores = logits.log_softmax(-1) if self.logit_shift is None else logits + self.logit_shift
        tokens = [int(scores.argmax()), *body["logprob_token_ids"]]
        found = {f"token_id:{token}": float(scores[token]) for token in tokens}
        return {"index": index, "logprobs": {"top_logprobs": [found]}}


@dataclass
class Ameicl:
    info: object
    names_its_model: bool

    def __call__(self, path, body, _):
        info = {"info": asdict(self.info)}
        if path == "/v1/models":
            return 200, {"data": [{"id": self.info.model, "owned_by": "ameicl"}]}
        if path == "/engine":
            return 200, info | {
                "name": "hf",
                "has_hidden_states": False,
                "batch_tokens": 1000,
                "limits": {"request_tokens": 1000, "body_bytes": 10**6, "request_scores": 1000},
                "tokenizer": tiny_tokenizer().backend_tokenizer.to_str(),
                "tokenizer_options": {},
            }
        arrays = {"logprobs": [[-1.0]] * len(body["calls"])}
        reply = {"arrays": arrays, "computed_tokens": 1, "cached_tokens": 0}
        return 200, reply | (info if self.names_its_model else {})
