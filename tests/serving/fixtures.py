"""Fixtures shared by the serving, CLI and evaluation tests: a trained model, its knowledge base and a browser."""

import shutil
from dataclasses import replace

import pytest

from kbgate.atomic_io import write_atomically
from kbgate.files.corpus import Example
from kbgate.model.classifier import Classifier
from kbgate.pipelines.train import train
from kbgate.training.settings import Settings
from tests import tiny

CHROMIUM_FLAGS = ("--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update")
LANGUAGES = ("zh", "ja")
# Searches for novels that are absent from the training rows. Adding these texts as song names misroutes them.
HARMFUL_NAMES = [f"搜索{name}" for name in tiny.get_names("ja")["novel"]]
ROWS = [*tiny.build_examples(), *(Example(text, "novel") for text in HARMFUL_NAMES)]


def build_joint_classifier(classifier, languages=("zh", "en")):
    """Return a joint classifier whose tasks, domain and intent, both copy the task of ``classifier``."""
    [task] = classifier.model.tasks.values()
    task = replace(task, calibrations=dict.fromkeys(languages, task.calibrations["any"]))
    model = replace(classifier.model, languages=languages, tasks={"domain": task, "intent": task})
    return Classifier(model, classifier.linker)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A read-only directory with rows.csv, kb.sqlite and a model."""
    directory = tmp_path_factory.mktemp("trained")
    kb = tiny.build_kb(directory / "kb.sqlite", LANGUAGES)
    train(tiny.write_corpus(directory / "rows.csv"), directory / "model", kb=kb.path, settings=Settings(preset="fast"))
    return directory


@pytest.fixture(scope="session")
def other_model(trained):
    """A second read-only model for the knowledge base in ``trained``."""
    settings = Settings(preset="fast", seed=1)
    return train(trained / "rows.csv", trained / "other_model", kb=trained / "kb.sqlite", settings=settings).model


def install_model(source, directory):
    """Replace ``directory`` with a copy of the model ``source`` in the way that training does, and return it."""
    with write_atomically(directory) as temporary_path:
        shutil.copytree(source, temporary_path)
    return directory


def retarget_symlink(link, target):
    link.with_name("next").symlink_to(target)
    link.with_name("next").replace(link)


@pytest.fixture
def model(trained):
    return trained / "model"


@pytest.fixture
def rows(tmp_path):
    return tiny.write_corpus(tmp_path / "rows.csv", ROWS)


@pytest.fixture
def kb(tmp_path):
    """A mutable knowledge base with the same contents as the model's, at version 1."""
    return tiny.build_kb(tmp_path / "kb.sqlite", LANGUAGES)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)


@pytest.fixture
def page(browser):
    """A browser page that fails the test on a script error, a dialog or a non-local request."""
    page, errors = browser.new_page(), []
    page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
    page.on("pageerror", errors.append)
    page.route(
        lambda url: not url.startswith(("file:", "http://127.0.0.1:")),
        lambda route: (errors.append(route.request.url), route.abort()),
    )
    yield page
    page.close()
    assert errors == []
