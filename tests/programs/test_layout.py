"""Examples as the text that a model reads."""

from ameicl.data.prompter import Prompter
from hypothesis import given
from hypothesis import strategies as st
from support import tiny_tokenizer

from ameicl.data.task import Example, Task
from ameicl.engine.encoding import Encoder


@given(st.text(min_size=1, max_size=40), st.integers(1, 60), st.integers(60, 200))
def test_shortening_touches_only_the_field(piece, repeats, tokens):
    prompter = Prompter(
        Task("Ticket: {text}\nTeam:", ("a", "b")), Encoder(tiny_tokenizer()), chat=False
    )
    example = Example(0, {"text": piece * repeats}, "a", "")
    body = prompter.body(prompter.shortened(example, tokens))
    assert prompter.count(body) <= tokens
    assert body.startswith("Ticket: ")
    assert body.endswith("\nTeam:")
    assert (body == prompter.body(example)) == (prompter.count(prompter.body(example)) <= tokens)
