"""`fusewright generate` and `fusewright chat`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from fusewright.cli import flags
from fusewright.cli.model_flags import Loading, Sampling, call_options, files_named, with_groups
from fusewright.cli.replies import Stopwatch, as_record
from fusewright.cli.streams import STDIN, checked_output, input_names
from fusewright.cli.terminal import open_terminal
from fusewright.engine.defaults import MAX_REPLY, MAX_TOKENS
from fusewright.errors import Error

Stats = Annotated[bool, typer.Option("--stats", help="Show token counts and tokens a second.")]


@with_groups
def generate(
    model: flags.ModelName,
    prompts: Annotated[
        list[str],
        typer.Argument(help="The text to continue, or - for stdin. Several run as one batch."),
    ],
    *,
    max_tokens: flags.MaxTokens = MAX_TOKENS,
    sampling: Sampling,
    loading: Loading,
    stats: Stats = False,
    output: flags.Output = None,
    as_json: flags.Json = False,
) -> None:
    """Stream the continuation of a prompt."""
    with open_terminal(loading.tensor_parallel) as terminal:
        read = input_names(model, loading.draft, *(x for x in prompts if x == STDIN))
        output = checked_output(output, read + files_named(sampling))
        options = call_options(sampling, max_tokens)
        prompts = [terminal.prompt() if x == STDIN else _as_typed(x) for x in prompts]
        loaded, watch = loading.load("text", model, sampling.adapters(model)), Stopwatch()
        if len(prompts) > 1:
            replies = loaded.generate(prompts, **options)
            record = {"texts": replies, "replies": [*map(as_record, replies)]}
            terminal.emit([json.dumps(record) if as_json else "\n\n".join(replies)], output)
        else:
            stream = loaded.stream(prompts[0], **options)
            if not as_json:
                terminal.emit(watch.timed(stream), output)
            replies = [watch.finished(stream)]
            if as_json:
                terminal.emit([json.dumps(as_record(replies[0]))], output)
        if stats:
            terminal.notice(watch.summary(replies))


@with_groups
def chat(
    model: flags.ModelName,
    *,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    template_args: Annotated[
        str | None,
        typer.Option(metavar="JSON", help='For the template, as in {"enable_thinking": false}.'),
    ] = None,
    max_tokens: flags.MaxTokens = MAX_REPLY,
    sampling: Sampling,
    loading: Loading,
    stats: Stats = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Save the conversation to this JSON file.")
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Talk with a model, or reply to each line of stdin. End it with Ctrl-D."""
    from fusewright.cli.conversation import Conversation

    with open_terminal(loading.tensor_parallel) as terminal:
        if system == STDIN:
            hint = 'pass the text itself, as in --system "$(cat FILE)"'
            raise Error("--system cannot come from stdin, which holds the messages", hint=hint)
        file = checked_output(
            output, [*input_names(model, loading.draft), STDIN, *files_named(sampling)]
        )
        options = call_options(sampling, max_tokens)
        options["template_args"] = _parsed_args(template_args)
        loaded = loading.load("chat", model, sampling.adapters(model))
        options = {**loaded.sampling_defaults, **options}
        conversation = Conversation(loaded, terminal, options, as_json, stats)
        for messages in conversation.run(system and _as_typed(system)):
            if output is not None:
                terminal.emit([json.dumps(messages, ensure_ascii=False, indent=1)], file)


def _as_typed(text: str) -> str:
    """Normalizes Windows line ends. `$(cat FILE)` strips a last `\\n`, but leaves its `\\r`."""
    return (text.rstrip("\r\n") if text.endswith("\r") else text).replace("\r\n", "\n")


def _parsed_args(text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Error(f"--template-args is not valid JSON: {error}") from None
