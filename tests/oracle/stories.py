"""A story is a suite, and what is done with it. Each follows from a seed."""

import random
from dataclasses import dataclass, replace

from oracle.ingredients import INGREDIENTS, OUTCOMES

# It is no option of the command, but a state of the machine.
SHORT_OF_MEMORY = "(short of memory)"
# Each with how often a run has it. A later option wins over an earlier one.
MODES = {
    ("-j2",): 0.5,
    ("--split",): 0.2,
    ("--isolate=test",): 0.1,
    ("--isolate=slot",): 0.2,
    ("--start=spawn",): 0.05,
    ("--preload=auto",): 0.05,
    ("--skip-shutdown",): 0.1,
    ("--lead=always",): 0.1,
    ("--no-worker-id",): 0.08,
    ("--retries=1",): 0.2,
    ("--retries=2",): 0.05,
    ("--retry-on=startup,crash,timeout,sticky,failure", "--retry-delay=0.2"): 0.05,
    ("--retry-match=.", "--retry-on=failure"): 0.03,
    ("--repeat=2",): 0.05,
    ("--wrapper=env",): 0.04,
    ("--processes-per-device=2",): 0.1,
    ("--maxfail=1",): 0.05,
    ("--no-prescan",): 0.05,
    ("--restart-on=ZeroDivisionError",): 0.05,
    ("--child-stacks",): 0.05,
    ("--memory-budget=1G",): 0.04,
    ("-j2", SHORT_OF_MEMORY): 0.08,
    ("--cluster",): 0.04,
}
SELECTIONS = (("-m", "slow"), ("-m", "not slow"), ("-k", "first or it"))
_SIGNALS = ("SIGKILL", "SIGKILL", "SIGINT", "SIGTERM")


@dataclass(frozen=True)
class Run:
    options: tuple = ()
    selection: tuple = ()
    lane: str = ""
    # The flaky tests fail once.
    is_unlucky: bool = False
    shards: int = 0


@dataclass(frozen=True)
class Edit:
    """Breaks a part, or mends it."""

    part: int


@dataclass(frozen=True)
class Kill:
    """Sends the runner this signal when this share of the tests has started, or of its time."""

    run: Run
    signal: str
    share: float
    is_by_the_clock: bool = False


@dataclass(frozen=True)
class EarlyInterrupt:
    imports: int


@dataclass(frozen=True)
class SizeLimit:
    size: int


@dataclass(frozen=True)
class Story:
    parts: tuple
    steps: tuple
    is_in_shared_memory: bool = False
    is_in_git: bool = False


def story_of(seed, about=None):
    """`about` is an ingredient that it must have."""
    rng = random.Random(f"{seed} {about}")
    parts = _parts(rng, about or rng.choice([*INGREDIENTS]))
    provoking = [it for name in parts for it in INGREDIENTS[name].provokes]
    plots = {_first_runs: 3, _edits: 3, _last_failures: 2, _resumes: 2, _late_kill: 1}
    plot = rng.choices([*plots], [*plots.values()])[0]
    if any("--changed" in options for options in INGREDIENTS[parts[0]].provokes):
        plot = rng.choice([_edits, _edits, _late_kill, _late_kill, plot])
    if plot is _late_kill and not parts[1:]:
        parts += ("markers",)
    selections = [it for name in parts if (it := INGREDIENTS[name].selection)]

    def new_run():
        options = [
            word for words, chance in MODES.items() if rng.random() < chance for word in words
        ]
        options += rng.choice(provoking) if provoking and rng.random() < 0.6 else ()
        return Run(
            tuple(dict.fromkeys(options)),
            selection=rng.choice(selections or SELECTIONS)
            if rng.random() < (0.6 if selections else 0.15)
            else (),
            lane=rng.choice(["", "", "a", "b"]),
            is_unlucky=rng.random() < 0.7,
            shards=2 * (rng.random() < 0.08),
        )

    steps = list(plot(rng, new_run, len(parts)))
    if rng.random() < 0.06:
        steps.append(EarlyInterrupt(rng.randrange(150)))
    if rng.random() < 0.06:
        steps.append(SizeLimit(rng.choice([2**9, 2**10, 2**11, 2**12, 2**13])))
    return Story(parts, tuple(steps), rng.random() < 0.15, rng.random() < 0.3)


