"""Follow an adviser only while it earns more than the student.

That is the idea of QDagger's weight (Agarwal et al., "Reincarnating Reinforcement Learning", 2022).
Here the lead must stand out from the noise, and the student is let go gently.
"""

import math
from collections import deque
from collections.abc import Sequence

RECENT_EPISODES = 5
"""The student is judged by at least this many, and by twice as many as the adviser played."""
FULL_STRENGTH = 1 / 3
"""From this share of the adviser's first lead up."""
SETTLING = 8
"""Where much more can be earned, the fade takes this many times as long as catching up did."""
LEAST_HASTE = 0.25
"""With no sign that more can be earned, the fade still has this share of that speed."""
WELL_AHEAD = 0.1
"""A student that is ahead by less of the first lead may be a mere copy with a lucky streak."""
LET_GO_BY = 0.4
"""The share of the run after which a student must be free to pass a mediocre adviser."""
NEGLIGIBLE = 0.01
"""A strength that is not worth the time of the advice."""


class ReturnGate:
    """Opens when the student's returns are clearly below the adviser's, and shuts as they catch up.

    `strength` is 1 while a third of the adviser's first lead is left, and then falls with the
    square of what is left, less a standard error.

    The goal sinks over the first part of the run. It goes to the student's own best, because one
    that explores may never catch up. Where single episodes show that much more can be earned, it
    goes to half of the lead, because the way past a mediocre adviser may lead through a dip.

    >>> gate = ReturnGate([9.0, 10.0, 11.0])
    >>> gate.add_episode(1.0, now=10, end=1_000)
    >>> gate.strength
    1.0
    >>> for now in range(20, 80, 10):
    ...     gate.add_episode(10.0, now, end=1_000)
    >>> gate.strength
    0.0

    :param adviser_returns: those of at least two episodes that the adviser played.
    :param settles: also keep a strength that fades with time, until the student is clearly ahead
        by a tenth of the first lead. Off-policy, its values lag behind its actions, and would lead
        it astray if it were let go as soon as it has caught up. The fade is quicker and steeper if
        single episodes show that much more can be earned, which alone makes the risk worth it.
    """

    def __init__(self, adviser_returns: Sequence[float], *, settles: bool = False) -> None:
        if len(adviser_returns) < 2:
            raise ValueError(f"The gate needs at least 2 returns, but got {len(adviser_returns)}.")
        self.adviser = Sample(adviser_returns)
        self.student: Sample | None = None
        """Its latest returns."""
        self.strength = 0.0
        """What to multiply the advice by, from 0 to 1."""
        window = max(RECENT_EPISODES, 2 * len(adviser_returns))
        self._recent: deque[float] = deque(maxlen=window)
        self._longer: deque[float] = deque(maxlen=5 * window)
        self._first_lead = self._opened = 0.0
        self._best_episode, self._best_mean = max(adviser_returns), -math.inf
        self._longest_fade = math.inf if settles else 0.0

    def add_episode(self, episode_return: float, now: float, end: float) -> None:
        """One of the student's, which ended at the step `now` of a run that lasts until `end`."""
        self._recent.append(episode_return)
        adviser = self.adviser
        student = self.student = Sample(self._recent)
        if not self._first_lead:
            self._longer.append(episode_return)
            # The short window alone, looked at again and again, would in time be unlucky.
            if not (adviser.beats(student) and adviser.beats(Sample(self._longer))):
                return
            self._first_lead, self._opened = adviser.mean - student.mean, now
        self._best_episode = max(self._best_episode, episode_return)
        self._best_mean = max(self._best_mean, student.mean)
        strength = self._strength(student, now - self._opened, max(end - self._opened, 1))
        self.strength = strength if strength >= NEGLIGIBLE else 0.0

    def _strength(self, student: Sample, passed: float, planned: float) -> float:
        adviser, lead = self.adviser, self._first_lead
        room = min(2 * (self._best_episode - adviser.mean) / lead, 1)
        waivable = max(adviser.mean - self._best_mean, room * lead / 2)
        goal = adviser.mean - waivable * min(passed / (LET_GO_BY * planned), 1)
        left = (goal - student.mean - adviser.error(student)) / lead
        if student.beats(adviser) and student.mean - adviser.mean > WELL_AHEAD * lead:
            self._longest_fade = 0.0
        elif left <= 0:
            self._longest_fade = min(self._longest_fade, SETTLING * passed)
        haste = room**2  # Luck alone makes a little room, even above a perfect adviser.
        fade = self._longest_fade / max(haste, LEAST_HASTE)
        fade = min(fade, planned * (1 - haste * (1 - LET_GO_BY)))
        return max(
            min(left / FULL_STRENGTH, 1.0) ** 2 if left > 0 else 0.0,
            (1 - passed / fade) ** (1 + 2 * haste) if passed < fade else 0.0,
        )


class Sample:
    """Some returns, to be compared with others by Student's t-test.

    >>> Sample([5, 6, 7]).beats(Sample([1, 2, 3])), Sample([5, 6, 7]).beats(Sample([1, 4, 7]))
    (True, False)
    """

    def __init__(self, returns: Sequence[float]) -> None:
        self.count, self.mean = len(returns), float(sum(returns)) / len(returns)
        self._squares = math.dist(returns, [self.mean] * self.count) ** 2

    def error(self, other: Sample) -> float:
        """The standard error of the difference between the two means."""
        variance = (self._squares + other._squares) / (self.count + other.count - 2)
        # Equal returns may differ by rounding, and then have no spread to compare that with.
        return max(math.sqrt(variance * (1 / self.count + 1 / other.count)), 1e-6 * abs(self.mean))

    def beats(self, other: Sample) -> bool:
        """With about 2.5% of false alarms. False if a return is NaN."""
        quantile = 2 + 4 / (self.count + other.count - 2)
        return self.mean - other.mean > quantile * self.error(other)
