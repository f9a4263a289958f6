"""What several commands have in common: finding the configuration, and calling the running gateway."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from llmflow.errors import OperatorError
from llmflow.state import ADMIN_SOCKET, short_path

if TYPE_CHECKING:
    from llmflow.config.settings import Settings

config_option = click.option(
    "-c",
    "--config",
    type=click.Path(dir_okay=False, path_type=Path),
    envvar="LLMFLOW_CONFIG",
    show_envvar=True,
    help="The configuration file.",
)


def read_settings(config: Path | None) -> "Settings":
    """Without a file, those of a gateway that `serve --upstream` started."""
    from llmflow.config.loading import load_settings
    from llmflow.config.settings import Settings

    return load_settings(config) if config else Settings()


def call_gateway(settings: "Settings", method: str, path: str, **arguments: Any) -> Any:
    """Call the admin API over the socket in the state directory."""
    import httpx

    from llmflow.config.credentials import master_key

    try:
        (settings.state_dir / ADMIN_SOCKET).stat()
        with short_path(settings.state_dir) as folder:
            transport = httpx.HTTPTransport(uds=str(folder / ADMIN_SOCKET), verify=False)
            headers = {"authorization": f"Bearer {master_key(settings)}".encode()}
            with httpx.Client(transport=transport, trust_env=False, timeout=90) as client:
                response = client.request(method, f"http://llmflow{path}", headers=headers, **arguments)  # type: ignore[arg-type]
    except PermissionError:
        raise OperatorError(f"You may not enter {settings.state_dir}. Run this as the gateway's user.") from None
    except (FileNotFoundError, httpx.ConnectError):
        raise OperatorError(
            f"No gateway is running on {settings.state_dir}. Start it, or name its configuration with -c."
        ) from None
    except httpx.HTTPError as error:
        raise OperatorError(f"The gateway did not answer ({error}). Look at its log.") from None
    if response.status_code == 500:
        raise OperatorError("The gateway met an unexpected error. Look at its log.")
    if response.is_error:
        raise OperatorError(response.json()["error"]["message"])
    return response.json()
