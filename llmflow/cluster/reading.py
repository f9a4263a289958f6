"""Chooses the source, and calls it in a child process: a large cluster's answer takes seconds to parse."""

from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

import anyio
import anyio.to_process
import trio

from llmflow.cluster.accounts import build_mirror
from llmflow.cluster.sources.commands import CommandSource
from llmflow.cluster.sources.library import LibrarySource
from llmflow.cluster.sources.rest import RestSource
from llmflow.cluster.sources.source import SlurmError, Source
from llmflow.config.mirror import Mirror
from llmflow.config.settings import Settings
from llmflow.config.slurm import SlurmAccess

TIMEOUT = 600
CHILDREN = 3

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


def source_of(access: SlurmAccess) -> Source:
    """Equal settings give equal sources."""
    if access.source != "rest":
        return CommandSource() if access.source == "commands" else LibrarySource()
    if not (access.url and access.token_file):
        raise SlurmError('The slurm block needs url and token_file, or else source = "commands".')
    return RestSource(access.url, access.token_file, access.user_name, access.api_version, access.ca_file)


def read_mirror_now(settings: Settings) -> Mirror | None:
    """For a command, which has no event loop. None if the accounts are not mirrored."""
    if not (settings.slurm and settings.slurm.mirror):
        return None
    return build_mirror(trio.run(Reader().call, source_of(settings.slurm).associations), settings.slurm.cluster)


class Reader:
    def __init__(self) -> None:
        self._children = anyio.CapacityLimiter(CHILDREN)

    async def call(self, read: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        """Whatever goes wrong, it raises `SlurmError`."""
        try:
            with trio.move_on_after(TIMEOUT):
                return await anyio.to_process.run_sync(read, *arguments, cancellable=True, limiter=self._children)
        except SlurmError:
            raise
        except (anyio.BrokenWorkerProcess, SystemExit):
            raise SlurmError(
                "The process that reads Slurm ended. With pyslurm, check that slurm.conf exists."
            ) from None
        except Exception as error:
            raise SlurmError(f"Slurm's answer could not be read ({error!r}).") from error
        raise SlurmError(f"Slurm did not answer in {TIMEOUT} s.")
