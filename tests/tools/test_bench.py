"""`bench` counts the bytes that a step must read, and leaves the model as it found it. No test here judges a time."""

import re

import harness
import pytest
import tiny
from emulator.device import EmulatedDevice
from emulator.driver import GPU
from sessions import model_on

import edgellm
from edgellm.base.targets import TARGETS
from edgellm.cli.bench import lines
from edgellm.passes.memory import lay_out
from edgellm.passes.plan import Plan
from edgellm.tools.bench.measure import Case, measure, profiles
from edgellm.tools.bench.timing import READ_BLOCK, read_ceiling
from edgellm.tools.bench.traffic import Traffic


def step_bytes(model, context, link="split", **options):
    module = edgellm.compile(model, "thor", device="cpu", max_context=64, **options).module
    plan, traffic = Plan(module, TARGETS["sm110"], "auto", 64, link), Traffic({"batch": 1}, context)
    return sum(
        traffic.of(n, plan.layouts[name].homes) for name in ("decode", "head") for n in plan.programs[name].nodes
    )


def layer_bytes(model, experts=1.0):
    return sum(
        4 * p.numel() * (experts if ".experts." in name else 1) for name, p in model.model.layers.named_parameters()
    )


@pytest.mark.parametrize(("name", "link"), [("qwen3", "split"), ("qwen3", "plugin"), ("qwen3-moe", "split")])
def test_a_step_reads_the_layers_the_head_one_embedding_the_chosen_experts_and_the_cache_so_far(no_builds, name, link):
    model = tiny.model(name)
    config = model.config
    chosen = config.num_experts_per_tok / config.num_experts if "moe" in name else 1
    cache = config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim * 40
    expected = layer_bytes(model, chosen) + 4 * (model.lm_head.weight.numel() + 2 * config.hidden_size + cache)
    again = config.num_hidden_layers * config.hidden_size * ("moe" in name)  # the router reads the norm's gain too
    assert step_bytes(model, 40, link) == expected + 4 * (again + model.model.rotary_emb.inv_freq.numel())


def test_a_table_of_indices_is_read_whole():
    """An EAGLE-3 head has one, which spreads its logits over the vocabulary."""
    c = harness.Case()
    spread = c.op("index_select", c.input(harness.F32, 1, 5), c.input(harness.I32, 9, role="weight"), axis=1)
    program = harness.plan(c.module_of(spread), TARGETS["sm110"])
    assert [Traffic({}, 1).of(node, lay_out(program).homes) for node in program.nodes] == [4 * 9]


def test_low_bit_weights_count_as_they_are_stored(no_builds):
    model = tiny.model("qwen3")
    saved = step_bytes(model, 8) - step_bytes(model, 8, quantize="fp8")
    assert saved == sum(3 * p.numel() - 4 * len(p) for p in model.model.layers.parameters() if p.ndim == 2)


def test_the_report_adds_up_and_a_profile_does_not_change_later_answers(no_builds, checkpoint, monkeypatch):
    model, case = model_on("emulated", checkpoint, max_context=16), Case(4, 2, repeats=1)
    monkeypatch.setattr("edgellm.tools.bench.timing.REPLAYS", 1)
    before, report = model.generate([1, 2], 2, temperature=0).tokens, measure(model, case, 1e9)
    assert report["bytes_per_token"] == report["bytes_per_step"]
    assert report["share_of_ceiling"] == pytest.approx(report["bytes_per_step"] * report["tokens_per_second"] / 1e9)
    kinds = profiles(model, case)
    assert sum(kind.bytes for kind in kinds if kind.program != "prefill") == report["bytes_per_step"]
    assert {"gemv", "rope", "attention", "TensorRT"} == {kind.by for kind in kinds}
    assert model.generate([1, 2], 2, temperature=0).tokens == before
    rest = {"gpu": "none", "sms": 2, "peak_memory": 0, "memory_in_use": 0, "profile": list(map(vars, kinds))}
    assert "gemv mlp.down_proj" in "\n".join(lines(report | rest))


def test_the_ceilings_kernel_reads_every_byte_of_its_buffer(monkeypatch):
    for place in (0, READ_BLOCK + 21, 2 * READ_BLOCK - 1):
        device = EmulatedDevice()

        def once(_, work, device=device, place=place):
            buffer, result = (block[256:-256] for block in device.blocks)
            buffer[place] = 1
            work()
            assert result.any()
            return 2.0

        monkeypatch.setattr("edgellm.tools.bench.timing.seconds_of", once)
        assert read_ceiling(device, 2 * READ_BLOCK + 5) == READ_BLOCK


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "holds 96 tokens"),
        (["--batch", 3], "batch must be .* 1 to 2"),
        (["--new-tokens", 1], "new_tokens must"),
        (["--quantize", "int4"], "compiled already"),
    ],
)
def test_a_case_that_the_bundle_cannot_run_is_refused(cli, bundle, flags, message):
    assert re.search(message, cli("bench", bundle, *flags, status=2).err)


def test_a_checkpoint_is_compiled_first_for_the_batch_that_is_asked(cli_json, checkpoint, no_builds, monkeypatch):
    monkeypatch.setattr("edgellm.lowering.destination.find_gpu", lambda: GPU)
    monkeypatch.setattr("edgellm.lowering.destination.require_gpu", lambda _: GPU)
    monkeypatch.setattr("edgellm.tools.bench.measure.bench", lambda bundle, *_: vars(bundle.manifest))
    made = cli_json("bench", checkpoint, "--batch", 3, "--quantize", "int4", "--max-context", 64)
    assert (made["max_batch"], made["quantize"], made["context"]) == (3, "int4", 64)


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 2])
def test_the_command_profiles_a_hybrid_with_experts(cli_json, tmp_path, batch):
    edgellm.compile(tiny.model("qwen3.5-moe"), dtype="bfloat16", max_context=64, max_batch=2).save(tmp_path)
    report = cli_json("bench", tmp_path, "--context", 20, "--new-tokens", 8, "--batch", batch, "--profile")
    assert report["bytes_per_token"] == pytest.approx(report["bytes_per_step"] / batch, abs=1)
    assert {"gemv", "delta_step", "delta_chunk", "attention"} <= {kind["by"] for kind in report["profile"]}
