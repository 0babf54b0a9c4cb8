"""Runs a vision tower over a prompt's images."""

from __future__ import annotations

import numpy as np

from edgellm.machine import Machine
from edgellm.merging import Merge
from edgellm.tasks.images import ImagePrompt
from edgellm.tasks.patches import tower_inputs


def look(machine: Machine, prompt: ImagePrompt) -> Merge:
    """The rows wait on the host, so the device's memory does not grow with the number of images."""
    tower, device, inputs = machine.programs["tower"], machine.device, machine.inputs
    result, end = tower.outputs[0], prompt.images[-1].end
    rows = np.zeros((end, result.dim(1)), result.dtype.numpy)
    with device.current():
        if "tower_rows" not in inputs:
            inputs["tower_rows"] = device.allocate(result.type.nbytes(tower.largest))
        for placed in prompt.images:
            arrays, sizes = tower_inputs(placed.image, prompt.settings)
            for name in arrays.keys() & inputs.keys():
                device.upload(inputs[name], arrays[name])
            machine.run("tower", sizes, inputs["tower_rows"])
            own = rows[placed.start : placed.end]
            own[:] = device.download(inputs["tower_rows"], own.shape, own.dtype)
    return Merge(rows, prompt.shift[:end], prompt.text_shift)
