"""Random well-formed commands get the same replies from Larder and from memcached.

CAS tokens differ between the two, so each side uses its own, and replies are compared by whether a
key's token has changed. With MEMCACHED naming 1.6.45, the streams hold meta commands too.
SEEDS sets how many streams run.
"""

import os
import random
import re

import pytest

from harness import Memcached
from harness.binary import Op, counting, exchange, expiring, request, storing
from transcript import say

SEEDS = range(int(os.environ.get("SEEDS", 4)))
BATCHES = 400
# At times memcached changes a counter in place, which pads it with spaces and keeps its meta marks.
# So counters are never appended to, measured or marked, and trailing spaces are not compared.
COUNTERS = [b"m", b"n"]
STRINGS = [b"a", b"caf\xc3\xa9:\xff", b"k" * 250]
KEYS = COUNTERS + STRINGS
FLAGS = [0, 0, 1, 16, 2**32 - 1]
# Nothing expires during a run: these are for ever, distant or already past.
EXPIRIES = [0, 0, 10_000, 2_592_000, 2_592_001]
WRONG_TOKEN = 2**62
VERBS = ["set", "add", "replace", "append", "prepend", "get", "gat", "touch", "incr", "decr", "delete"]


class Side:
    """One server, and the last CAS token that it gave for each key."""

    def __init__(self, wire, largest):
        self.wire = wire
        self.largest = largest
        self.tokens = {}

    def token(self, rng, key):
        return self.tokens.get(key, WRONG_TOKEN) if rng.random() < 0.8 else WRONG_TOKEN

    def note(self, key, token):
        before, self.tokens[key] = self.tokens.get(key), token
        return "same token" if before == token else "new token"


def random_key(rng, verb):
    return rng.choice({"incr": COUNTERS, "decr": COUNTERS, "append": STRINGS}.get(verb, KEYS))


