import pytest


@pytest.fixture
def records(tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_TRAIN_RECORDS", str(tmp_path / "records"))
    return tmp_path / "records"
