import asyncio
import threading

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kbgate.errors import KbgateError
from kbgate.model import classifier as classifier_module
from kbgate.model.classifier import Classifier
from kbgate.pipelines.opening import InferenceConfig
from kbgate.pipelines.serving import batching, inference, transport
from kbgate.pipelines.serving.inference import BatchProcessor
from kbgate.pipelines.serving.schemas import LinkRequest, Name, ParseRequest, PredictRequest, RequestError
from kbgate.pipelines.serving.snapshots import ServingSnapshot
from tests.serving.fixtures import build_joint_classifier

TEXTS = st.lists(st.sampled_from(["搜索雾港来信", "播放纸月亮", "明天天气怎么样", ""]), max_size=3)
NAMES = st.sampled_from([(), (), (Name(name="雾港来信", type="song"),), (Name(name="雾港来信", type="novel"),)])
REQUESTS = st.builds(LinkRequest, texts=TEXTS, names=NAMES) | st.builds(
    PredictRequest, texts=TEXTS, names=NAMES, entities=st.booleans(), task=st.sampled_from([None, None, "unknown"])
)


@pytest.fixture(scope="module")
def processor(trained):
    return BatchProcessor(ServingSnapshot(Classifier.load(trained / "model"), InferenceConfig()))


@pytest.fixture
def joint_snapshot(model):
    return ServingSnapshot(build_joint_classifier(Classifier.load(model)), InferenceConfig())


def serialize_outcome(outcome):
    if isinstance(outcome, RequestError):
        return outcome.status, str(outcome)
    return orjson.loads(outcome.body)


@settings(max_examples=40)
@given(st.lists(REQUESTS, max_size=8))
def test_batched_requests_match_individual_requests(processor, requests):
    expected = [serialize_outcome(processor.process_requests([request])[0]) for request in requests]
    assert list(map(serialize_outcome, processor.process_requests(requests))) == expected


def test_sliced_request_matches_unsliced_request(processor, monkeypatch):
    request = PredictRequest(texts=["播放纸月亮", "", "红烧肉的做法，" * 20, "明天天气怎么样", "搜索青瓷记"])
    expected = serialize_outcome(processor.process_requests([request])[0])
    monkeypatch.setattr(inference, "MAX_SLICE_SIZE", 40)
    assert serialize_outcome(processor.process_requests([request])[0]) == expected
    assert [result["text"] for result in expected["results"]] == request.texts


@pytest.mark.parametrize("languages", [("zh", "ja"), ("en", "es")])
def test_joint_model_of_similar_scripts_starts_without_default_language(model, languages):
    snapshot = ServingSnapshot(build_joint_classifier(Classifier.load(model), languages), InferenceConfig())
    [outcome] = BatchProcessor(snapshot).process_requests([PredictRequest(texts=["播放纸月亮"], language=languages[1])])
    assert serialize_outcome(outcome)["results"][0]["predictions"]["domain"]["label"] == "music"


@pytest.mark.parametrize(("error_type", "status"), [(KbgateError, 502), (ValueError, 500)])
def test_failed_request_is_isolated_and_its_text_is_not_logged(model, caplog, error_type, status):
    class FailingProvider:
        name = "failing"

        def link_many(self, texts):
            if any("私事" in text for text in texts):
                raise error_type(texts)
            return [[] for _ in texts]

    processor = BatchProcessor(
        ServingSnapshot(Classifier.load(model, providers=[FailingProvider()]), InferenceConfig())
    )
    requests = [PredictRequest(texts=[text]) for text in ("播放纸月亮", "私事", "红烧肉的做法")]
    first, second, third = processor.process_requests(requests)
    labels = [serialize_outcome(response)["results"][0]["prediction"]["label"] for response in (first, third)]
    assert labels == ["music", "cookbook"]
    assert second.status == status
    assert "A request failed" in caplog.text
    assert "私事" not in caplog.text


