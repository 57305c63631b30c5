"""Spares each test of the pages two costs that it does not test: publishing the catalogue, and compiling the pages."""

import sqlite3
from contextlib import closing
from functools import cache

import pytest
from flask import Flask
from jinja2 import FileSystemBytecodeCache

from chatplate.services.registry import Registry
from chatplate.services.version_reads import publish_catalogue
from chatplate.settings import Settings


@cache
def _prepared(folder):
    store = Registry(Settings(home=folder)).store
    publish_catalogue(store)
    store.engine.dispose()
    return store.engine.url.database


@pytest.fixture(autouse=True)
def warm_start(own_settings, monkeypatch, tmp_path_factory):
    """It acts on the tests of any module that imports it."""
    folder = tmp_path_factory.getbasetemp() / "warm-start"
    with (
        closing(sqlite3.connect(_prepared(folder))) as prepared,
        closing(sqlite3.connect(Settings().in_home("store.sqlite"))) as own,
    ):
        prepared.backup(own)
    monkeypatch.setattr(Flask, "jinja_options", {"bytecode_cache": FileSystemBytecodeCache(folder)})
