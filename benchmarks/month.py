"""A simulated month of spot machines for configs/llama_1b.yaml on 8 devices, with `every: auto`.

Nothing is trained. Lives are drawn with a mean of one hour, and each save is timed by the product's
own function. The figure is the time in steps that were kept, over the time that machines are held.
None of the costs was measured on such a machine; each is printed with where it comes from.
"""

import random
from dataclasses import astuple, dataclass, replace

from jaxresume.run.saving.costs import STEPS_IN_FLIGHT
from jaxresume.run.saving.interval import Life, SaveCost, best_interval

MONTH, MEAN_LIFE, TARGET, SEEDS = 30 * 86400, 3600, 0.95, range(5)
PARAMETERS, TOKENS = 1.236e9, 8 * 8192
STATE_MB = 12 * PARAMETERS / 1e6  # float32 weights and AdamW's two moments
STEP_FLOPS = TOKENS * (6 * PARAMETERS + 12 * 16 * 2048 * 8192)

# Seconds, and their source. "H200" and "measured" refer to docs/performance.md.
STATED = {
    "boot": (
        60,
        "assumed: from getting the machine to the command, with the packages in its image",
    ),
    "launch": (20, "assumed: imports, starting the devices, opening the data in a bucket"),
    "restore": (STATE_MB / 512 * 0.55, "H200: 0.55 s for 512 MB from a disk, scaled by size"),
    "cold_compile": (240, "measured: the TPU compiler takes four minutes of one core"),
    "warm_compile": (15, "assumed: tracing the step, and loading it from the cache"),
    "step": (STEP_FLOPS / (8 * 197e12 * 0.45), "assumed: a v5e-8 at 45% MFU, as MaxText reports"),
    "save_cost": (
        STATE_MB / 8 / 512 * 0.032 + 1,
        "H200: a pause of 32 ms for 512 MB a device, scaled; plus Orbax's 1 s of processor time",
    ),
    "save": (STATE_MB / 512 * 1.49, "H200: 1.49 s for 512 MB to a disk, scaled by size"),
    "leave": (5, "assumed: from the stop's commit until the machine is given back"),
}


@dataclass(frozen=True)
class Costs:
    boot: float
    launch: float
    restore: float
    cold_compile: float
    warm_compile: float
    step: float
    save_cost: float
    save: float
    leave: float


@dataclass(frozen=True)
class Case:
    costs: Costs
    notice_share: float = 0.5
    notice_seconds: float = 30
    warm_cache: bool = True
    every: float | None = None  # None is auto


@dataclass
class Spent:
    useful: float = 0.0
    startup: float = 0.0
    saves: float = 0.0
    again: float = 0.0


def live(case: Case, seconds: float, has_notice: bool, lives: list[Life], spent: Spent) -> None:
    """Add one life to `spent` and to `lives`."""
    costs, has_saved = case.costs, spent.useful > 0
    compiling = costs.warm_compile if case.warm_cache and lives else costs.cold_compile
    start = costs.boot + costs.launch + max(costs.restore * has_saved, compiling)
    stop = seconds
    if has_notice:  # It is heard within a second, and the steps in flight end.
        stop = min(seconds, seconds - case.notice_seconds + 1 + STEPS_IN_FLIGHT * costs.step)
    if stop <= start:
        spent.startup += seconds
        return
    now, durable_at, trained, kept, saving = start, start, 0.0, 0.0, 0.0
    while True:
        known = SaveCost(costs.save_cost, costs.save) if has_saved or saving else None
        every = case.every or best_interval(known, [*lives, Life(now - start)]).seconds
        begins = max(now + every, durable_at)
        if begins + costs.save_cost >= stop:
            break
        trained += begins - now
        now, durable_at = begins + costs.save_cost, begins + costs.save
        saving += costs.save_cost
        kept = trained if durable_at <= seconds else kept
    trained += stop - now
    saved_at = max(stop, durable_at) + costs.save  # A save that is running goes first.
    is_saved = has_notice and saved_at <= seconds
    held = min(seconds, saved_at + costs.leave) if is_saved else seconds
    kept = trained if is_saved else kept
    spent.useful += kept
    spent.startup += start
    spent.saves += saving + held - stop
    spent.again += trained - kept
    lives.append(Life(stop - start, lost_work=not is_saved))


def month(case: Case, seed: int) -> list[float]:
    """The shares of the held time, in the order of `Spent`."""
    chance, spent, lives, elapsed = random.Random(seed), Spent(), [], 0.0
    while elapsed < MONTH:
        seconds, draw = chance.expovariate(1 / MEAN_LIFE), chance.random()
        live(case, seconds, draw < case.notice_share, lives, spent)
        elapsed += seconds
        del lives[:-100]
    return [part / sum(astuple(spent)) for part in astuple(spent)]


def show(name: str, case: Case) -> None:
    months = sorted(month(case, seed) for seed in SEEDS)
    useful, startup, saves, again = months[len(months) // 2]
    print(
        f"  {name:44}{useful:7.1%} ({months[0][0]:.1%} to {months[-1][0]:.1%}){startup:9.1%}"
        f"{saves:7.1%}{again:12.1%}  {'holds' if useful >= TARGET else 'MISSED'}",
        flush=True,
    )


def main() -> None:
    print(f"\nA month of lives of one hour on average; a state of {STATE_MB / 1000:.1f} GB")
    for name, (seconds, source) in STATED.items():
        print(f"  {name.replace('_', ' '):14}{seconds:6.1f} s  {source}")
    costs = Costs(**{name: seconds for name, (seconds, _) in STATED.items()})
    doubled = Costs(*(2 * seconds for seconds in astuple(costs)))
    usual = Case(costs)
    title = f"The median of {len(SEEDS)} seeds; target {TARGET:.0%}"
    print(f"\n{title:46}{'useful':>7}{'start-up':>26}{'saves':>7}{'made again':>12}")
    show("warm cache; half get a notice of 30 s", usual)
    for share in (0, 0.5, 1):
        show(f"{share:.0%} get a notice of 120 s", Case(costs, share, notice_seconds=120))
    print("As the first line, but:")
    show("a save costs only its pause", Case(replace(costs, save_cost=costs.save_cost - 1)))
    show("saves at 1 GB/s, which fit the notice", Case(replace(costs, save=STATE_MB / 1000)))
    show("cold cache", replace(usual, warm_cache=False))
    show("every: 10m", replace(usual, every=600))
    show("2 minutes to install on each machine", Case(replace(costs, boot=costs.boot + 120)))
    show("every cost doubled", Case(doubled))
    show("every cost doubled; notices of 120 s", Case(doubled, notice_seconds=120))
    show("every cost doubled; cold cache", Case(doubled, warm_cache=False))


if __name__ == "__main__":
    main()
