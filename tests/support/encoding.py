"""A request's way through the API's planning and a worker's runner, in this process and with no queue between."""

from functools import cache

import numpy as np

from bonsaiq.api.chat.model import ModelText, ServedModel
from bonsaiq.api.dialects.embeddings import EmbeddingsRequest
from bonsaiq.api.dialects.rerank import RerankRequest
from bonsaiq.models.load import load_model
from bonsaiq.protocol.events import Failed, Vectors
from bonsaiq.queue.routing import Route
from bonsaiq.worker.encode.runner import EncodeRunner
from bonsaiq.worker.model.loading import LoadedModel, build_engine
from bonsaiq.worker.model.memory_plan import plan_memory
from tests.support.paths import DATA


@cache
def reference(name):
    return np.load(DATA / "encoders/references.npz")[name.rpartition("/")[2]]


def cosines(first, second):
    return (first * second).sum(1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)


def served_encoder(model):
    card = model.card
    return ServedModel(ModelText(card), Route(card.name, "fingerprint", 1, 0, (card.context_limit,), task=card.task))


class LocalEncoder:
    def __init__(self, spec, *, threads=1, instruction_set=None):
        model = load_model(str(spec))
        self.plan = plan_memory(model, slots=2, parking_places=1, ctx_size=None, threads=threads, kv_type="q8")
        loaded = LoadedModel(
            build_engine(model, self.plan.capacity, instruction_set), model.card, model.tokenizer, self.plan
        )
        self.runner = EncodeRunner(loaded, model.card.encoder, model.architecture)
        self.served = served_encoder(model)
        self._close = loaded.close

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._close()

    def jobs(self, **body):
        request_type = RerankRequest if "query" in body else EmbeddingsRequest
        return list(request_type.parse({"truncate": True, **body}).plan(self.served).jobs())

    def finish(self, count):
        """The rows of the next so many jobs to end, by their ids."""
        ended = {}
        while len(ended) < count:
            updates = self.runner.step()
            assert updates, "no job is left to run"
            for update in updates:
                for event in update.events:
                    assert not isinstance(event, Failed), event
                    if isinstance(event, Vectors):
                        ended[update.job_id] = np.frombuffer(event.rows, "<f4")
        return ended

    def run(self, **body):
        rows = []
        for job in self.jobs(**body):
            self.runner.start("job", "tenant", job, [])
            rows.append(self.finish(1)["job"].reshape(len(job.texts), -1))
        return np.concatenate(rows)

    def scores(self, pairs, **body):
        return np.array([self.run(query=query, documents=[text], **body).item() for query, text in pairs])