def _parts(rng, first):
    parts = [first]
    for _ in range(rng.choice([0, 1, 1, 2, 3])):
        name = rng.choice([*rng.choice([OUTCOMES, INGREDIENTS])])
        taken = {INGREDIENTS[it].takes for it in parts} - {""}
        if INGREDIENTS[name].takes not in taken:
            parts.append(name)
    return tuple(parts)


def _first_runs(rng, new_run, parts):
    if rng.random() < 0.3:
        yield new_run()
    yield Edit(0)
    yield new_run()
    yield from [Edit(rng.randrange(parts))] * (rng.random() < 0.4)
    yield new_run()


def _edits(rng, new_run, parts):
    """The same command, time after time, as in a developer's loop."""
    run = new_run()
    run = replace(_with(run, "--changed"), is_unlucky=False)
    yield run
    # The second run has cached bytecode, and leaves files out.
    yield from [Edit(0), Edit(0), run] * (rng.random() < 0.3)
    yield Edit(0)
    yield run
    if rng.random() < 0.4:
        yield Edit(rng.randrange(parts))
        yield rng.choice([run, replace(run, is_unlucky=True), _with(new_run(), "--changed")])
        yield run


def _last_failures(rng, new_run, parts):
    """Something else fails too and is mended, or `--lf` would run everything."""
    run = replace(_whole(new_run()), selection=(), lane=rng.choice(["", "a", "a"]))
    other = rng.randrange(1, parts) if parts > 1 else None
    yield from [Edit(other), run] * (other is not None)
    yield Edit(0)
    yield Kill(run, rng.choice(_SIGNALS), rng.random()) if rng.random() < 0.35 else run
    in_between = rng.choice(
        [None, replace(run, lane="b"), replace(run, selection=rng.choice(SELECTIONS)), new_run()]
    )
    yield from [in_between] * (in_between is not None)
    yield from [Edit(other)] * (other is not None)
    yield _with(replace(run, is_unlucky=False), "--lf")


def _resumes(rng, new_run, parts):
    """A job that is requeued, at times after an edit."""
    run = replace(_with(_whole(new_run()), "--resume"), is_unlucky=False)
    yield from [Edit(0)] * (rng.random() < 0.5)
    for _ in range(rng.choice([1, 1, 2])):
        yield Kill(run, rng.choice(_SIGNALS), rng.random(), is_by_the_clock=rng.random() < 0.5)
    yield from [Edit(rng.randrange(parts))] * (rng.random() < 0.35)
    yield run


def _late_kill(rng, new_run, parts):
    """The first part has finished. It breaks before the run, or before the run is resumed."""
    run = replace(_with(_whole(new_run()), "--resume"), is_unlucky=False)
    steps = [Kill(run, rng.choice(_SIGNALS), share=0.99), Edit(0)]
    yield from reversed(steps) if rng.random() < 0.25 else steps
    yield run


def _whole(run):
    options = tuple(it for it in run.options if it not in ("--changed", "--lf"))
    return replace(run, options=options, shards=0)


def _with(run, option):
    return replace(run, options=tuple(dict.fromkeys([*run.options, option])))


def simpler(story):
    """Stories with one thing less, for shrinking."""
    steps = story.steps
    for at in reversed(range(len(steps))):
        yield replace(story, steps=steps[:at] + steps[at + 1 :])
    for gone in range(len(story.parts)) if story.parts[1:] else ():
        kept = [it for it in steps if it != Edit(gone)]
        kept = [Edit(it.part - (it.part > gone)) if isinstance(it, Edit) else it for it in kept]
        yield replace(story, parts=story.parts[:gone] + story.parts[gone + 1 :], steps=tuple(kept))
    runs = [it.run if isinstance(it, Kill) else it for it in steps if isinstance(it, Run | Kill)]
    for option in dict.fromkeys(option for run in runs for option in run.options):
        yield replace(story, steps=tuple(_without(step, option) for step in steps))
    if story.is_in_shared_memory or story.is_in_git:
        yield replace(story, is_in_shared_memory=False, is_in_git=False)


def _without(step, option):
    if isinstance(step, Kill):
        return replace(step, run=_without(step.run, option))
    if isinstance(step, Run):
        return replace(step, options=tuple(it for it in step.options if it != option))
    return step
