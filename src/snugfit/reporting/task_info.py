"""What the model card and the report need to know about a task."""

from collections.abc import Sequence
from typing import ClassVar, Protocol


class TaskInfo(Protocol):
    """These attributes are documented on `Task`."""

    title: ClassVar[str]
    pipeline: ClassVar[str]
    pipeline_arguments: ClassVar[str]
    usage: ClassVar[str]
    options: ClassVar[Sequence[str]]
    error_metrics: ClassVar[Sequence[str]]
    several_labels: ClassVar[bool]
    scores_words: ClassVar[bool]
    mistake_measure: ClassVar[str]
