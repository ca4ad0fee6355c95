"""Plays stories with new seeds, and shrinks each that breaks a rule."""

import argparse
import contextlib
import io
import itertools
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

from clusters import Cluster
from oracle.ingredients import INGREDIENTS
from oracle.play import Violation, play
from oracle.stories import simpler, story_of


def finding_of(story, cluster):
    """The rule that it breaks, its details, and all that was printed; or None."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            play(story, cluster)
        except Violation as violation:
            return violation.args[0], violation.args[1:], output.getvalue()
        except Exception as error:
            return type(error).__name__, error.args, output.getvalue()
    return None


def shrunk(story, finding, cluster):
    for smaller in simpler(story):
        if (other := finding_of(smaller, cluster)) and other[0] == finding[0]:
            return shrunk(smaller, other, cluster)
    return story, finding


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--seed", type=int, default=random.randrange(10**9), help="the first")
    parser.add_argument("--about", choices=INGREDIENTS, action="append", metavar="INGREDIENT")
    parser.add_argument("--keep-going", action="store_true", help="list findings, unshrunk")
    given = parser.parse_args()

    # So that the cluster is ended too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A background job ignores it, and so would every run.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as folder:
        cluster = Cluster(Path(folder))
        with contextlib.closing(cluster.home):
            return hunt(given, cluster.add_worker("worker", threads=2).address)


def hunt(given, cluster):
    end, findings = time.monotonic() + 60 * given.minutes, 0
    topics = given.about or [*INGREDIENTS]
    for seed in itertools.count(given.seed):
        about = topics[seed % len(topics)]
        story = story_of(seed, about)
        if finding := finding_of(story, cluster):
            findings += 1
            print(
                f"--seed {seed} --about {about!r}: {finding[0]}: {str(finding[1])[:300]}",
                flush=True,
            )
            if not given.keep_going:
                story, finding = shrunk(story, finding, cluster)
                print(finding[2], story, *finding[:2], sep="\n")
                break
        if time.monotonic() > end:
            break
    print(f"{seed - given.seed + 1} stories from seed {given.seed}, {findings} findings")
    return int(findings > 0)


if __name__ == "__main__":
    sys.exit(main())
