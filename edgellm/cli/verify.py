"""`edgellm verify`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from edgellm.cli import flags
from edgellm.cli.output import emit, progress
from edgellm.cli.text import given_text


def verify(
    folder: flags.BundleFolder,
    model: Annotated[str | None, Option(help="The original, if it is not where it was exported from.")] = None,
    device: flags.Device = "cuda",
    trust_remote_code: flags.TrustRemoteCode = False,
    as_json: flags.Json = False,
    text: Annotated[Path | None, Option(metavar="FILE", help="Measure what quantizing cost on this text.")] = None,
    float_model: Annotated[str | None, Option(help="What a quantized checkpoint was made from, for that cost.")] = None,
) -> None:
    """Compare a bundle with PyTorch, layer by layer. Exits with 1 if they differ or the checkpoint looks corrupt."""
    sample = given_text(None, text)
    with progress() as tell:
        from edgellm.api.loading import model_of
        from edgellm.base.paths import user_path
        from edgellm.bundle import Bundle
        from edgellm.tools.verify import refuse_cost, verify_model
        from edgellm.tools.verify.module import verify_module

        tell("Loading")
        if (bundle := Bundle(user_path(folder).resolve())).manifest.signature:
            refuse_cost("a plain module", sample, float_model)
            verdict = verify_module(bundle, model, device)
        else:
            (loaded := model_of(bundle, device)).start()
            verdict = verify_model(loaded, model, trust_remote_code, tell, sample, float_model)
    report = asdict(verdict) | {"passed": verdict.passed, "first_difference": verdict.first_difference}
    width = max((len(each.name) for each in verdict.comparisons), default=0)
    rows = [
        f"{each.name:{width}}  error {each.error:.1e}  limit {each.limit:.1e}{'' if each.passed else '  differs'}"
        for each in verdict.comparisons
    ]
    if cost := verdict.cost:
        rows.append(
            f"Against the float model, over {cost.tokens:,} tokens: KL divergence {cost.kl_divergence:.4f}, "
            f"top-1 agreement {cost.top1_agreement:.1%}."
        )
    report = json.loads(json.dumps(report), parse_constant=lambda _: None)  # JSON has no NaN
    emit(report, as_json, [*rows, verdict.message])
    if not verdict.passed:
        raise Exit(1)
