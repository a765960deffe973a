"""Commands on a chat endpoint: what they spend, when they ask first, and how they resume."""

import csv
import io
import json
import logging
import re
import signal
import socket
import subprocess
import sys
import threading

import httpx
import pytest
from chat_stand_in import Chat, by_shared_words, error
from stand_ins import listening
from support import example_rows

import ameicl
from ameicl.cli.main import run

HOSTED = "https://chat.invalid/v1"  # never reached: see `hosted`
POOL, DEV, TEST = example_rows()[:12], example_rows("dev")[:6], example_rows("test")[:6]
BUDGET = 45_000


@pytest.fixture
def hosted(monkeypatch):
    """A stand-in in place of the HTTP transport, so that no connection is made."""
    chat = Chat()

    def handle(transport, request):
        body = json.loads(request.read() or "null")
        status, reply, *headers = chat(request.url.path, body, request.headers)
        return httpx.Response(status, json=reply, headers=dict(*headers))

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", handle)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("a connection"))
    return chat


@pytest.fixture(autouse=True)
def own_log(monkeypatch):
    """The command line takes over the log, and must give it back to later tests."""
    log = logging.getLogger("ameicl")
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr(log, "propagate", True)


def value(url=HOSTED, **options):
    options = {"model": "chat", "budget": BUDGET, "progress": False} | options
    return ameicl.value(POOL, DEV, TEST, engine=url, **options)


def typing(monkeypatch, text, terminal=True):
    monkeypatch.setattr(sys, "stdin", typed := io.StringIO(text))
    typed.isatty = lambda: terminal


@pytest.fixture
def small(tmp_path):
    paths = [tmp_path / name for name in ("pool.json", "dev.json", "test.json")]
    for path, rows in zip(paths, (POOL, DEV, TEST), strict=True):
        path.write_text(json.dumps(rows))
    return list(map(str, paths))


@pytest.mark.slow
@pytest.mark.parametrize("abilities", [{}, {"top": 0}, {"efforts": ("low",)}])
def test_a_valuation_and_its_test_stay_within_the_budget(hosted, abilities, tmp_path, monkeypatch):
    monkeypatch.setenv("AMEICL_API_KEY", "zebra7quartz")
    vars(hosted).update(abilities)
    budget = BUDGET * (10 if hosted.efforts else 1)
    result = value(out=tmp_path, budget=budget)
    assert 0 < result.record.tokens < hosted.tokens <= budget
    assert result.values.robustness.isna().all()
    assert "no hidden states" in repr(result)
    assert hosted.seen[-1][1]["authorization"] == "Bearer zebra7quartz"
    assert not any(b"zebra7" in path.read_bytes() for path in tmp_path.iterdir())
    assert not list(tmp_path.glob("answers*"))
    with ameicl.load_engine("chat", HOSTED) as engine:
        found = ameicl.predict(result, TEST, engine, offsets=False, budget=budget)
    assert found.accuracy == result.record.test.accuracy


def test_the_least_budget_that_is_named_works(hosted):
    with pytest.raises(ameicl.InputError, match="least that works") as caught:
        value(budget=1000)
    least = int(str(caught.value).split()[-1])
    assert not hosted.served
    value(budget=least)
    assert hosted.tokens <= least


@pytest.mark.parametrize(("typed", "terminal"), [("y\n", False), ("\n", True), ("no\n", True)])
def test_nothing_is_spent_beyond_loopback_unasked(
    hosted, typed, terminal, small, tmp_path, monkeypatch, capsys
):
    folder = str(value(out=tmp_path / "run").path)
    hosted.seen.clear()
    for command in (
        ["value", small[0], "--dev", small[1], "--out", str(tmp_path / "new"), "--model", "chat"],
        ["predict", folder, small[2], "--out", str(tmp_path / "new.csv")],
        ["evaluate", folder, "--test", small[2]],
    ):
        typing(monkeypatch, typed, terminal)
        assert run([*command, "--engine", HOSTED]) == 1
        assert re.search(r"[\d,]+ requests.*pass --budget \d+", capsys.readouterr().err)
    with ameicl.load_engine("chat", HOSTED) as engine, pytest.raises(ameicl.InputError):
        engine.score([[]], ["text"], ["no", "yes"])
    assert not any(path.endswith("completions") for path, _ in hosted.seen)
    assert not list(tmp_path.glob("new*"))


def test_a_yes_or_a_budget_covers_predict_and_evaluate(
    hosted, small, tmp_path, monkeypatch, capsys
):
    folder = str(value(out=tmp_path / "run").path)
    for command in (
        ["predict", folder, small[2], "--out", str(tmp_path / "new.csv"), "--overwrite"],
        ["evaluate", folder, "--test", small[2], "--prompts", "3"],
    ):
        hosted.served.clear()
        assert run(command) == 1
        assert f"pass --engine {HOSTED}" in capsys.readouterr().err
        assert run([*command, "--engine", HOSTED, "--budget", "700"]) == 1
        assert not hosted.served
        typing(monkeypatch, "y\n")
        assert run([*command, "--engine", HOSTED]) == 0
        agreed = re.search(r"up to ([\d,]+) tokens", capsys.readouterr().err)[1].replace(",", "")
        assert 0 < hosted.tokens <= int(agreed)
        assert run([*command, "--engine", HOSTED, "--budget", agreed]) == 0


