"""The tests that `make test-long` runs, so that `make test` stays under 15 minutes on two cores. CI runs both."""

# A test is long if its pytest id contains one of these, and it needs no GPU.
LONG = (
    "test_breadth.py",
    "test_docs_commands.py",
    "test_opinfo.py",
    "test_real_speech.py",
    "test_real_vision.py",
    "test_real_weights.py",
    "test_vision_families.py",
    "test_attention.py::test_attention_compiles_for_each_target",
    "test_docs.py::test_python_runs",
    *(f"of_pytorch[{pair}-" for pair in ("ngram-recurrent", "eagle-original")),
    "test_install.py::test_an_install_from_a_git_url",
    "test_models.py::test_every_kind_of_kernel_compiles",
    "test_models.py::test_the_reference_is_as_accurate_as_pytorch_in_16_bits[float16",
    "test_models.py::test_short_prompts_and_large_batches",
    *(
        f"test_models.py::TestWithoutGpu::test_the_runtime_matches_pytorch[{kernels}-{name}]"
        for kernels in ("auto", "none")
        for name in ("yarn", "llama3")
    ),
    "qwen3.5-moe]",
    "test_plugins.py::test_a_model_runs_as_one_network",
    "test_quantized.py::test_each_format_matches",
    "test_speak.py::test_the_commands_export",
    "test_speak.py::test_the_reference",
    "test_speak.py::test_the_runtime_gives",
    "test_speculation.py::test_an_nvfp4_hybrid",
    "test_speculation.py::test_greedy_output_is_that_of_plain_decoding",
    "test_speculation.py::test_stats_and_a_head_with_experts",
    "test_speculation.py::test_that_hybrid_is_right",
    "test_standalone.py::test_the_export_example",
    "test_stock_modules.py::test_generate_with_a_static_cache",
    "test_stock_modules.py::test_torch_compile",
    "test_vision.py::TestWithoutGpu::test_the_reference_matches",
    "test_vision.py::test_qwen_vl_exports",
    "test_vision.py::test_speculation_keeps_the_tokens",
)

# These have no GPU case, and import packages that a board need not have. `pytest -m gpu` does not collect them.
NOT_ON_A_GPU = (
    "server",
    "test_constraint.py",
    "test_docs.py",
    "test_docs_commands.py",
    "test_install.py",
    "test_jetpack.py",
    "test_structure.py",
)
