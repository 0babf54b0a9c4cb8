"""`edgellm transcribe`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from io import BufferedIOBase
from pathlib import Path
from typing import Annotated, Any, cast

from typer import Argument, Option, format_filename

from edgellm.base.options import Options, check_choice
from edgellm.base.outputs import write_output
from edgellm.base.paths import user_path
from edgellm.cli import flags
from edgellm.cli.output import progress
from edgellm.cli.run import open_model
from edgellm.errors import EdgeLLMError
from edgellm.tasks.subtitles import SUFFIXES, VTT_HEADER, render, render_live
from edgellm.tasks.transcript import Transcript


def transcribe(
    model: flags.BundleOrSource,
    audio: Annotated[
        list[Path], Argument(metavar="AUDIO...", help="WAV, FLAC, MP3, M4A or OGG files, or - for a pipe.")
    ],
    form: Annotated[
        str | None, Option("--format", help="text, json, srt or vtt. The default is text, or what -o ends in.")
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="A folder for the transcripts, or a file such as talk.srt.")
    ] = None,
    language: Annotated[str | None, Option(help="A code or an English name. The default is to detect it.")] = None,
    task: Annotated[str | None, Option(help="transcribe, or translate into English.")] = None,
    prompt: Annotated[str | None, Option(help="Text that shows the names and the style to expect.")] = None,
    temperature: Annotated[float | None, Option(help="The default is 0, and more where that goes wrong.")] = None,
    seed: int = 0,
    device: flags.Device = "cuda",
    target: flags.Target = "auto",
    dtype: flags.DType = None,
    max_batch: flags.MaxBatch = 1,
    kernels: flags.Kernels = "auto",
    words: Annotated[bool, Option("--words", help="Give each word's time, in JSON or subtitles.")] = False,
    condition_on_previous_text: Annotated[
        bool, Option("--condition-on-previous-text", help="Show each window the text before it.")
    ] = False,
    sample_rate: Annotated[int | None, Option(help="The pipe holds raw PCM at this rate: mono, 16 bits.")] = None,
    interval: Annotated[float | None, Option(help="Seconds of a pipe's speech between two decodes.")] = None,
    pause: Annotated[float | None, Option(help="Seconds of quiet that end an utterance on a pipe.")] = None,
) -> None:
    """Turn speech into text or subtitles."""
    from edgellm.tasks.audio import AudioPath
    from edgellm.tasks.transcribe_options import TranscribeOptions

    form = form or _form_of(output) or "text"
    check_choice("format", form, tuple(SUFFIXES))
    settings: dict[str, Any] = {"language": language, "task": task, "prompt": prompt, "seed": seed}
    if words and form == "text":
        raise EdgeLLMError("Plain text has no place for the times of --words. Add --format json, srt or vtt.")
    settings["timestamps"] = "word" if words else form != "text"
    settings["condition_on_previous_text"] = condition_on_previous_text
    if temperature is not None:
        settings["temperature"] = temperature
    options = Options(dtype, max_batch=max_batch, kernels=kernels)
    live = {"sample_rate": sample_rate, "interval": interval, "pause": pause}
    live = {name: value for name, value in live.items() if value is not None}
    if Path("-") in audio:
        if len(audio) > 1:
            raise EdgeLLMError("A pipe goes alone. Give either - or files.")
        return _from_pipe(lambda: open_model(model, target, options, device), settings | live, form, output)
    if live:
        raise EdgeLLMError(f"--{next(iter(live)).replace('_', '-')} is for audio on a pipe. Leave it out, or give -.")
    # A slip in the arguments should not wait for a compile.
    TranscribeOptions.of(settings)
    files = list(dict.fromkeys(AudioPath(path).path for path in audio))
    destinations = _destinations(files, form, output)
    loaded = open_model(model, target, options, device)
    done = 0
    for path, transcript in _transcripts(loaded, files, settings):
        text, done = render(transcript, form, str(path)), done + 1
        if destinations:
            write_output(destinations[path], text.encode(errors="surrogateescape"))
            print(f"Wrote {destinations[path]}", file=sys.stderr)
        else:
            heading = f"==> {format_filename(path)} <==\n" if form == "text" and len(files) > 1 else ""
            print(heading + text, end="", flush=True)
    if done < len(files):
        raise EdgeLLMError(f"{len(files) - done} of {len(files)} files could not be read.")


def _from_pipe(load: Callable[[], Any], settings: dict[str, Any], form: str, output: Path | None) -> None:
    """A microphone never ends, so Ctrl-C is the usual way out, and the text so far is kept."""
    from edgellm.tasks.pipes import AudioPipe, pcm_chunks
    from edgellm.tasks.transcribe_options import StreamOptions

    StreamOptions.of(settings)
    if sys.stdin is None or sys.stdin.isatty():
        raise EdgeLLMError("- reads audio from standard input, and none is piped in. Pipe some, or name a file.")
    destination = _destinations([name := Path("stdin")], form, output).get(name)
    model, pipe = load(), cast(BufferedIOBase, sys.stdin.buffer)

    def chunks() -> Iterator[Any]:
        with suppress(KeyboardInterrupt):  # while it waits for audio. The open utterance is then finished
            raw = "sample_rate" in settings
            yield from pcm_chunks(pipe) if raw else AudioPipe(pipe).chunks(model.manifest.task["rate"])

    pieces, written = render_live(model.transcribe_stream(chunks(), **settings), form), []
    try:
        for text in pieces:
            if destination:
                written.append(text)
            else:
                print(text, end="", flush=True)
    except BaseException:
        destination = destination if any(piece != VTT_HEADER for piece in written) else None
        raise
    finally:
        if destination:
            write_output(destination, "".join(written).encode())
            print(f"Wrote {destination}", file=sys.stderr)


def _form_of(output: Path | None) -> str | None:
    """None for a folder."""
    if output is None or user_path(output).is_dir():
        return None
    return next((form for form, suffix in SUFFIXES.items() if suffix == output.suffix.lower()), None)


def _destinations(files: list[Path], form: str, output: Path | None) -> dict[Path, Path]:
    """Where each transcript goes. Empty for stdout."""
    if output is None:
        if len(files) > 1 and form in ("srt", "vtt"):
            raise EdgeLLMError("Each file needs subtitles of its own. Name a folder for them with -o.")
        return {}
    output, one_file = user_path(output), _form_of(output) is not None
    if one_file and len(files) > 1:
        raise EdgeLLMError(f"{output} would hold one transcript, and there are {len(files)} files. Give -o a folder.")
    sources: dict[Path, Path] = {}
    for path in files:
        destination = output if one_file else output / (path.stem + SUFFIXES[form])
        if (other := sources.setdefault(destination, path)) != path:
            raise EdgeLLMError(f"{other} and {path} would both go to {destination}. Rename one, or run them apart.")
    folder = output.parent if one_file else output
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise EdgeLLMError(f"Cannot make the folder {folder} ({error.strerror}). Give -o another.") from error
    return {path: destination for destination, path in sources.items()}


def _transcripts(model: Any, files: list[Path], settings: dict[str, Any]) -> Iterator[tuple[Path, Transcript]]:
    """A batch at a time, so that what is done is kept. A file that cannot be read does not stop the others."""
    from edgellm.tasks.samples import AudioError

    size = model.manifest.max_batch
    batches = [files[at : at + size] for at in range(0, len(files), size)]
    while batches:
        batch = batches.pop(0)
        try:
            with progress() as tell:
                tell(f"Transcribing {format_filename(batch[0])} ({files.index(batch[0]) + 1} of {len(files)})")
                transcripts = model.transcribe_batch(batch, **settings)
        except AudioError as error:
            if len(files) == 1:
                raise
            if len(batch) == 1:
                print(f"edgellm: {error}", file=sys.stderr)
            else:
                batches[:0] = [[path] for path in batch]
        else:
            yield from zip(batch, transcripts, strict=True)
