"""Mails, as `.eml` files."""

from email.message import EmailMessage

import pytest

from tests.io.test_documents import _in_own_folder, text_of  # noqa: F401
from tests.io.test_read_rows import read
from tests.io.test_read_sources import save

HEAD = "From: a@example.com\nSubject: Order 7\n\n"


def mail(body, **how):
    message = EmailMessage()
    message["From"], message["Subject"], message["X-Mailer"] = "a@example.com", "Order 7", "Any"
    message.set_content(body, **how)
    return message


@pytest.mark.parametrize(
    ("text", "charset", "transfer"),
    [
        ("Cancel it, café.", "utf-8", "base64"),
        ("Größe", "iso-8859-1", "quoted-printable"),
        ("Отменить", "koi8-r", "8bit"),
        ("取り消し", "iso-2022-jp", "7bit"),
    ],
)
def test_a_body_is_decoded(text, charset, transfer):
    assert text_of("a.eml", bytes(mail(text, charset=charset, cte=transfer))) == HEAD + text


def test_a_charset_is_taken_as_a_mail_program_takes_it():
    content = b"Content-Type: text/plain; charset=iso-8859-1\r\n\r\n5 \x80\r\nNow\r\n"
    assert text_of("a.eml", content) == "5 €\nNow"


def test_a_body_that_names_no_charset_needs_the_encoding():
    save({"a.eml": f"{HEAD}thé".encode("cp1252")})
    assert "byte 0xE9" in read("a.eml")[1][0].message
    assert read("a.eml", encoding="cp1252")[0][0]["text"] == f"{HEAD}thé"


def test_a_mail_of_only_html_is_read_as_a_page():
    content = bytes(mail("<p><s>49</s> 35<script>x()</script>", subtype="html"))
    assert text_of("a.eml", content) == f"{HEAD}~~49~~ 35"


def test_the_richest_body_is_read_once_and_attachments_are_named():
    message = mail("See the other form.")
    message.add_alternative("<p>The damage: <img src='cid:one'>", subtype="html")
    message.get_body().add_related(b"PNG", "image", "png", cid="<one>")
    message.add_attachment(b"%PDF-", "application", "pdf", filename="Größe.pdf")
    message.add_attachment("a,b", filename="list.txt")
    assert text_of("a.eml", bytes(message)) == (
        f"{HEAD}The damage: [Picture 1]\n[Attachment: Größe.pdf]\n[Attachment: list.txt]"
    )


def test_a_forwarded_mail_is_read_with_its_own_sender():
    message, first = mail("See below."), mail("Cancel it.", cte="base64")
    first.replace_header("From", "b@example.com")
    first.add_attachment(b"PNG", "image", "png")
    message.add_attachment(first)
    assert text_of("a.eml", bytes(message)) == (
        f"{HEAD}See below.\n[Attached mail]\nFrom: b@example.com\nSubject: Order 7\n\n"
        "Cancel it.\n[Attachment: image/png]\n[End of attached mail]"
    )


def test_a_folder_of_mails_needs_no_setting_and_a_damaged_one_fails_alone():
    damaged = "Content-Type: multipart/mixed; boundary=x\n\nQ2FuY2Vs"
    save({"in/a.eml": bytes(mail("Hello")), "in/b.eml": damaged})
    (row,), (failure,) = read("in")
    assert (row["text"], "damaged" in failure.message) == (f"{HEAD}Hello", True)
