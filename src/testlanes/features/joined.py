"""What the features add to each host, here and on a cluster's workers."""

from testlanes.execute.host import Extensions
from testlanes.features.known import outcomes
from testlanes.features.ranks import evidence
from testlanes.features.stacks.inspector import StackInspector

EXTENSIONS = Extensions(
    evidence.environment, evidence.WrappedEvidence, StackInspector, outcomes.revised
)
