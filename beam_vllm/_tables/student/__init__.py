"""The student: a small classifier that learns from the model's labels, and takes the easy rows.

`sample` draws the texts that it learns from, and `pool` holds them with the model's answers.
`features` and `classifier` are the linear model. `training` decides which texts the model is asked
about, and `check` then sets the limits on what the student takes, by the statistics in `promise`.
`rare_labels` sees to the labels that those cannot cover. `student` turns rows into texts and labels
into records, and `findings` words the summary. docs/guides/student.md describes the method.
"""

from beam_vllm._tables.student.sample import Census, DistinctText
from beam_vllm._tables.student.student import LabelledRow, Student, TrainedStudent
