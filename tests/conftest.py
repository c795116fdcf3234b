"""Fixtures that locate the corpus and isolate each test's directories."""

import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def corpus():
    if not os.environ.get("KMQ_CORPUS"):
        pytest.skip("set KMQ_CORPUS to the directory of public test images")
    return Path(os.environ["KMQ_CORPUS"]).resolve()


@pytest.fixture
def tmp_cwd(tmp_path, monkeypatch):
    """Change to an empty temporary directory."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    """Give each test its own cache directory, so that none uses the user's cache."""
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("KMQ_CACHE_DIR", str(directory))
    return directory


@pytest.fixture(autouse=True)
def backup_directory(tmp_path_factory, monkeypatch):
    """Give each test its own backup store, which does not exist yet."""
    directory = tmp_path_factory.mktemp("data") / "backups"
    monkeypatch.setenv("KMQ_BACKUP_DIR", str(directory))
    return directory
