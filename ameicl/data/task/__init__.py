"""A task says how records become examples: which columns, which template, which labels."""

from ameicl.data.task.examples import Example, Task
from ameicl.data.task.infer import infer_task

__all__ = ["Example", "Task", "infer_task"]
