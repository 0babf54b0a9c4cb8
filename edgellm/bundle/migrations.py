"""Brings the IR of an earlier format up to date, in memory. Only here may a name stand for a role."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_GRAPH_ROLES = {
    "body": "decoder",
    "draft": "draft",
    "draft_head": "draft_head",
    "encoder": "encoder",
    "tower": "vision",
    "rules": "logits_processor",
    "main": "module",
}
_CODEC_CAPACITY = 325  # frames, in every speech model of format 2


def migrate_ir(ir: dict[str, Any], version: int, context: int, drafts: int) -> dict[str, Any]:
    """`ir` is the JSON of a bundle of format `version`. It is changed in place."""
    if version < 3:
        ir["graphs"].pop("tally", None)  # Whisper's log-probabilities, which the sampler gives
        ir["entries"] = [name for name in ir["entries"] if name in ir["graphs"]]
        _declare_roles(ir, context + drafts)
        for node in (node for graph in ir["graphs"].values() for node in graph["nodes"]):
            if "narrow_inputs" in node["attrs"]:
                node["attrs"]["quantize_inputs"] = node["attrs"].pop("narrow_inputs")
    return ir


def migrate_images(task: Mapping[str, Any]) -> Mapping[str, Any]:
    """A manifest's task that describes no processor has the settings of the only one that there was."""
    if "processor" in task:
        return task
    settings = {name: task[name] for name in ("patch_size", "temporal_patch_size", "merge_size", "resample")}
    settings["size"] = {"shortest_edge": task["min_pixels"], "longest_edge": task["checkpoint_pixels"]}
    settings |= {"rescale_factor": task["rescale"], "image_mean": task["mean"], "image_std": task["std"]}
    processor = {
        "class": "transformers.models.qwen2_vl.processing_qwen2_vl.Qwen2VLProcessor",
        "settings": {},
        "image_class": "transformers.models.qwen2_vl.image_processing_pil_qwen2_vl.Qwen2VLImageProcessorPil",
        "image_settings": settings,
    }
    inputs = {"arrays": {"pixel_values": 2, "image_grid_thw": 2}, "by_token": [], "multimodal_rope": True}
    return {**task, "layout": "patches", "processor": processor, **inputs}


def _declare_roles(ir: dict[str, Any], capacity: int) -> None:
    """A KV cache that holds fewer tokens than `capacity` is a ring. Of a speech model's, only the codec's can be."""
    for name, graph in ir["graphs"].items():
        graph["role"] = _GRAPH_ROLES.get(name, "head" if name.endswith("head") else "")
        for value in graph["inputs"]:
            value["kind"] = _kind(value, capacity if "body" in ir["graphs"] else 0)


def _kind(value: dict[str, Any], capacity: int) -> str:
    name = value["name"]
    if value["role"] == "cache":
        capacity = _CODEC_CAPACITY if name.startswith("codec") else capacity
        return "cross" if ".cross_" in name else "ring" if value["shape"][2] < capacity else ""
    if value["role"] == "weight":
        return "zero_points" if ":zeros" in name else "kv_scale" if name.endswith((":k", ":v")) else ""
    return ""