@pytest.mark.slow
def test_a_dry_run_sends_nothing_and_bounds_the_run(hosted, small, tmp_path, monkeypatch, capsys):
    command = ["value", small[0], "--dev", small[1], "--test", small[2], "--model", "chat"]
    assert run([*command, "--engine", HOSTED, "--dry-run"]) == 0
    said = re.search(r"([\d,]+) tokens in about ([\d,]+) requests", capsys.readouterr().out)
    tokens, requests = (int(number.replace(",", "")) for number in said.groups())
    assert not hosted.served
    typing(monkeypatch, "yes\n")
    assert run([*command, "--engine", HOSTED, "--out", str(tmp_path / "run")]) == 0
    assert hosted.tokens <= tokens
    assert requests / 2 < len(hosted.served) < requests * 1.2


def failing_once(chat, at, interrupt):
    """At this call, the server fails or the user presses Ctrl-C."""
    calls = iter(range(10**6))

    def before(body):
        if "animal" in str(body) or next(calls) != at:
            return None
        if interrupt:
            return signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return error(400, "Something went wrong")

    chat.before = before
    return pytest.raises(KeyboardInterrupt if interrupt else ameicl.EngineError)


def sent(chat):
    return sorted(json.dumps(body) for body in chat.calls)


@pytest.mark.slow
@pytest.mark.parametrize("interrupt", [False, True])
def test_a_resumed_run_pays_for_nothing_twice_and_chooses_the_same(hosted, interrupt, tmp_path):
    whole, requests = value(), sent(hosted)
    hosted.served.clear()
    with failing_once(hosted, 41, interrupt):
        value(out=tmp_path)
    resumed = value(out=tmp_path)
    assert sent(hosted) == requests
    assert resumed.record.prompt == whole.record.prompt
    assert resumed.values.equals(whole.values)
    assert resumed.record.tokens == whole.record.tokens

    hosted.served.clear()
    with ameicl.load_engine("chat", HOSTED) as engine:
        with failing_once(hosted, 3, interrupt):
            ameicl.predict(resumed, TEST, engine, mode="prompt", budget=BUDGET)
        ameicl.predict(resumed, TEST, engine, mode="prompt", budget=BUDGET)
    assert len(hosted.calls) == len(TEST)
    assert not list(tmp_path.glob("answers*"))


def test_stored_scores_serve_only_the_model_that_gave_them(hosted, tmp_path):
    result = value(out=tmp_path)
    hosted.snapshot = "chat-2026-06-01"
    with pytest.raises(ameicl.InputError, match="another revision"):
        value(out=tmp_path)
    engine = ameicl.load_engine("chat", HOSTED)
    with engine, pytest.raises(ameicl.InputError, match="has changed"):
        ameicl.predict(result, TEST, engine, budget=BUDGET)


def test_other_weights_under_the_same_name_on_this_machine_are_noticed(tmp_path):
    with listening(chat := Chat()) as url:
        value(url, out=tmp_path)
        chat.model = lambda messages: {"Cat": 9, "Dog": 1}
        with pytest.raises(ameicl.InputError, match="another revision"):
            value(url, out=tmp_path)


def test_a_refused_row_gets_no_label_and_counts_as_wrong(hosted, tmp_path):
    hosted.model = lambda m: None if m[-1]["content"] == TEST[0]["text"] else by_shared_words(m)
    result = value(out=tmp_path)
    [table] = tmp_path.glob("*predictions.csv")
    first_row = next(csv.DictReader(io.StringIO(table.read_text())))
    assert first_row.get("prompt", first_row["prediction"]) == ""
    hosted.model = lambda m: None if "secret" in m[-1]["content"] else by_shared_words(m)
    first = result.task.labels[0]
    rows = [{"text": "a secret", "label": first}, {"text": "a plain text", "label": ""}]
    with ameicl.load_engine("chat", HOSTED, budget=5000) as engine:
        found = ameicl.predict(result, rows, engine, mode="prompt")
    assert [bool(row["prediction"]) for row in found.records] == [False, True]
    assert found.accuracy == 0


def test_free_text_needs_a_metric_of_written_answers(hosted):
    rows = [{"text": f"item {n}", "answer": f"number {n}"} for n in range(30)]
    options = {"engine": HOSTED, "model": "chat", "budget": BUDGET, "progress": False}
    with pytest.raises(ameicl.InputError, match="--metric exact"):
        ameicl.value(rows, metric="loglik", **options)
    assert not hosted.served
    assert ameicl.value(rows, metric="exact", **options).values.value.notna().any()


@pytest.mark.slow
def test_a_run_imports_neither_torch_nor_transformers(small, tmp_path):
    program = (
        "import sys; from ameicl.cli.main import run\n"
        "pool, out, url = sys.argv[1:]; engine = ['--engine', url, '--model', 'chat']\n"
        "assert not run(['value', pool, '--out', out, '--budget', '30000', *engine])\n"
        "assert not run(['predict', out, pool, '--out', out + '.csv', *engine])\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    with listening(Chat()) as url:
        subprocess.run([sys.executable, "-c", program, small[0], tmp_path / "run", url], check=True)
