"""What each sink holds, read as its own tools would."""

import json
import struct
import urllib.request

from prometheus_client.parser import text_string_to_metric_families
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def tensorboard_curves(run):
    (folder,) = (run / "sinks/tensorboard").iterdir()
    events = EventAccumulator(str(folder), purge_orphaned_data=False).Reload()
    return {
        tag: [(each.step, each.value) for each in events.Scalars(tag)]
        for tag in events.Tags()["scalars"]
    }


def wandb_records(run):
    """Of the parts that `wandb sync` is given. Each file is in LevelDB's log format."""
    from wandb.proto.wandb_internal_pb2 import Record

    for file in sorted(run.glob("sinks/wandb/*/part-*/wandb/offline-run-*/*.wandb")):
        data, at, whole = file.read_bytes(), 7, b""
        while at + 7 <= len(data):
            if (left := -at % 32768) and left < 7:
                at += left
                continue
            _, size, kind = struct.unpack_from("<IHB", data, at)
            whole += data[at + 7 : (at := at + 7 + size)]
            if kind in (1, 4):  # a whole record, or its last piece
                yield Record.FromString(whole)
                whole = b""


def wandb_curves(run):
    curves = {}
    axes = {}
    for record in wandb_records(run):
        axes[record.metric.glob_name] = record.metric.step_metric
        items = record.history.item
        row = {each.key or each.nested_key[0]: json.loads(each.value_json) for each in items}
        for name in filter(lambda name: "/" in name, row):
            axis = axes[name.partition("/")[0] + "/*"]
            curves.setdefault(name, []).append((row[axis], row[name]))
    return curves


def scrape(port, key):
    """Empty while nothing listens, or if the key is refused."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.addheaders = [("Authorization", f"Bearer {key}")]
    try:
        with direct.open(f"http://127.0.0.1:{port}/metrics", timeout=10) as reply:
            families = text_string_to_metric_families(reply.read().decode())
    except OSError:
        return {}
    return {(s.name, s.labels["name"]): s.value for family in families for s in family.samples}
