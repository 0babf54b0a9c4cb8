import re
from pathlib import Path

import pytest

import edgellm

MODELS = "qwen|llama|gemma|gpt|mistral|deepseek|llava|smol|internvl|glm|lfm|mamba|nemotron|kimi|whisper|bart|t5"


@pytest.mark.parametrize("stage", ["passes", "lowering", "runtime", "generation"])
def test_no_model_is_named_in(stage):
    files = list(Path(edgellm.__file__).with_name(stage).rglob("*.py"))
    assert files
    assert not [path.name for path in files if re.search(MODELS, path.read_text(), re.IGNORECASE)]
