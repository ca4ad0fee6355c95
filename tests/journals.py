"""Journals as a process would write them, for the tests that start none."""

from testlanes.child.protocol import Step
from testlanes.execute.facts.journal import Journal
from testlanes.model.results import Attempt

ATTEMPT = Attempt(started=0, duration=1, exit_code=0, signal=None, devices=(), log="")


def journal_of(selected, fates, ended, reached=True, **collection):
    """A fate is pass, fail, skip, or hang: started and never finished."""
    journal = Journal()
    if reached:
        journal.apply(Step.REACHED)
    if selected is not None:
        journal.apply(
            Step.COLLECTED, tests=list(selected), **{"to_run": len(selected)} | collection
        )
    for key, fate in fates.items():
        journal.apply(Step.STARTED, key=key, limit=1)
        if fate in ("fail", "skip"):
            outcome = {"fail": "failed", "skip": "skipped"}[fate]
            journal.apply(
                Step.REPORTED, key=key, outcome=outcome, phase="call", message="", detail="", line=1
            )
        if fate != "hang":
            journal.apply(
                Step.FINISHED, key=key, duration=0, called=True, keep_output=False, properties=[]
            )
    if ended is not None:
        journal.apply(Step.ENDED, exit_code=ended)
    return journal
