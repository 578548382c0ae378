from types import SimpleNamespace

from rollstream.engines.local import engine


def test_threads_follow_the_free_cores_between_half_and_all(monkeypatch):
    state = SimpleNamespace(now=0.0, usable=0.0, threads=8)
    monkeypatch.setattr(engine, "time", SimpleNamespace(monotonic=lambda: state.now))
    monkeypatch.setattr(engine, "_usable_seconds", lambda: state.usable)
    setter = {"set_num_threads": lambda count: setattr(state, "threads", count)}
    monkeypatch.setattr(
        engine, "torch", SimpleNamespace(get_num_threads=lambda: state.threads, **setter)
    )
    share, chosen = engine.ThreadShare(), []
    for seconds, free_cores in [(0.01, 0), (1, 6.1), (1, 1), (2, 16)]:
        state.now += seconds
        state.usable += seconds * free_cores
        share.adapt()
        chosen.append(state.threads)
    assert chosen == [8, 6, 4, 8]
