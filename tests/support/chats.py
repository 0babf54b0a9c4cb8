"""A small chat template and tokenizer for each form of tool call, and ways to put tokens through an `Answer`."""

import functools

import numpy as np
import pytest
import tiny
from tokenizers import AddedToken

import edgellm
from edgellm.api.model import Model
from edgellm.runtime.sampling import Pick

GROUP = pytest.mark.xdist_group("chats")  # so that the model is compiled once
VOCABULARY, END = 272, 256
LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
}


def tool(name, parameters, **more):
    return {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": parameters, **more}}


def named(name):
    return {"type": "function", "function": {"name": name}}


TOOLS = [tool("weather", WEATHER), tool("now", {"type": "object", "properties": {}})]


def template(call, prompt="<|go|>", turn="<|go|>", check=""):
    """`call` writes one, from `f` and `c`."""
    return (
        "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}"
        f"{{% for m in messages %}}{check}{{{{ m.role }}}}{turn}{{{{ m.thinking }}}}{{{{ m.content }}}}"
        f"{{% for c in m.tool_calls or [] %}}{{% set f = c.function %}}{call}{{% endfor %}}"
        f"{{{{ m.tool_call_id }}}}<|stop|>{{% endfor %}}{prompt}"
    )


def refusing(condition):
    return f"{{{{ raise_exception('Not in this template.') if {condition} }}}}"


ONE_CALL = refusing("'tool_calls' in m and m.tool_calls | length != 1")
SHORT_IDS = refusing("m.role == 'tool' and m.tool_call_id | length != 9")
HERMES = "<tool_call>\n{{ f | tojson }}\n</tool_call>"
XML = (
    "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}<parameter={{ k }}>\n{{ v }}\n"
    "</parameter>\n{% endfor %}</function>\n</tool_call>"
)
GEMMA = (
    "<|tool_call>call:{{ f.name }}{{ '{' }}{% for k, v in f.arguments.items() %}"
    '{{ k }}:<|"|>{{ v }}<|"|>{% endfor %}}<tool_call|>'
)
THINK = "<|go|>{% if think %}<think>\n{% elif think is false %}<think>\n\n</think>\n\n{% endif %}"
QWEN = ("<think>", "</think>", "<tool_call>", "</tool_call>")
PLAIN = "{% for m in messages %}{{ m.role + '<|go|>' + m.content }}<|stop|>{% endfor %}<|go|>"
# By name: the template, its special tokens, and its other added ones.
FORMS = {
    "hermes": (template(HERMES, THINK), (), QWEN),
    "hermes in text": (template(HERMES, THINK), (), ()),
    "described": (PLAIN, (), ()),
    "xml": (template(XML, THINK), (), QWEN),
    "llama": (
        template(
            '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
            *["<|end_header_id|>"] * 2,
            ONE_CALL,
        ),
        ("<|python_tag|>", "<|eom_id|>", "<|end_header_id|>"),
        (),
    ),
    "mistral": (
        template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", check=SHORT_IDS),
        ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"),
        (),
    ),
    "mistral list": (template("[TOOL_CALLS][{{ f | tojson }}]{{ c.id }}", check=SHORT_IDS), ("[TOOL_CALLS]",), ()),
    "gemma": (
        template(GEMMA),
        ("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|tool_response>"),
        (),
    ),
    "harmony": (
        template(
            " to=functions.{{ f.name }}<|message|>{{ f.arguments | tojson }}<|call|>",
            "<|start|>assistant",
            check=ONE_CALL,
        ),
        ("<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|call|>"),
        (),
    ),
}


def tokenizer(form):
    made, (text, special, plain) = tiny.tokenizer(), FORMS[form]
    made.add_special_tokens({"eos_token": "<|stop|>"})
    made.add_tokens([AddedToken(name, special=True) for name in ("<|go|>", *special)], special_tokens=True)
    made.add_tokens([AddedToken(name, normalized=False) for name in plain])
    made.chat_template = text
    return made


@functools.cache
def compiled():
    """One serves every test, so it has recurrent state and a drafter too."""
    source = tiny.model("qwen3.5", vocab_size=VOCABULARY, eos_token_id=END, max_position_embeddings=1280, **LAYERS)
    options = {"max_context": 1280, "max_batch": 4, "prefill_chunk": 128, "draft": "ngram", "speculate": 2}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("edgellm.api.pipeline._build", lambda *_: None)
        return edgellm.compile(source, "sm120", device="cpu", **options)


def with_tokenizer(made):
    model = Model(compiled().bundle, "cpu")
    model.tokenizer = made
    return model


@functools.cache
def model(form):
    """A tiny random one, on the reference."""
    return with_tokenizer(tokenizer(form))


def play(answer, tokens):
    """The pieces, had the model written these."""
    pieces, request = [], answer.request
    for token in tokens:
        request.append(Pick(token))
        request.read += 1
        pieces.append(answer.accept(0.0))
        if answer.result.stop_reason:
            break
    return pieces


def said(made, text, prompt="Hi", **settings):
    """The generation in which the model wrote `text`, and its pieces. It is cut off unless it has a stop token."""
    tokens = made.tokenizer.encode(text)
    (answer,) = made.prepare([prompt], len(tokens), **settings)
    return answer.result, play(answer, tokens)


def wander(answer, seed):
    """Plays random tokens that the grammar allows, and favours those that markup is made of."""
    rng, grammar, made = np.random.default_rng(seed), answer.request.grammar, answer.text.tokenizer
    weights = np.ones(VOCABULARY)
    weights[made.encode('"{}],<>/\n\\')] = 30
    weights[made.encode('"}]')] = 90
    weights[END:] = 40
    while not answer.result.stop_reason:
        odds = weights * np.unpackbits(grammar.allowed(), bitorder="little")[:VOCABULARY]
        token = int(rng.choice(VOCABULARY, p=odds / odds.sum()))
        play(answer, [token])
        assert not answer.request.failed
    return answer.result
