import socket

import openai
import pytest
import tiny
from calling import CHAT, ask, body, client_of, refusal
from live import serving

from ctrlkit import CtrlkitError
from ctrlkit.serving.server import Server
from ctrlkit.serving.settings import Settings, is_loopback


def test_with_no_key_other_names_and_other_pages_are_refused(live):
    def status(**headers):
        return live.http.post(CHAT, json=body(1), headers=headers).status_code

    port = live.url.rpartition(":")[2]
    assert status(Origin=live.url) == status(Host=f"localhost:{port}") == status(Host=f"[::1]:{port}") == 200
    for host in ("site.example", f"127.0.0.1.site.example:{port}", "localhost@site.example", ""):
        assert status(Host=host) == status(Host=host, Origin=f"http://{host}") == 403
    for origin in ("https://site.example", "null", f"{live.url}0"):
        assert status(Origin=origin) == 403
    assert refusal(live.http.get("/", headers={"Host": "site.example"})) == (403, "forbidden_host", None)


def test_a_key_guards_all_but_the_page_and_the_health_check(run):
    with serving(run, api_key="s3cret") as live:
        with client_of(live, "s3cret") as client:
            assert ask(client, extra_headers={"Host": "site.example"}).model == run.name
        with client_of(live, "s3cre") as client, pytest.raises(openai.AuthenticationError):
            ask(client)
        for header in (b"", b"s3cret", b"Basic s3cret", b"Bearer s3cr\xe9t"):
            response = live.http.get("/v1/models", headers={"Authorization": header})
            assert refusal(response) == (401, "invalid_api_key", None)
        assert [live.http.get(path).status_code for path in ("/", "/health", "/x")] == [200, 200, 401]


def test_settings_are_checked_before_anything_loads(cli, run, tmp_path):
    assert is_loopback(Settings().host) and "s3cret" not in repr(Settings(api_key="s3cret"))
    for arguments, message in [
        *((["--host", host], "needs an API key") for host in ("0.0.0.0", "::", "", "site.example")),
        (["--api-key", ""], "ASCII"),
        (["--port", 70000], "0 to 65535"),
        (["--max-queue", -1], "0 or more"),
        (["--stall-seconds", 0], "above 0"),
        ([], "doesn't exist"),
    ]:
        output = cli("serve", tmp_path / "none", *arguments, fails=True, env={"CTRLKIT_API_KEY": None}).output
        assert message in output

    model = tiny.open_toy(run, load=False)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(CtrlkitError, match="--port"):
        Server(model, Settings(port=taken.getsockname()[1]))
    assert model._engine is None
