"""Cutting the last writes off a stopped broker's segment files."""

_HEAD = 12  # a batch begins with its first offset and the length of the rest


def cut(kafka_folder, topic, batches):
    """Takes that many batches off each partition. On `weights`, a commit's marker is one too."""
    data = kafka_folder / "data"
    partitions = [each for each in data.glob(f"{topic}-*") if each.name[len(topic) + 1].isdigit()]
    assert partitions, topic
    for partition in partitions:
        _cut_partition(partition, batches)
    # As after a crash, so that the broker looks at its files.
    for name in (".kafka_cleanshutdown", "recovery-point-offset-checkpoint"):
        (data / name).unlink(missing_ok=True)


def _cut_partition(folder, batches):
    for segment in sorted(folder.glob("*.log"), reverse=True):
        content, starts, at = segment.read_bytes(), [], 0
        while at < len(content):
            starts.append(at)
            at += _HEAD + int.from_bytes(content[at + 8 : at + _HEAD])
        if batches < len(starts):
            segment.write_bytes(content[: starts[-batches]] if batches else content)
            return
        batches -= len(starts)
        for file in folder.glob(f"{segment.stem}.*"):
            file.unlink()
