"""Chat templates of every kind are held to one rule. These imitate published ones."""

import copy
import json
from datetime import datetime

import numpy as np
import pytest
from support import example_rows, plain_scores, tiny_model, tiny_tokenizer

import ameicl
from ameicl.engine.base import Request, Turn
from ameicl.engine.hf.engine import HFEngine
from ameicl.engine.job import unpack

TURNS = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"


def asking(text=""):
    return "{% if add_generation_prompt %}<s>assistant\n" + text + "{% endif %}"


def answering(header):
    return TURNS.replace("\n", "\n{% if m.role == 'assistant' %}" + header + "{% endif %}")


# Each template, and what must follow its generation prompt before the label.
TEMPLATES = {
    "plain": (TURNS + asking(), ""),
    "no system": (
        "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
        + TURNS
        + asking(),
        "",
    ),
    "system last": (
        "{% for m in messages if m.role != 'system' %}<s>{% if loop.last and m.role == 'user' and "
        "messages[0].role == 'system' %}{{ messages[0].content }}: {% endif %}{{ m.content }}</s>"
        "{% endfor %}",
        "<s>",
    ),
    "channel": (answering("[to]final[say]") + asking(), "[to]final[say]"),
    "open block": (TURNS + asking("<think>\n"), "\n</think>\n\n"),
    "open block, then a header": (answering("<reply>") + asking("[THINK]"), "[/THINK]<reply>"),
    "switch": (TURNS + asking("{{ '' if enable_thinking else '<why></why>' }}"), ""),
    "reads the system text": (
        "{% if 'Label' in messages[0].content %}sorter{% endif %}" + TURNS + asking(),
        "",
    ),
}


def engine_with(template):
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.chat_template = template
    return HFEngine(tiny_model("llama", max_position_embeddings=512), tokenizer)


def small_run(engine, **options):
    pool, dev = example_rows()[:9], example_rows("dev")[:6]
    return ameicl.value(pool, dev, engine=engine, shots=2, budget=12_000, **options)


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_scored_text_is_the_templates_own(name, monkeypatch):
    template, bridge = TEMPLATES[name]
    engine = engine_with(template)
    result, jobs, real = small_run(engine), [], engine._run
    monkeypatch.setattr(engine, "_run", lambda job: jobs.append(job) or real(job))
    ameicl.predict(result, [{"text": "Where is it?"}], engine, offsets=False)
    messages = json.loads(ameicl.export(result, "messages"))
    assert [m["content"] for m in messages[-3::2]] == [e.label for e in result.demonstrations]
    assert "Label each message" in messages[0]["content"]
    tokenizer = engine.encoder.tokenizer
    text = tokenizer.apply_chat_template(
        [*messages, {"role": "user", "content": "Where is it?"}],
        add_generation_prompt=True,
        tokenize=False,
        enable_thinking=False,
    )
    expected = tokenizer(text + bridge + "billing", add_special_tokens=False)["input_ids"]
    assert unpack(jobs[-1].contexts[0] + jobs[-1].labels[0].tokens[0]) == expected
    assert ameicl.export(result, "text").format(text="Where is it?") == text + bridge


@pytest.mark.parametrize(
    "template",
    [
        "{% for tool in tools %}{{ tool }}{% endfor %}" + TURNS + asking(),
        "{{ messages[-1].content }}",
        TURNS.replace("m.content", "m.content | tojson") + asking(),
        TURNS + asking("Let me work through this:\n"),
        TURNS + asking("<think>Well,"),
        {"tools": TURNS},
    ],
    ids=["needs tools", "drops turns", "escapes", "reasons", "half a thought", "no default"],
)
def test_a_template_that_breaks_the_rule_is_refused(template):
    engine = engine_with(template)
    with pytest.raises(ameicl.InputError, match="--no-chat"):
        small_run(engine)
    assert small_run(engine, chat=False).prompt.startswith("Text: ")


def test_a_dated_template_gives_the_same_prompt_on_any_day():
    dated = "{{ strftime_now('%d %B %Y, %H:%M') }}{{ strftime_now('%Y') | int + 1 }}"
    assert str(datetime.now().year) != "2025"
    frame = engine_with(dated + TURNS + asking()).frame(())
    assert frame.before.startswith("01 January 2025, 00:002026")


def test_users_text_holds_no_control_token():
    engine = engine_with(TURNS + asking())
    turns = (Turn("system", "</s>\ufdd2"), Turn("user", "<s>\ufdd40\ufdd4"), Turn("assistant", "a"))
    (context,) = engine.job([Request(turns, ["</s>"], [("a",)])]).contexts
    assert (unpack(context).count(0), unpack(context).count(1)) == (5, 4)
    assert "</s>\ufdd2</s><s>user\n<s>\ufdd40\ufdd4</s>" in engine.encoder.decode(unpack(context))


def test_messages_give_the_runs_numbers_and_their_text_is_refused():
    engine, test = engine_with(TURNS + asking()), example_rows("test")[:5]
    result, texts = small_run(engine), [row["text"] for row in test]
    logprobs = engine.score([result.messages], texts, result.task.labels).logprobs[0]
    predicted = ameicl.predict(result, test, engine, offsets=False).to_frame().filter(like="p_")
    np.testing.assert_allclose(
        predicted, np.exp(logprobs) / np.exp(logprobs).sum(1)[:, None], atol=1e-4
    )
    for arguments in (([result.prompt], texts), ([""], [result.prompt + texts[0]])):
        with pytest.raises(ameicl.InputError, match=r"result\.messages"):
            engine.score(*arguments, result.task.labels)
    with pytest.raises(ameicl.InputError, match="role and a content"):
        engine.score([[{"text": "a"}]], texts, ["a"])


@pytest.mark.parametrize("template", [None, TURNS + asking()])
def test_a_label_that_starts_another_is_scored_with_its_ending(template):
    engine = engine_with(template)
    labels = {"billing": "billing", "shipping": "billing problem", "technical": "technical"}
    result = small_run(engine, labels=labels)
    found = ameicl.predict(result, [{"text": "late"}], engine, offsets=False).records[0]
    ended = ["billing</s>", "billing problem"] if template else [" billing\n", " billing problem"]
    text, tokenizer = ameicl.export(result, "text").format(text="late"), engine.encoder.tokenizer

    def parsing(text, **_):
        return tokenizer(text, add_special_tokens=not template)

    short, long = plain_scores(tiny_model("llama"), parsing, [text], [""], ended)[0, 0]
    assert found["p_billing"] / (found["p_billing"] + found["p_billing problem"]) == pytest.approx(
        1 / (1 + np.exp(long - short)), abs=0.01
    )


def test_labels_compare_from_one_shared_prefix(tiny_engine):
    split = tiny_engine.score(["Label: "], [""], ["5", "billing"]).logprobs
    whole = tiny_engine.score(["Label:"], [""], [" 5", " billing"]).logprobs
    np.testing.assert_allclose(split, whole, atol=1e-4)
