"""Publishing weights for SGLang servers to load."""

from rollstream.log.topics import Topic
from rollstream.model.loading import named_weights
from rollstream.model.weight_names import Publication, meta_model_of
from rollstream.schemas.records import Promotion
from rollstream.store.tensors import write_tensors
from tests.support.kafka import wait_for_records
from tests.support.records import weights

UPDATE = ["/pause_generation", "/update_weights_from_disk", "/continue_generation"]


def published(model, folder, without=None):
    weights = named_weights(model)
    tensors = dict(Publication(weights, meta_model_of(model)).tensors(weights.get))
    tensors = {name: each.clone() for name, each in tensors.items() if name != without}
    return Promotion(version=1, uri=str(folder), checksum=write_tensors(folder, tensors))


async def publish(log, fields):
    await log.write(Topic.WEIGHTS, weights(fields["version"], []).model_copy(update=fields))


async def noticed(log, words):
    await wait_for_records(log, Topic.METRICS, lambda all: any(words in m.message for m in all))
