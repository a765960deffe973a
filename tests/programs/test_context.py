"""Examples fitted into the context window."""

from hypothesis import given
from hypothesis import strategies as st

from ameicl.data.task import Example, Task
from ameicl.programs.context import ContextWindow
from ameicl.programs.layout import Layout

LAYOUT = Layout(Task("Ticket: {text}\nTeam:", ("a", "b"), instruction="Sort."), False, False)
texts = st.builds(str.__mul__, st.text(min_size=1, max_size=40), st.integers(1, 60))


@given(texts, st.integers(60, 200))
def test_shortening_touches_only_the_field(tiny_engine, text, tokens):
    window, example = ContextWindow(LAYOUT, tiny_engine), Example(0, {"text": text}, "a", "")
    body = LAYOUT.body(window.shortened(example, tokens))
    assert tiny_engine.count(body) <= tokens
    assert body.startswith("Ticket: ")
    assert body.endswith("\nTeam:")
    assert (body == LAYOUT.body(example)) == (window.body_tokens(example) <= tokens)


@given(st.lists(texts, min_size=2, max_size=5))
def test_examples_with_an_equal_share_of_the_window_fit_it(tiny_engine, texts):
    window = ContextWindow(LAYOUT, tiny_engine)
    room = window.room([], len(texts), 2)
    *shown, query = (window.shortened(Example(0, {"text": t}, "a", ""), room) for t in texts)
    assert tiny_engine.read([LAYOUT.request(shown, [query])]).logprobs.shape == (1, 2)
