"""Checks a conversation in the text or meta protocol, written a request to a line.

    request => reply

`|` stands for CRLF, and a last `|` is implied on both sides. In a reply, `#` is any number, and `~N`
is N seconds of a clock that may have ticked. {BADFMT} and the other names below are filled in.
"""

import re

NAMES = {
    "BADFMT": "CLIENT_ERROR bad command line format",
    "TOO_LARGE": "SERVER_ERROR object too large for cache",
    "NON_NUMERIC": "CLIENT_ERROR cannot increment or decrement non-numeric value",
    "KEY250": "k" * 250,
    "KEY251": "k" * 251,
    "MIB": "x" * (1 << 20),
}
SECONDS_OF_SLACK = 5
END_OF_REPLY = re.compile(rb"MN\r\nVERSION .*\r\nMN\r\n$")


def say(wire, request):
    """Everything that the server answers to `request`, however many lines that is."""
    wire.send(request + b"mn\r\nversion\r\nmn\r\n")
    reply = b""
    while not (end := END_OF_REPLY.search(reply, max(0, len(reply) - 100))):
        reply += wire.raw_line()
    return reply[: end.start()]


def converse(wire, script, **names):
    def on_the_wire(text):
        text = text.strip().format(**NAMES, **names)
        return (text + "|" if text else "").replace("|", "\r\n").encode("latin-1")

    def seconds(match):
        return b"(%b)" % b"|".join(b"%d" % (int(match[1]) + 1 - n) for n in range(SECONDS_OF_SLACK + 2))

    for line in script.strip().split("\n"):
        request, expected = map(on_the_wire, line.split("=>"))
        pattern = re.sub(rb"\\~(\d+)", seconds, re.escape(expected)).replace(rb"\#", rb"\d+")
        reply = say(wire, request)
        assert re.fullmatch(pattern, reply), f"{line.strip()}\n  got {reply[:300]!r}"
