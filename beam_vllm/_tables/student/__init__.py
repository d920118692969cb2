"""The student: a small classifier that learns from the model's labels, and takes the easy rows.

`sample` draws the texts that it learns from, `training` decides which of them the model is asked
about, `classifier` is the linear model, and `promise` sets the limits on what it takes. `student`
turns rows into texts and labels into records. docs/student.md describes the method.
"""

from beam_vllm._tables.student.sample import Census, DistinctText
from beam_vllm._tables.student.student import LabelledRow, Student, TrainedStudent
