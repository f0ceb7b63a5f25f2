"""What a user is told when the hub refuses a model. The errors are those of its client."""

import huggingface_hub
import pytest
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from huggingface_hub.utils import _http

import labeldp_jax as ldp
from labeldp_jax.errors import StorageError

GATED = "Access to model some/model is restricted"


def client_error(status, headers):
    """Returns what the client raises for this answer. Nothing is sent."""
    library = getattr(_http, "httpx2", None) or _http.httpx
    request = library.Request("GET", "https://hub.invalid/some/model/resolve/main/a")
    headers = headers | {"X-Request-Id": "Root=1-" + "0" * 70}
    with pytest.raises(HfHubHTTPError) as caught:
        _http.hf_raise_for_status(
            library.Response(status, headers=headers, request=request)
        )
    return caught.value


@pytest.mark.parametrize("load", [ldp.features.Pretrained, ldp.methods.LlamaModel])
@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize(
    ("status", "headers", "reason"),
    [
        (401, {"X-Error-Code": "GatedRepo", "X-Error-Message": GATED}, GATED),
        (403, {"X-Error-Code": "GatedRepo"}, "Cannot access gated repo"),
        (403, {"X-Error-Message": "The token lacks a right"}, "token lacks a right"),
        (404, {"X-Error-Code": "RepoNotFound"}, "Repository Not Found"),
        (429, {}, "Too Many Requests"),
    ],
)
def test_a_refusal_gives_the_reason_and_how_to_log_in(
    monkeypatch, load, is_wrapped, status, headers, reason
):
    error = client_error(status, headers)

    def download(*_, **__):
        if is_wrapped:
            raise LocalEntryNotFoundError("Check your internet connection.") from error
        raise error

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(StorageError, match=f"answered {status}.*{reason}") as caught:
        load("some/model")
    message = str(caught.value)
    assert ("hf auth login" in message) == ("HF_TOKEN" in message) == (status != 429)
    assert "\n" not in message
