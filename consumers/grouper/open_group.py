"""One group's records so far: joining rewards to trajectories, and trajectories to slots."""

from dataclasses import dataclass, field

from rollstream.schemas.base import MAX_GROUP_SIZE, MAX_GROUP_TOKENS
from rollstream.schemas.errors import BadRecord
from rollstream.schemas.rollouts import Failure, Reward, Trajectory

# Attempts and rewards that never complete a slot must not fill the memory.
MAX_ROLLOUT_IDS = 2 * MAX_GROUP_SIZE


@dataclass
class OpenGroup:
    """Its methods raise BadRecord for a record that they refuse, and then change nothing."""

    first_offset: int
    first_time: float
    size: int | None = None
    slots: dict[int | str, Trajectory | Failure] = field(default_factory=dict)
    _attempts: dict[str, Trajectory | Failure] = field(default_factory=dict)
    _rewards: dict[str, Trajectory | Reward] = field(default_factory=dict)
    _tokens: int = 0

    @property
    def complete(self) -> bool:
        return len(self.slots) == self.size

    @property
    def weight(self) -> int:
        """In tokens, with a share for its bookkeeping that also bounds how many can be open."""
        return self._tokens + 5_000

    @property
    def rewards(self) -> dict[str, float | None]:
        """By every rollout id that was seen."""
        known = {rollout: record.reward for rollout, record in self._rewards.items()}
        return dict.fromkeys(self._attempts) | known

    def add(self, record: Trajectory | Failure | Reward) -> bool:
        """Returns False for an exact repeat."""
        if isinstance(record, Reward):
            return self._add_reward(record)
        if record.rollout in self._attempts:
            return False
        tokens = record.bulk if isinstance(record, Trajectory) else 0
        self._check_attempt(record, tokens)
        self.size = record.group_size
        self._tokens += tokens
        self._attempts[record.rollout] = record
        if isinstance(record, Trajectory) and record.reward is not None:
            self._rewards.setdefault(record.rollout, record)
        self._fill_slot(record.rollout)
        return True

    def _add_reward(self, record: Reward) -> bool:
        if first := self._rewards.get(record.rollout):
            if first.reward == record.reward:
                return False
            detail = f"rollout {record.rollout} already has the reward {first.reward}"
            raise BadRecord("second_reward", detail)
        if len(self._rewards) >= MAX_ROLLOUT_IDS:
            raise BadRecord("too_large", f"a group takes at most {MAX_ROLLOUT_IDS:,} rewards")
        self._rewards[record.rollout] = record
        self._fill_slot(record.rollout)
        return True

    def _check_attempt(self, record: Trajectory | Failure, tokens: int) -> None:
        if self.size not in (None, record.group_size):
            detail = f"its group_size is {record.group_size}, and the group's is {self.size}"
            raise BadRecord("invalid", detail)
        if record.slot is not None and record.slot >= record.group_size:
            raise BadRecord("invalid", f"a group of {record.group_size} has no slot {record.slot}")
        if record.slot in self.slots:
            raise BadRecord("second_attempt", f"slot {record.slot} is already filled")
        if len(self._attempts) >= MAX_ROLLOUT_IDS or self._tokens + tokens > MAX_GROUP_TOKENS:
            limits = f"{MAX_ROLLOUT_IDS:,} attempts and {MAX_GROUP_TOKENS:,} tokens"
            raise BadRecord("too_large", f"a group takes at most {limits}")

    def _fill_slot(self, rollout: str) -> None:
        attempt, score = self._attempts.get(rollout), self._rewards.get(rollout)
        if isinstance(attempt, Trajectory):
            if score is None:
                return
            joined = {"reward": score.reward, "reward_parts": score.reward_parts}
            attempt = attempt.model_copy(update=joined)
        if attempt is not None:
            self.slots.setdefault(rollout if attempt.slot is None else attempt.slot, attempt)
