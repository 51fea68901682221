import pytest

from stepwiser_jax.model import huggingface
from stepwiser_jax.runtime.errors import UserError
from tests.server import serving


@pytest.mark.parametrize(("answer", "status"), [(503, 75), (404, 2)])
def test_a_hub_that_is_down_is_no_mistake_of_the_users(monkeypatch, tmp_path, answer, status):
    monkeypatch.setattr("time.sleep", lambda _: None)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with serving(lambda _: (answer, "")) as (url, _):
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", url)
        with pytest.raises(UserError, match="Hub failed") as caught:
            huggingface.fetch("owner/name")
    assert caught.value.status == status