def test_joint_model_validates_and_applies_language_and_task(joint_snapshot):
    texts = ["播放纸月亮"]
    requests = [
        PredictRequest(texts=texts),
        PredictRequest(texts=texts, task="intent", language="en"),
        PredictRequest(texts=texts, language="fr"),
        PredictRequest(texts=["음악 틀어줘"]),
        ParseRequest(text=texts[0]),
    ]
    outcomes = BatchProcessor(joint_snapshot).process_requests(requests)
    all_tasks, one_task, french, korean, parsed = map(serialize_outcome, outcomes)
    assert list(all_tasks["results"][0]["predictions"]) == ["domain", "intent"]
    assert one_task["results"][0]["prediction"]["label"] == "music"
    assert french == (422, "This model has no language 'fr'. Pass one of: zh, en.")
    assert korean == (422, "Cannot infer the language of a text from its script. Pass language, one of: zh, en.")
    assert parsed == (422, "A Rasa response needs one task. Pass one of: domain, intent.")
    outcome = BatchProcessor(joint_snapshot, task="domain").process_requests(requests)[-1]
    assert serialize_outcome(outcome)["intent"]["name"] == "music"


@pytest.mark.parametrize("explain", [False, True])
def test_language_of_each_text_is_inferred_once(joint_snapshot, monkeypatch, explain):
    inferred_texts, infer_languages = [], classifier_module.infer_languages

    def record_texts(texts, languages):
        inferred_texts.extend(texts)
        return infer_languages(texts, languages)

    monkeypatch.setattr(classifier_module, "infer_languages", record_texts)
    texts = ["播放纸月亮", "음악 틀어줘", "红烧肉的做法", "play paper moon"]
    requests = [PredictRequest(texts=texts[:3], explain=explain), PredictRequest(texts=texts[3:], explain=explain)]
    response, _ = BatchProcessor(joint_snapshot).process_requests(requests)
    assert inferred_texts == texts
    results = serialize_outcome(response)["results"]
    assert [result["predictions"]["domain"]["abstain"] for result in results] == [False, True, False]


def submit_while_blocked(max_queue, request_count):
    """Submit requests while the first batch blocks. Return the batch sizes and the errors raised meanwhile."""
    batch_sizes, entered, released = [], threading.Event(), threading.Event()

    def process_batch(requests, _is_cancelled):
        batch_sizes.append(len(requests))
        entered.set()
        released.wait(60)
        return [request.texts for request in requests]

    async def submit_requests():
        batcher = batching.Batcher(process_batch, max_queue, lambda _change: None)
        tasks = []
        for index in range(request_count):
            tasks.append(asyncio.create_task(batcher.submit_request(LinkRequest(texts=[str(index)]), 16)))
            await (asyncio.sleep(0) if index else asyncio.to_thread(entered.wait))
        errors = [task.exception() for task in tasks if task.done()]
        released.set()
        responses = await asyncio.gather(*(task for task in tasks if not task.done()))
        assert responses == [[str(index)] for index in range(len(responses))]
        assert await batcher.submit_request(LinkRequest(texts=["later"] * 9), 16) == ["later"] * 9
        return errors

    return batch_sizes, asyncio.run(submit_requests())


def test_queued_requests_share_batch_and_queue_is_bounded():
    batch_sizes, errors = submit_while_blocked(max_queue=5, request_count=9)
    assert batch_sizes == [1, 5, 1]
    assert [error.status for error in errors] == [503] * 3
    assert asyncio.run(transport.handle_request_error(None, errors[0])).headers["retry-after"] == "1"


def test_queue_rejects_requests_after_max_delay(monkeypatch):
    monkeypatch.setattr(batching, "MAX_QUEUE_DELAY_SECONDS", -1)
    batch_sizes, errors = submit_while_blocked(max_queue=100, request_count=4)
    assert (batch_sizes, len(errors)) == ([1, 1, 1], 2)
