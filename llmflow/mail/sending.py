"""Hands a message to the relay: over TLS unless the settings say otherwise, and within one deadline."""

import copy
import logging
import smtplib
import socket
import ssl
from contextlib import closing, suppress
from email.message import EmailMessage
from email.utils import formatdate, make_msgid

import trio

from llmflow.config.mail import Smtp
from llmflow.errors import OperatorError

log = logging.getLogger(__name__)


class MailError(OperatorError):
    """The relay did not say that it took the message."""


async def send_mail(smtp: Smtp, message: EmailMessage) -> None:
    """From, To, Date and Message-ID are filled in where the message lacks them.

    It returns once the relay has taken the message for at least one recipient, and logs those that it refused.
    """
    session = _Session(smtp, _completed(smtp, message))
    try:
        with trio.move_on_after(smtp.timeout):
            await trio.to_thread.run_sync(session.deliver, abandon_on_cancel=True)
    except OSError as error:  # smtplib's and ssl's errors are among them
        raise MailError(f"Cannot send mail through {smtp.server}: {_explain(error, smtp)}") from None
    finally:
        session.hang_up()
    if not session.delivered:
        raise MailError(f"Cannot send mail through {smtp.server}: {_explain(TimeoutError(), smtp)}")


def _completed(smtp: Smtp, message: EmailMessage) -> EmailMessage:
    message = copy.deepcopy(message)
    if not any(name in message for name in ("To", "Cc", "Bcc")):
        if not smtp.to:
            raise MailError('The mail has no recipient. In the smtp block, set: to = ["ADDRESS"]')
        message["To"] = ", ".join(smtp.to)
    identifier = make_msgid(domain=smtp.sender.rpartition("@")[2])
    for name, value in {"From": smtp.sender, "Date": formatdate(usegmt=True), "Message-ID": identifier}.items():
        if name not in message:
            message[name] = value
    return message


class _Session(smtplib.SMTP):
    """`deliver` blocks a thread, which `hang_up` frees from another."""

    def __init__(self, smtp: Smtp, message: EmailMessage) -> None:
        # Left to itself, smtplib would look up this host's name in the DNS.
        super().__init__(local_hostname=socket.gethostname(), timeout=smtp.timeout)
        self.delivered = False
        self._host = smtp.server.host  # which starttls() checks the certificate against
        self._smtp = smtp
        self._message = message
        self._abandoned = False
        self._line: socket.socket | None = None

    def deliver(self) -> None:
        smtp = self._smtp
        try:
            with closing(self):
                code, greeting = self.connect(*smtp.server)
                if code != 220:
                    raise smtplib.SMTPConnectError(code, greeting)
                if smtp.tls == "starttls":
                    self.starttls(context=self._trust())
                if smtp.username and smtp.password_file:
                    self.login(smtp.username, smtp.password_file.value)
                refused = self.send_message(self._message, smtp.sender)
                self.delivered = True
                if refused:
                    log.warning("%s refused mail for %s.", smtp.server, ", ".join(refused))
                with suppress(OSError):
                    self.quit()
        finally:
            if self._line:
                self._line.close()

    def hang_up(self) -> None:
        self._abandoned = True
        if self._line:
            with suppress(OSError):
                self._line.shutdown(socket.SHUT_RDWR)

    def _get_socket(self, host: str, port: int, timeout: float) -> socket.socket:
        self.sock = socket.create_connection((host, port), timeout)
        self._line = self.sock.dup()  # TLS takes the original over
        if self._abandoned:
            raise TimeoutError
        return self._trust().wrap_socket(self.sock, server_hostname=host) if self._smtp.tls == "implicit" else self.sock

    def _trust(self) -> ssl.SSLContext:
        try:
            return ssl.create_default_context(cafile=self._smtp.ca_file)  # TLS 1.2 or later
        except OSError as error:
            raise MailError(f"Cannot use {self._smtp.ca_file} ({error.strerror}). It must be a PEM file.") from None


def _explain(error: OSError, smtp: Smtp) -> str:
    match error:
        case ssl.SSLCertVerificationError():
            return f"its certificate is not trusted ({error.verify_message}). Check server, or give ca_file."
        case ssl.SSLError():
            return f'TLS failed ({error.reason}). Port 465 takes tls = "implicit", and the others "starttls".'
        case smtplib.SMTPNotSupportedError() if "STARTTLS" in str(error):
            return 'it does not offer STARTTLS. Enable that on the relay, or set: tls = "none"'
        case smtplib.SMTPAuthenticationError():  # its answer may quote what it was sent
            return f"it refused the login ({error.smtp_code}). Check username and password_file."
        case smtplib.SMTPRecipientsRefused():
            return f"it refused every recipient ({', '.join(error.recipients)}). Check the addresses."
        case smtplib.SMTPResponseException():
            said = error.smtp_error if isinstance(error.smtp_error, str) else error.smtp_error.decode(errors="replace")
            return f"it answered {error.smtp_code} {' '.join(said.split())[:200]}"
    if isinstance(error, TimeoutError) or isinstance(error.__context__, TimeoutError):
        return f'it did not finish in {smtp.timeout:g} s. Raise timeout; port 465 takes tls = "implicit".'
    return f"{str(error.strerror or error).rstrip('.')}. Check the smtp block."
