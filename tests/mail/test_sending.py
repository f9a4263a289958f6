import socket
from contextlib import ExitStack, suppress
from email import message_from_bytes, policy
from email.message import EmailMessage
from types import SimpleNamespace

import pytest
import trio
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from llmflow.config.loading import ConfigError, parse_settings
from llmflow.mail.sending import MailError, send_mail
from tests.support.processes import free_port

pytestmark = pytest.mark.filterwarnings("ignore:Session.login_data is deprecated")

LOGIN = 'username = "llmflow"\npassword_file = "password"'


class Inbox(list):
    async def handle_RCPT(self, server, session, envelope, address, options):  # noqa: N802
        if address.startswith("nobody"):
            return "550 No such user"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):  # noqa: N802
        message = message_from_bytes(envelope.content, policy=policy.default)
        encrypted = server.transport.get_extra_info("ssl_object") is not None
        self.append(SimpleNamespace(to=envelope.rcpt_tos, message=message, tls=encrypted, login=session.authenticated))
        return "250 OK"


@pytest.fixture
def smtp(tmp_path):
    def smtp(server, more=""):
        (tmp_path / "password").touch(0o600)
        (tmp_path / "password").write_text("correct horse")
        block = f'server = "{server}"\nfrom = "llmflow@example.org"\nto = ["ops@example.org"]\n{more}'
        return parse_settings(f"alerts {{\nsmtp {{\n{block}\n}}\n}}\n", tmp_path / "gateway.hcl").alerts.smtp

    return smtp


@pytest.fixture
def relay():
    with ExitStack() as stack:

        def start(password=b"correct horse", **options):
            def check(server, session, envelope, mechanism, login):
                return AuthResult(success=tuple(login) == (b"llmflow", password), handled=False)

            inbox, port = Inbox(), free_port()
            controller = Controller(inbox, "127.0.0.1", port, server_hostname="relay", authenticator=check, **options)
            controller.start()
            stack.callback(controller.stop)
            return f"127.0.0.1:{port}", inbox

        yield start


def letter(**headers):
    message = EmailMessage()
    for name, value in {"Subject": "Rapport de décembre", **headers}.items():
        message[name] = value
    message.set_content("Łódź\n.\nend")
    message.add_attachment(bytes(range(256)), "application", "pdf", filename="report.pdf")
    return message


async def test_starttls_is_the_default_and_the_message_arrives_whole(relay, smtp, certificates):
    server, inbox = relay(tls_context=certificates.server)
    await send_mail(smtp(server, f'ca_file = "{certificates.authority}"\n{LOGIN}'), letter())
    [mail] = inbox
    assert (mail.tls, mail.login, mail.to) == (True, True, ["ops@example.org"])
    assert (mail.message["Subject"], mail.message["From"]) == ("Rapport de décembre", "llmflow@example.org")
    assert mail.message["Message-ID"].endswith("@example.org>")
    assert mail.message.get_body().get_content().splitlines() == ["Łódź", ".", "end"]
    assert next(mail.message.iter_attachments()).get_content() == bytes(range(256))


async def test_implicit_tls(relay, smtp, certificates):
    server, inbox = relay(ssl_context=certificates.server)
    await send_mail(smtp(server, f'tls = "implicit"\nca_file = "{certificates.authority}"'), letter())
    assert [mail.tls for mail in inbox] == [True]


async def test_a_relay_without_starttls_gets_nothing_unless_tls_is_turned_off(relay, smtp):
    server, inbox = relay()
    with pytest.raises(MailError, match="does not offer STARTTLS"):
        await send_mail(smtp(server), letter())
    assert not inbox
    await send_mail(smtp(server, 'tls = "none"'), letter())
    assert [mail.tls for mail in inbox] == [False]


@pytest.mark.parametrize("fault", ["unknown authority", "other name"])
async def test_the_certificate_is_verified(relay, smtp, certificates, fault):
    server, inbox = relay(tls_context=certificates.server)
    trusting = smtp(server.replace("127.0.0.1", "localhost"), f'ca_file = "{certificates.authority}"')
    with pytest.raises(MailError, match="certificate is not trusted"):
        await send_mail(trusting if fault == "other name" else smtp(server), letter())
    assert not inbox


async def test_a_wrong_password_is_named_and_not_shown(relay, smtp, certificates):
    server, _ = relay(b"another", tls_context=certificates.server)
    with pytest.raises(MailError, match="refused the login") as refusal:
        await send_mail(smtp(server, f'ca_file = "{certificates.authority}"\n{LOGIN}'), letter())
    assert "horse" not in str(refusal.value)


async def test_one_wrong_address_does_not_stop_the_others(relay, smtp, caplog):
    server, inbox = relay()
    await send_mail(smtp(server, 'tls = "none"'), letter(To="nobody@example.org, dean@example.org"))
    assert inbox[0].to == ["dean@example.org"]
    assert "refused mail for nobody@example.org" in caplog.text
    with pytest.raises(MailError, match="refused every recipient"):
        await send_mail(smtp(server, 'tls = "none"'), letter(To="nobody@example.org"))


async def test_a_relay_that_dawdles_is_hung_up_on_at_the_deadline(smtp, nursery, mock_clock):
    hung_up = trio.Event()

    async def dawdle(stream):
        await stream.send_all(b"220-wait\r\n")
        mock_clock.jump(3600)
        with suppress(trio.BrokenResourceError):  # if the greeting was still unread
            assert await stream.receive_some() == b""
        hung_up.set()

    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    await nursery.start(trio.serve_listeners, dawdle, listeners)
    with pytest.raises(MailError, match="did not finish in 3600 s"):
        await send_mail(smtp(f"127.0.0.1:{listeners[0].socket.getsockname()[1]}", 'timeout = "1h"'), letter())
    mock_clock.rate = 1
    with trio.fail_after(30):
        await hung_up.wait()


async def test_a_relay_that_is_down(smtp):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(MailError, match="Connection refused"):
            await send_mail(smtp(f"127.0.0.1:{unused.getsockname()[1]}"), letter())


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ('tls = "none"', "allow_cleartext = true"),
        (f'tls = "none"\nallow_cleartext = true\n{LOGIN}', "password to another host"),
        ('username = "llmflow"', "both username and password_file"),
    ],
)
def test_unsafe_settings_are_refused(smtp, more, cause):
    assert smtp("mail.example.org:25", 'tls = "none"\nallow_cleartext = true').allow_cleartext
    with pytest.raises(ConfigError, match=f"gateway.hcl:2:1: smtp .*{cause}"):
        smtp("mail.example.org:25", more)
