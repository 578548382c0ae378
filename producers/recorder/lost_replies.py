"""Which replies never reached the agent, from what the log says about the requests.

A lost reply must not earn the reward of its retry, and a request that is repeated on purpose, as in
a vote, must still be trained. docs/reference/gateway.md lists the evidence, from the surest down.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from rollstream.schemas.conversations import Attempt, Rating, Turn

_FAILED = "the client hung up, or the reply could not be written"
_RETRIED = "the client retried the request: if it timed out, raise its timeout"
_AMONG_SEVERAL = "the client retried one of several equal requests, and it may be this one"
_RESTARTED = "its gateway stopped, and the next one got the same request"
_REPLACED = "the same request came again, and the conversation went on from the newer reply"


@dataclass(eq=False)
class _LoggedRequest:
    attempt: Attempt
    turns: list[Turn] = field(default_factory=list)
    """One for each choice. A call that failed early has none."""
    failed: bool = False
    held: bool = False
    """A later history holds its reply, or one with the same words."""
    received: bool = False
    """There is proof that it arrived."""
    retried: bool = False
    lost: str | None = None

    @property
    def ended(self) -> float:
        return max((turn.time for turn in self.turns), default=self.attempt.began)

    def lose(self, why: str) -> None:
        if not self.received:
            self.lost = self.lost or why


def lost_replies(
    turns: Iterable[Turn],
    failed: Iterable[Attempt],
    held: Collection[str],
    ratings: Mapping[str, Rating],
) -> dict[str, str]:
    """By the id of each turn that is taken for lost, the reason."""
    calls = {attempt.id: _LoggedRequest(attempt, failed=True) for attempt in failed}
    for turn in turns:
        if turn.attempt:
            calls.setdefault(turn.attempt.id, _LoggedRequest(turn.attempt)).turns.append(turn)
    by_request: dict[str, list[_LoggedRequest]] = defaultdict(list)
    for call in sorted(calls.values(), key=lambda call: (call.attempt.began, call.attempt.id)):
        by_request[call.attempt.request].append(call)
    for equal in by_request.values():
        _note_proofs(equal, held, ratings)
        _blame_retries(equal)
    _blame_replacements(
        [[call for call in equal if not call.lost] for equal in by_request.values()]
    )
    return {turn.id: call.lost for call in calls.values() if call.lost for turn in call.turns}


def _note_proofs(
    equal: list[_LoggedRequest], held: Collection[str], ratings: Mapping[str, Rating]
) -> None:
    digests = Counter(
        digest for call in equal for digest in {m for t in call.turns for m in t.marks}
    )
    for call, repeat in zip(equal, [*equal[1:], None], strict=True):
        quoted = [turn for turn in call.turns if turn.id in held]
        rated = [ratings[turn.id] for turn in call.turns if turn.id in ratings]
        call.held = bool(quoted)
        call.received = (
            any(all(digests[digest] == 1 for digest in turn.marks) for turn in quoted)
            or any(rating.by_id for rating in rated)
            # Somebody judged it, and then asked again.
            or any(repeat and rating.time < repeat.attempt.began for rating in rated)
        )
        if call.failed:
            call.lose(_FAILED)


def _blame_retries(equal: list[_LoggedRequest]) -> None:
    for index, call in enumerate(equal[1:], 1):
        attempt, before = call.attempt, equal[index - 1]
        if attempt.keyed:
            before.lose(_RETRIED)
        elif attempt.retries:
            earlier = [c for c in equal[:index] if c.attempt.retries < attempt.retries]
            _blame_one_of([each for each in earlier if not each.retried])
        elif before.turns and before.ended < attempt.gateway_began:
            before.lose(_RESTARTED)


def _blame_one_of(earlier: list[_LoggedRequest]) -> None:
    """Blames the call that a retry repeats: the latest, or any that ran at the same time."""
    most = max((call.attempt.retries for call in earlier), default=0)
    earlier = [call for call in earlier if call.attempt.retries == most]
    if known := next((call for call in reversed(earlier) if call.failed), None):
        known.retried = True
        return
    together: list[_LoggedRequest] = []
    for call in reversed(earlier):
        if not together or call.ended > together[-1].attempt.began:
            together.append(call)
    suspects = [call for call in together if not call.received]
    for call in suspects:
        call.lose(_RETRIED if len(suspects) == 1 else _AMONG_SEVERAL)
    if suspects:
        suspects[0].retried = True


def _blame_replacements(requests: list[list[_LoggedRequest]]) -> None:
    """Blames a reply that a later, equal request replaced."""
    # Three equal requests are a vote. So are two, if the agent ever kept an older reply.
    if any(not equal[-1].held and any(call.held for call in equal) for equal in requests if equal):
        return
    for older, newer in (equal for equal in requests if len(equal) == 2):
        if newer.held and not older.held and older.ended <= newer.attempt.began:
            older.lose(_REPLACED)
