"""The `mcua` command: picks a subcommand, parses its flags, and turns failures into a line or two."""

import logging
import os
import re
import signal
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from absl import flags

from mcua_jax.cli.actions import Invocation
from mcua_jax.cli.commands import COMMANDS, READING, Command
from mcua_jax.errors import UserError

_HELP = ("--help", "-h", "help")
_OVERRIDE = "--config."


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 0 on success, 1 on a mistake or an unreadable image, 130 on a signal, and 141 on a closed pipe."""
    try:
        status = _main(*(sys.argv[1:] if argv is None else argv) or ["--help"])
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        with suppress(BrokenPipeError):
            print("Stopped, because the program that read the output has closed it.", file=sys.stderr, flush=True)
        # Python would otherwise fail again when it flushes the streams at exit.
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return 141


def _main(name: str, *arguments: str) -> int:
    if name in _HELP:
        print(_overview())
        return 0
    log, handler = logging.getLogger("mcua_jax"), logging.StreamHandler()
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    # XLA narrates its start-up, and Orbax logs a traceback for each failure that it also raises.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    logging.getLogger("absl").disabled = True
    # tifffile logs each fault of a file that we then name ourselves.
    logging.getLogger("tifffile").disabled = True
    # Pillow warns of a very large image, which would only repeat our own error.
    warnings.filterwarnings("ignore", message="Image size .* exceeds limit")
    earlier_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if name not in COMMANDS:
            raise UserError(f"There is no command {name!r}. Choose from {', '.join(COMMANDS)}.")
        return _run(name, COMMANDS[name], list(arguments))
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
    except BrokenPipeError:
        raise
    except OSError as error:
        where = error.filename or "A file could not be read or written"
        print(f"Error: {where}: {error.strerror or error}. Mend that and run it again.", file=sys.stderr)
    except KeyboardInterrupt:
        print("Stopped. The same command resumes the run." if name == "train" else "Stopped.", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, earlier_handler)
    return 1


def _run(name: str, command: Command, arguments: list[str]) -> int:
    values = flags.FlagValues()
    for flag in command.flags:
        flag.define(flag.name, flag.default, flag.help, flag_values=values)
    if set(arguments) & set(_HELP[:2]):
        print(_help(name, command))
        return 0
    arguments, overrides = _take_overrides(arguments) if name in ("train", "sample") else (arguments, {})
    try:
        _, *inputs = values([name, *arguments])
    except flags.Error as error:
        raise UserError(f"{str(error).rstrip('.')}. See `mcua {name} --help`.") from error
    if missing := [flag.name for flag in command.flags if flag.required and not values[flag.name].value]:
        raise UserError(f"`mcua {name}` needs --{missing[0]}, as in: {command.example}")
    if bool(inputs) != bool(command.inputs):
        problem = f"needs {command.inputs}" if command.inputs else f"takes flags only, not {inputs[0]!r}"
        raise UserError(f"`mcua {name}` {problem}, as in: {command.example}")
    options: dict[str, Any] = values.flag_values_dict()
    inputs = _apply_reading(options, inputs)
    if "group" in options:
        options["groups"] = _parse_groups(options.pop("group") or ())
    # Before any file of the user's runs, since that may start JAX's backend.
    if command.runs_models(options):
        from mcua_jax.cli.tuning import tune_process

        tune_process()
    for plugin in options.pop("plugin", None) or ():
        from mcua_jax.presets import run_python_file

        run_python_file(plugin)
    return command.run(Invocation(options, inputs, overrides))


def _apply_reading(options: dict[str, Any], inputs: list[Any]) -> list[Any]:
    """Moves the flags that say how to read data into `data` or, for a command without it, into each input."""
    stated = {flag.name: value for flag in READING if (value := options.pop(flag.name, None)) is not None}
    if not stated:
        return inputs
    from mcua_jax.data.reading import DataSource

    if "data" not in options:
        return [DataSource(path, **stated) for path in inputs]
    if options["data"] is None:
        raise UserError(f"--{next(iter(stated))} says how to read --data, which is not given.")
    options["data"] = DataSource(options["data"], **stated)
    return inputs


def _parse_groups(texts: Sequence[str]) -> dict[str, list[str]]:
    """Each is `NAME:CLASS,CLASS`, or the classes alone, which are then its name. Those of one name add up."""
    groups: dict[str, list[str]] = {}
    for text in texts:
        name, *members = re.split("[:=]", text, maxsplit=1)
        groups.setdefault(name.strip(), []).extend(flags.ListParser().parse(members[0] if members else name))
    return groups


def _take_overrides(arguments: list[str]) -> tuple[list[str], dict[str, str]]:
    """Separates `--config.FIELD=VALUE`, whose fields depend on the config, from the fixed flags."""
    rest, overrides, stream = [], {}, iter(arguments)
    for argument in stream:
        if argument.startswith(_OVERRIDE):
            field, has_value, value = argument.removeprefix(_OVERRIDE).partition("=")
            overrides[field] = value if has_value else next(stream, "")
        else:
            rest.append(argument)
    return rest, overrides


def _overview() -> str:
    lines = [f"  {name:<10} {command.summary}" for name, command in COMMANDS.items()]
    return "\n".join(["Usage: mcua COMMAND [flags]", "", *lines, "", "`mcua COMMAND --help` lists a command's flags."])


def _help(name: str, command: Command) -> str:
    lines = [f"Usage: mcua {name} [flags] {command.inputs}".rstrip(), "", command.summary, ""]
    for flag in command.flags:
        note = " Required." if flag.required else f" Default: {flag.default}." if flag.default else ""
        lines.append(f"  --{flag.name:<16} {flag.help}{note}")
    return "\n".join([*lines, "", f"Example: {command.example}"])
