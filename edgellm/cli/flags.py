"""The arguments and flags that several commands take."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from edgellm.base.options import Options

Source = Annotated[str, Argument(metavar="MODEL", help="A hub id or a folder: a checkpoint or a LoRA adapter.")]
BundleOrSource = Annotated[str, Argument(metavar="DIR|MODEL", help="A bundle, or a model to compile first.")]
BundleFolder = Annotated[Path, Argument(metavar="DIR", help="A bundle made by `edgellm export`.")]
Target = Annotated[str, Option(help="auto (this GPU), thor, orin, orin-nx, orin-nano, or sm80 to sm121.")]
DType = Annotated[str | None, Option(help="float16, bfloat16 or float32. The default is the checkpoint's.")]
MaxContext = Annotated[int | None, Option(help="Tokens of prompt and answer. The default is 4096 at most.")]
MaxBatch = Annotated[int, Option(help="Sequences that decode together.")]
Kernels = Annotated[str, Option(help="auto, or none for TensorRT's own layers alone.")]
Link = Annotated[str, Option(help="How kernels join engines: auto, split or plugin.")]
JetPack = Annotated[str | None, Option(help="Off the board, its JetPack: 6.2, 7.0, 7.1, 7.2 or 7.2.2.")]
RandomWeights = Annotated[bool, Option("--random-weights", help="Compile from config.json alone.")]
PrefillChunk = Annotated[int, Option(help="Tokens of a prompt that run at a time.")]
Memory = Annotated[float | None, Option(help="GiB that the model must fit in. The default is the target's.")]
Revision = Annotated[str | None, Option(help="The branch, tag or commit of a hub model.")]
TrustRemoteCode = Annotated[bool, Option("--trust-remote-code", help="Run the checkpoint's own Python code.")]
Quantize = Annotated[str | None, Option(help="Round a float checkpoint's weights to int4, int8, fp8 or nvfp4.")]
QuantizeHead = Annotated[bool, Option("--quantize-head", help="Round the output head too.")]
QuantizeEmbeddings = Annotated[bool, Option("--quantize-embeddings", help="Round the embeddings, and a tied head.")]
HeadFormat = Annotated[str | None, Option(help="The format of a rounded head and embeddings, if not the default.")]
GroupSize = Annotated[int | None, Option(help="Weights that share an int4 or int8 scale: 32, 64, 128 or 256.")]
Calibration = Annotated[str | None, Option(metavar="self|FILE", help="Round with GPTQ, on the model's text or yours.")]
Activations = Annotated[str, Option(help="Inputs of FP8 and NVFP4 GEMMs in prefill: auto, float or rounded.")]
KvCache = Annotated[str | None, Option(help="fp8, to halve the KV cache.")]
Speculate = Annotated[int, Option(help="The most drafts in a round. With no --draft, the MTP head makes them.")]
Draft = Annotated[str | None, Option(help="Speculate with ngram, a smaller model or an EAGLE-3 head.")]
LoraRank = Annotated[int, Option(help="Room for LoRA adapters that are loaded at run time, up to this rank.")]
MaxAdapters = Annotated[int, Option(help="Different adapters that decode together.")]
Vision = Annotated[
    bool | None, Option("--vision/--no-vision", help="Include the vision tower. The default depends on the model.")
]
MaxImageTokens = Annotated[int | None, Option(help="A larger image is scaled down to this. The default is 1280.")]
Temperature = Annotated[float | None, Option(help="0 is greedy. Sampling defaults to the checkpoint's.")]
Device = Annotated[str, Option(help="cuda, or cpu to run the same IR on the reference.")]
Json = Annotated[bool, Option("--json", help="Print the report as JSON.")]
PrefixCache = Annotated[bool, Option(help="Reuse the state of earlier prompts. Recurrent state then needs snapshots.")]


def options_among(arguments: Mapping[str, Any]) -> Options:
    """From those of a command's arguments that have an option's name."""
    return Options(**{field.name: arguments[field.name] for field in fields(Options) if field.name in arguments})
