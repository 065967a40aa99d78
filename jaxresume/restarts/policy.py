"""Whether to start training again, as a pure function of how it has ended so far."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass

from jaxresume import messages
from jaxresume.errors import LOST_PEER, Error, Preempted, Refused, Stopped
from jaxresume.supervised import Event

RUN_AGAIN, _STOPPED = Preempted().exit_code, Stopped().exit_code
_FINAL_CODES = (0, Refused.exit_code, _STOPPED, -signal.SIGINT)
_LONGEST_PAUSE_SECONDS = 30


@dataclass(frozen=True)
class Exit:
    """How one training process ended."""

    code: int  # negative for the signal that killed it, as in `subprocess`
    events: frozenset[Event] = frozenset()
    checkpoints: frozenset[int] = frozenset()  # the steps that were found afterwards

    @property
    def shell_code(self) -> int:
        return self.code if self.code >= 0 else 128 - self.code

    @property
    def cause(self) -> str:
        if self.code < 0:
            names = {number.value: number.name for number in signal.Signals}
            return f"training was killed by {names.get(-self.code, f'signal {-self.code}')}"
        return LOST_PEER if self.code == RUN_AGAIN else f"training exited with code {self.code}"

    @property
    def is_crash(self) -> bool:
        """Whether a rerun on this same machine may help.

        Exit code 1 counts as a crash. In the user's code a bug and a temporary fault look the same,
        and only one of the hosts sees the error. After a real bug, the limit ends the restarts.
        """
        if self.code == RUN_AGAIN:
            # A signal, a notice and `max_time` all mean that the machine is to be given back.
            return Event.LOST_PEER in self.events
        return self.code not in _FINAL_CODES and Event.JOIN_TIMED_OUT not in self.events

    @property
    def was_stopping(self) -> bool:
        return bool(self.events & {Event.STOP_REQUEST, Event.STOP_SIGNAL})


@dataclass(frozen=True)
class Restart:
    pause: float
    message: str


@dataclass(frozen=True)
class End:
    code: int
    message: str | None = None


def decide(exits: Sequence[Exit], limit: int) -> Restart | End:
    """What to do after the last of `exits`, with at most `limit` restarts in a row."""
    last = exits[-1]
    if Event.JOIN_TIMED_OUT in last.events and len(exits) > 1:
        return End(RUN_AGAIN, "The other hosts did not come back. Start all hosts again.")
    if not last.is_crash:
        return End(last.shell_code)
    if last.was_stopping:
        return End(
            _STOPPED if Event.STOP_REQUEST in last.events else RUN_AGAIN,
            f"Not starting again: {last.cause} while the run was stopping. The same command "
            "resumes it from its newest checkpoint.",
        )
    used = _restarts_since_a_new_checkpoint(exits)
    if used >= limit:
        # Always exit with 1. After 75 or a kill, a scheduler would restart the job forever.
        # tpu_scripts/lib/worker.sh looks for the first two words.
        return End(
            Error.exit_code,
            f"Giving up: {last.cause}, after {used} restart{'s' * (used != 1)} in a row with no "
            "new checkpoint. Fix the cause, or raise --restarts.",
        )
    pause = min(2**used, _LONGEST_PAUSE_SECONDS)
    return Restart(
        pause,
        f"{last.cause}; restart {len(exits)} in {messages.duration(pause)} "
        f"({used + 1} of at most {limit} with no new checkpoint)",
    )


def _restarts_since_a_new_checkpoint(exits: Sequence[Exit]) -> int:
    # A new checkpoint need not be the highest: a run may go back, after damage or a spike.
    seen, count = exits[0].checkpoints, 0
    for each in exits[1:]:
        count = count + 1 if each.checkpoints <= seen else 0
        seen |= each.checkpoints
    return count
