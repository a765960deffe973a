"""The HTTP client keeps secrets and waits as it is told."""

import base64
import logging
import time
import traceback
from email.utils import formatdate
from types import SimpleNamespace

import pytest
from stand_ins import listening

import ameicl
from ameicl.engine.backends import connection
from ameicl.engine.factory import EngineSpec

SECRET = "zebra7quartz"


def everything_shown(caplog, url):
    caplog.set_level(logging.DEBUG)
    with pytest.raises(ameicl.AmeiclError) as caught:
        ameicl.load_engine(engine=url, retries=0)
    shown, error = caplog.text, caught.value
    while error:  # even the causes that a traceback leaves out
        shown += "".join(traceback.format_exception(error))
        error = error.__cause__ or error.__context__
    return shown


@pytest.mark.parametrize("ending", ["", "\r", " ", "\nx", "é", '"/x'])
@pytest.mark.parametrize("status", [200, 400, 401])
def test_an_echoed_or_malformed_key_is_never_shown(ending, status, caplog, monkeypatch):
    monkeypatch.setenv("AMEICL_API_KEY", SECRET + ending)

    def echo(path, body, headers):  # across the place where a long answer is cut
        return status, ["x" * 277, headers["Authorization"]]

    with listening(echo) as url:
        assert SECRET[:5] not in everything_shown(caplog, url)


def test_white_space_around_a_key_is_not_sent(monkeypatch):
    monkeypatch.setenv("AMEICL_API_KEY", " ")
    monkeypatch.setenv("VLLM_API_KEY", f" {SECRET}\r\n")
    with listening(lambda path, body, headers: (200, headers["Authorization"])) as url:
        client = connection.Connection(url)
        assert client.request("/").json() == f"Bearer {SECRET}"
        client.close()


@pytest.mark.parametrize("start", ["http://u:{}@", "http://u:{}%2F@", "http://{}@", "htp://u:{}@"])
def test_a_password_in_the_url_is_never_shown(start, caplog):
    sent = []

    def echo(path, body, headers):
        sent.append(headers["Authorization"].removeprefix("Basic "))
        return 400, [sent[0], base64.b64decode(sent[0]).decode()]

    with listening(echo) as url:
        shown = everything_shown(caplog, url.replace("http://", start.format(SECRET)))
    assert bool(sent) == start.startswith("http:")
    assert not any(secret in shown for secret in (SECRET, *sent))


@pytest.mark.parametrize("login", ["127.0.0.1:{}/x", "127.0.0.1:1/{}", "127.0.0.1:1#{}"])
def test_a_password_that_breaks_the_url_is_never_shown(login, caplog):
    url = f"http://{login.format(SECRET)}@127.0.0.1:1"
    shown = everything_shown(caplog, url) + repr(EngineSpec(engine=url))
    assert "%2F" in shown
    assert SECRET not in shown


@pytest.mark.parametrize(
    ("header", "seconds"), [("7", 7), ("86400", 60), ("date", 30), ("soon", 0.5), ("-3", 0.5)]
)
def test_retry_after_is_obeyed_within_bounds(header, seconds, monkeypatch):
    waits = []
    monkeypatch.setattr(connection, "time", SimpleNamespace(sleep=waits.append, time=time.time))
    header = formatdate(time.time() + 30, usegmt=True) if header == "date" else header
    answers = iter([(429, {}, {"Retry-After": header}), (200, "done")])
    with listening(lambda *_: next(answers)) as url:
        client = connection.Connection(url)
        assert client.request("/").json() == "done"
        client.close()
    assert sum(waits) == pytest.approx(seconds, rel=0.2)
