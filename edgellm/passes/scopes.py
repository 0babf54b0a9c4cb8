"""What a node's module path says about it."""

from __future__ import annotations

import re

from edgellm.ir import Node

_LAYER = re.compile(r".*?\.\d+(?=\.|$)")


def layer_of(node: Node) -> str:
    """The path up to the first list index, such as "model.layers.3"; empty outside any layer."""
    found = _LAYER.match(node.module)
    return found.group() if found else ""
