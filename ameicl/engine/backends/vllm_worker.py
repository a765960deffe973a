"""The process that holds vLLM. It answers pickled calls on standard input until that closes."""

import os
import pickle
from typing import Any

from ameicl.engine.backends.next_token import Answers, Request
from ameicl.engine.job import unpack
from ameicl.errors import first_line


class Worker:
    def __init__(self) -> None:
        import vllm

        self._vllm = vllm

    def implements(self, architectures: list[str]) -> bool:
        return not set(architectures).isdisjoint(self._vllm.ModelRegistry.get_supported_archs())

    def load(self, settings: dict[str, Any]) -> tuple[str, int, int]:
        """Return vLLM's version, and the block size and context window that it settled on."""
        self._llm = self._vllm.LLM(**settings)
        config = self._llm.llm_engine.vllm_config
        return (
            self._vllm.__version__,
            config.cache_config.block_size,
            config.model_config.max_model_len,
        )

    def ask(self, requests: list[Request]) -> Answers:
        params = {
            tokens: self._vllm.SamplingParams(
                max_tokens=1, temperature=0, detokenize=False, logprob_token_ids=list(tokens)
            )
            for tokens in {tokens for _, tokens in requests}
        }
        outputs = self._llm.generate(
            [{"prompt_token_ids": unpack(ids)} for ids, _ in requests],
            [params[tokens] for _, tokens in requests],
            use_tqdm=False,
        )
        firsts = (output.outputs[0].logprobs[0] for output in outputs)
        return Answers(
            [{token: entry.logprob for token, entry in first.items()} for first in firsts],
            sum(output.num_cached_tokens or 0 for output in outputs),
        )


def main() -> None:
    calls, replies = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what vLLM prints must not mix with the replies
    worker = None
    reply: tuple[Any, str | None]
    while calls.peek(1):
        method, argument = pickle.load(calls)
        try:
            worker = worker or Worker()
            reply = getattr(worker, method)(argument), None
        except Exception as error:
            # A rejected setting is explained on the lines after the first.
            reply = None, " ".join(str(error).split())[:500] or first_line(error)
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    main()