def random_number(rng, side):
    return rng.choice([0, 1, 9, 10, 99, 12345, side.largest // 2, side.largest])


def random_value(rng, side):
    if rng.random() < 0.5:
        return b"%d" % random_number(rng, side)
    data = rng.randbytes(rng.choice([0, 5, 5, 100, 300, 5000, 70_000]))
    return b"x" + data if rng.random() < 0.9 else b""


def text_command(rng, side):
    verb = rng.choice([*VERBS, "set", "cas", "gets", "gets", "gats"])
    key, expiry, value = random_key(rng, verb), rng.choice([*EXPIRIES, -1]), random_value(rng, side)
    keys = b" ".join(rng.choices(KEYS, k=rng.randint(1, 6)))
    quiet, block = rng.choice([b"", b"", b" noreply"]), b""
    if rng.random() < 0.01:
        return b"flush_all%b\r\n" % quiet
    match verb:
        case "get" | "gets":
            arguments = keys
        case "gat" | "gats":
            arguments = b"%d %b" % (expiry, keys)
        case "touch":
            arguments = b"%b %d%b" % (key, expiry, quiet)
        case "delete":
            arguments = key + quiet
        case "incr" | "decr":
            arguments = b"%b %d%b" % (key, random_number(rng, side), quiet)
        case _:
            token = b" %d" % side.token(rng, key) if verb == "cas" else b""
            arguments = b"%b %d %d %d%b%b" % (key, rng.choice(FLAGS), expiry, len(value), token, quiet)
            block = value + b"\r\n"
    return b"%b %b\r\n%b" % (verb.encode(), arguments, block)


def meta_command(rng, side):
    verb = rng.choice(["mg", "mg", "ms", "md", "ma"])
    key, value = rng.choice(COUNTERS if verb == "ma" else KEYS), random_value(rng, side)
    ttl = f"T{rng.choice([0, 10_000, 50_000])}"
    options = {
        "mg": ["c", "f", "s", "t", "v", "v", "N10000", "R20000"],
        "ms": ["s", "F7", "N10000", "M" + rng.choice("SERPA")],
        "md": ["I", "I x"],
        "ma": ["c", "t", "v", "N10000", "J5", f"D{random_number(rng, side)}", "M" + rng.choice("ID+-")],
    }[verb] + ["q", "Oxyz", ttl, f"C{side.token(rng, key)}"]
    if verb == "ma":
        options.remove(ttl)  # memcached loses it when the number gets longer
    if key in COUNTERS:
        options = [option for option in options if option not in ("s", "MA", "I", "I x", "R20000")]
    picked = dict.fromkeys(" ".join(rng.sample(options, rng.randint(0, 4))).split())
    # memcached shows no TTL for an item that a later N creates.
    chosen = " ".join(sorted(picked, key=lambda flag: flag == "t" and "N10000" in picked))
    length, block = (b" %d" % len(value), value + b"\r\n") if verb == "ms" else (b"", b"")
    return b"%b %b%b k %b\r\n%b" % (verb.encode(), key, length, chosen.encode(), block)


def text_replies(side, commands):
    rest, replies = say(side.wire, b"".join(commands)), []
    while rest:
        line, _, rest = rest.partition(b"\r\n")
        words = line.split(b" ")
        value = b""
        if words[0] in (b"VALUE", b"VA"):
            length = int(words.pop(3 if words[0] == b"VALUE" else 1))
            value, rest = rest[:length].rstrip(b" "), rest[length + 2 :]
        if words[0] == b"VALUE" and len(words) == 4:
            words[3] = side.note(words[1], int(words[3]))
        elif words[0] in (b"VA", b"HD"):
            words = [comparable_flag(side, words[1].removeprefix(b"k"), word) for word in words]
        replies.append((words, value))
    return replies


def comparable_flag(side, key, word):
    if re.fullmatch(rb"c\d+", word):
        return side.note(key, int(word[1:]))
    if re.fullmatch(rb"t\d+", word):
        return round(int(word[1:]), -3)
    return word


def binary_command(rng, side):
    verb = rng.choice([*VERBS, "set", "getk", "gatk"])
    key, expiry, value = random_key(rng, verb), rng.choice(EXPIRIES), random_value(rng, side)
    options = {"opaque": KEYS.index(key), "cas": side.token(rng, key) if rng.random() < 0.25 else 0}
    op = Op[verb.upper() + "Q" * (rng.random() < 0.3 and verb != "touch")]
    if rng.random() < 0.01:
        return request(rng.choice([Op.FLUSH, Op.FLUSHQ]))
    match verb:
        case "set" | "add" | "replace":
            return request(op, key, value, storing(rng.choice(FLAGS), expiry), **options)
        case "append" | "prepend":
            return request(op, key, value, **options)
        case "gat" | "gatk" | "touch":
            return request(op, key, extras=expiring(expiry), **options)
        case "incr" | "decr":
            extras = counting(random_number(rng, side), 42, rng.choice([expiry, 0xFFFFFFFF]))
            return request(op, key, extras=extras, **options)
    return request(op, key, **options)


def binary_replies(side, commands):
    replies = exchange(side.wire, *commands)
    for reply in replies:
        reply.cas = reply.cas and side.note(KEYS[reply.opaque], reply.cas)
        reply.value = reply.value.rstrip(b" ")
    return replies


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("protocol", ["text", "binary"])
def test_the_same_replies(larder, cleanup, protocol, seed):
    # Now and then, the thread that this turns off carries an item past a flush.
    memcached = cleanup(Memcached("-o", "no_lru_maintainer"))
    is_current = memcached.stats()["version"] == "1.6.45"
    generators, replies = [binary_command], binary_replies
    if protocol == "text":
        generators, replies = [text_command] + [meta_command] * is_current, text_replies
    # At random, 1.6.18 finds a number from 2**63 up non-numeric: it looks for a sign past its end.
    largest = 2**64 - 1 if is_current else 2**32
    sides = [Side(cleanup(server.connect()), largest) for server in (larder, memcached)]

    history = []
    for batch in range(BATCHES):
        answers = []
        for side in sides:
            rng = random.Random(f"{seed} {batch}")
            commands = [rng.choice(generators)(rng, side) for _ in range(rng.randint(1, 8))]
            answers.append(replies(side, commands))
        history += [repr(command.replace(KEYS[-1], b"K250")[:80]) for command in commands] + ["--"]
        assert answers[0] == answers[1], "\n".join(history[-30:])
