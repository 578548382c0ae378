"""Turns ratings into the return of each turn. Among several agents, each role has its own."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from statistics import mean

from rollstream.producers.recorder.turn_tree import Node
from rollstream.schemas.conversations import Rating
from rollstream.schemas.rollouts import MAX_REWARD

Role = str | None


@dataclass(frozen=True)
class Returns:
    by_turn: dict[Node, float]
    """Of the turns that are trained, in their order."""
    total: float
    """The sum of the ratings. With roles, the mean of the roles' sums."""
    by_role: dict[str, float]
    unrewarded: list[Role]
    """The roles that no rating reached, with None for turns that name none. They are context."""

    def own_return(self, node: Node) -> float | None:
        """A turn's return, or None where the trajectory's own reward says as much."""
        usual = self.by_role.get(node.turn.role or "", self.total)
        return None if self.by_turn[node] == usual else self.by_turn[node]


def compute_returns(
    nodes: Sequence[Node], ratings: Mapping[str, Rating], discount: float
) -> Returns:
    if not ratings:
        return Returns(dict.fromkeys(nodes, 0.0), 0.0, {}, [])
    rated, turns = ratings_by_role(nodes, ratings), defaultdict(list)
    for node in nodes:
        turns[node.turn.role].append(node)
    returns: dict[Node, float] = {}
    for role, own in rated.items():
        returns |= turn_returns(turns[role], own, discount)
    sums = {
        role: bounded(sum(r.reward or 0.0 for r in own.values())) for role, own in rated.items()
    }
    by_role = {role: total for role, total in sums.items() if role}
    return Returns(
        {node: returns[node] for node in nodes if node in returns},
        mean(by_role.values()) if by_role else sums.get(None, 0.0),
        by_role,
        [role for role in turns if role not in rated],
    )


def ratings_by_role(
    nodes: Sequence[Node], ratings: Mapping[str, Rating]
) -> dict[Role, dict[str, Rating]]:
    """Each role's share of a rating, as a plain rating of that role's latest turn up to there."""
    found: dict[Role, dict[str, Rating]] = defaultdict(dict)
    latest: dict[Role, str] = {}
    for node in nodes:
        latest[node.turn.role] = node.turn.id
        if (rating := ratings.get(node.turn.id)) is None:
            continue
        for role, turn in latest.items():
            if (reward := rating.of(role)) is None:
                continue
            by_id = rating.by_id and turn == node.turn.id
            if earlier := found[role].get(turn):
                reward, by_id = bounded(reward + (earlier.reward or 0.0)), earlier.by_id
            own = {"turn": turn, "reward": reward, "role_rewards": None, "by_id": by_id}
            found[role][turn] = rating.model_copy(update=own)
    return dict(found)


def require_every_role(rewards: Collection[str], roles: Collection[str]) -> None:
    """Checks the keys of a map of rewards by role. Raises ValueError, worded to follow a verb."""
    named = ", ".join(f"{key!r:.80}" for key in list(rewards)[:8]) or "nobody"
    if "reward" in rewards:
        raise ValueError(
            f"both a total and rewards by role ({named}): give one number for all, or one for each"
        )
    if missing := [role for role in roles if role not in rewards]:
        raise ValueError(
            f"rewards for {named}, and none for the role {missing[0]!r}: every role that made a "
            "call needs one. Named parts that all roles share need their total under 'reward'"
        )


def unrewarded_in_words(roles: Sequence[Role]) -> str:
    named = (f"the role {role!r}" if role else "the calls that name no role" for role in roles[:8])
    return " and ".join(named)


def turn_returns(
    nodes: Sequence[Node], ratings: Mapping[str, Rating], discount: float
) -> dict[Node, float]:
    """A turn earns its own reward and, discounted, those of the turns after it in time.

    Replies to one prompt are rivals. One that was rated and then replaced passes its rating to no
    other turn, and where a rating names one by its id, its unrated rivals are left out.
    """
    chosen = {n.turn.prompt_digest for n in nodes if (r := ratings.get(n.turn.id)) and r.by_id}
    returns, later = {}, 0.0
    asked_again: set[str] = set()
    for node in reversed(nodes):
        prompt, rating = node.turn.prompt_digest, ratings.get(node.turn.id)
        own = (rating and rating.reward) or 0.0
        if rating and prompt in asked_again:
            returns[node] = own
        elif rating or prompt not in chosen:
            later = returns[node] = bounded(own + discount * later)
            if prompt:
                asked_again.add(prompt)
    return dict(reversed(returns.items()))


def bounded(reward: float) -> float:
    return max(-MAX_REWARD, min(reward, MAX_REWARD))
