"""Compiles SmolLM2, saves it, loads it again and streams an answer."""

import sys

import edgellm
from edgellm.driver import find_gpu

MODEL, BUNDLE = "HuggingFaceTB/SmolLM2-135M-Instruct", "build/smollm2"
prompt = " ".join(sys.argv[1:]) or "What is the capital of France?"
target, device = ("auto", "cuda") if find_gpu() else ("sm120", "cpu")

print(f"Compiling {MODEL}. This takes about a minute.")
compiled = edgellm.compile(MODEL, target, dtype="float16" if device == "cuda" else "float32", max_context=1024)
compiled.save(BUNDLE)
print(f"Wrote {BUNDLE}. {compiled.manifest.engine_note}")
if device == "cpu":
    print("There is no GPU here, so the answer comes from the CPU reference, which runs the same IR.")

print(f"\n> {prompt}")
for piece in edgellm.load(BUNDLE, device).stream(prompt, max_new_tokens=64, temperature=0):
    print(piece, end="", flush=True)
print()
