"""The alerts block."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from llmflow.config.section import Section
from llmflow.config.values import Duration, FilePath, ListenAddress, SecretFile, matching

MailAddress = Annotated[
    str, matching(r"[A-Za-z0-9.!#$%&'*+/=?^_`{|}~-]+@[A-Za-z0-9.-]+", 'a plain address, such as "ops@example.org"')
]


class Smtp(Section):
    """The relay that mail goes through."""

    server: ListenAddress
    """Its host and port, such as `"mail.example.org:587"`."""
    sender: MailAddress = Field(alias="from")
    """The sender's address."""
    to: Annotated[list[MailAddress], Field(max_length=50)] = []
    """Who gets the mail that names nobody else."""
    tls: Literal["starttls", "implicit", "none"] = "starttls"
    """With `starttls`, nothing is sent unless the relay upgrades to TLS. `implicit` is for port 465."""
    allow_cleartext: bool = False
    """Permits `tls = "none"` for a relay on another host."""
    ca_file: FilePath | None = None
    """The authority of the relay's certificate, if the system does not trust it."""
    username: Annotated[str, matching(r"[ -~]{1,256}", "1 to 256 ASCII characters")] | None = None
    """For a relay that asks for a login."""
    password_file: SecretFile | None = None
    """Its password, which never goes to another host without TLS."""
    timeout: Duration = 30
    """For the whole exchange, connecting included."""

    @model_validator(mode="after")
    def _is_safe(self) -> Self:
        if self.server.host == "0.0.0.0" or not self.server.port:
            raise ValueError('needs the relay\'s host and port, such as: server = "mail.example.org:587"')
        if (self.username is None) != (self.password_file is None):
            raise ValueError("needs both username and password_file, or neither")
        if self.password_file and not self.password_file.value.isascii():
            raise ValueError("needs a password of ASCII characters only")
        if self.tls == "none" and not self.server.is_loopback:
            if self.password_file:
                raise ValueError('would send its password to another host in clear text. Set: tls = "starttls"')
            if not self.allow_cleartext:
                raise ValueError("would send mail to another host in clear text. Use TLS, or: allow_cleartext = true")
        return self


class Alerts(Section):
    """How llmflow reaches people."""

    smtp: Smtp | None = None


class MailSettings(Section):
    """Its part of the top level."""

    alerts: Alerts = Alerts()
