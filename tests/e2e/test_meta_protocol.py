"""The meta protocol, as memcached 1.6.45 speaks it. See transcript.py for the notation."""

import pytest

from transcript import converse

SCRIPTS = {
    "hits and misses": """
        mg k s v f t c k Oabc => EN kk Oabc
        ms k 2 F9|hi => HD
        mg k => HD
        mg k v => VA 2|hi
        mg k Pproxy Lpath t => HD t-1
        get k => VALUE k 9 2|hi|END
        mn => MN
    """,
    "flags come back in the order asked": """
        ms k 2 F9 T100|hi => HD
        mg k s f k Oabc c t => HD s2 f9 kk Oabc c# t~100
        mg k t c Oabc k v f s => VA 2 t~100 c# Oabc kk f9 s2|hi
    """,
    "order changes meaning": """
        ms k 1 T100|a => HD
        mg k t T500 => HD t~100
        mg k T900 t => HD t~900
        mg k T100 R50|mg k R50 T10|mg k R50 T900 => HD|HD|HD W
        mg a N30 T100 t|mg b T100 N30 t => HD t~100 W|HD t~30 W
        ma c N30 T100 t|ma d T100 N30 t => HD t~100|HD t~30
        ma c t T500|mg c t => HD t~100|HD t~500
    """,
    "q hides only the usual outcome": """
        mg k q v =>
        ms k 1 q|1 =>
        mg k q v => VA 1|1
        ma k q v =>
        ms k 1 q ME|b => NS
        ms k 1 q C18446744073709551615|b => EX
        md k q =>
        md k q => NF
        ma k q => NF
        mg k q Y => CLIENT_ERROR invalid flag
    """,
    "errors": """
        mg k Y => CLIENT_ERROR invalid flag
        mg k v v => CLIENT_ERROR duplicate flag
        mg k O1234567890123456789012345678901 => EN O1234567890123456789012345678901
        mg k O12345678901234567890123456789012 => CLIENT_ERROR opaque token too long
        mg !!!! b => CLIENT_ERROR error decoding key
        mg {KEY251} => {BADFMT}
        mg => {BADFMT}
        ms k => {BADFMT}
    """,
    "a refused ms skips its block": """
        ms k 3|old => HD
        ms k 9 Y|flush_all => CLIENT_ERROR invalid flag
        ms k 9 F4294967296|flush_all => {BADFMT}
        ms k 9 Mx|flush_all => CLIENT_ERROR invalid mode for ms M token
        ms k 3|newXYmn => CLIENT_ERROR bad data chunk|MN
        mg k v => VA 3|old
    """,
    "ms modes": """
        ms k 1 MR|a => NS
        ms k 1 MA|a => NS
        ms k 1 ME F5|b => HD
        ms k 3 ME s c|xyz => NS s3 c0
        ms k 1 MA s|c => HD s2
        ms k 1 MP s|a => HD s3
        mg k f v => VA 3 f5|abc
        ms k 1 MR|r => HD
        ms k 1 MS k Oz|s => HD kk Oz
        mg k f v => VA 1 f0|s
    """,
    "an append can create": """
        ms k 1 MA N30|a => HD
        ms k 1 MA N900|b => HD
        mg k t v => VA 2 t~30|ab
    """,
    "compare and choose the token": """
        ms k 1 C5|a => NF
        ms k 1 E500 c|1 => HD c500
        ms k 1 C499|b => EX
        ms k 1 MA C499|b => EX
        ms k 1 MA C500 E501|2 => HD
        mg k C501 v => HD
        mg k C500 c v => VA 2 c501|12
        ma k C500 => EX
        ma k C501 E502 c v => VA 2 c502|13
        ms k 1 C0|b|md k C0 => EX|EX
        ms k 1 MA C0|0|ma k C0 E502 v => HD|VA 3|131
        md k C501 => EX
        md k C502 => HD
    """,
    "an oversized ms drops the old value": """
        ms k 3|old => HD
        ms k 1048576 q|{MIB} => {TOO_LARGE}
        mg k => EN
    """,
    "one reader wins a miss": """
        mg k N30 s t => HD s0 t~30 W
        mg k N30 s => HD s0 Z
        get k => VALUE k 0 0||END
        add k 0 0 1|a => NOT_STORED
        ms k 1|a => HD
        mg k N30 v => VA 1|a
    """,
    "one reader wins an early recache": """
        ms k 1 T100|a => HD
        mg k R30 => HD
        mg k R300 => HD W
        mg k R300 => HD Z
        ms forever 1|a => HD
        mg forever R300 => HD
    """,
    "an invalidated item is served as stale": """
        ms k 1 E500|a => HD
        md k I T30 => HD
        mg k t v => VA 1 t~30 X W|a
        mg k v => VA 1 Z X|a
        get k => VALUE k 0 1|a|END
        ms k 1 C500|b => EX
        ms k 1|c => HD
        mg k v => VA 1|c
    """,
    "md": """
        ms k 1 F7 T500|a => HD
        md k x => HD
        mg k f t v => VA 0 f0 t-1|
        md k x T100 F3 => HD
        mg k t f => HD t~100 f3
        ma k C1 => {NON_NUMERIC}
        md k T30 k Oz => HD kk Oz
        md k k Oz => NF kk Oz
    """,
    "a write with an older token can be stored as stale": """
        ms k 1 E500|a => HD
        ms k 1 C501 I|c => EX
        ms k 1 C499 I|b => HD
        mg k v => VA 1 X W|b
    """,
    "h tells whether it had been read": """
        ms k 1|a => HD
        mg k h u => HD h0
        mg k h l => HD h0 l~2
        mg k h => HD h1
        ms k 1|b => HD
        mg k h => HD h0
    """,
    "ma": """
        ma k => NF
        ma k N0 J5 D100 v t => VA 1 t-1|5
        ma k => HD
        ma k MI D10 v => VA 2|16
        ma k M+ v => VA 2|17
        ma k MD D2 v => VA 2|15
        ma k M- D99 T100 t v => VA 1 t~100|0
        ma new N30 q =>
        mg new t v => VA 1 t~30|0
        ms k 1|x => HD
        ma k => {NON_NUMERIC}
    """,
    "base64 keys share the key space": """
        ms Zm9v 1 b k|a => HD kZm9v b
        get foo => VALUE foo 0 1|a|END
        mg Zm9v b k v => VA 1 kZm9v b|a
        mg YSBiDQo= b k => EN kYSBiDQo= b
        ms YSBiDQo= 1 b|1 => HD
        ma YSBiDQo= b v => VA 1|2
        md YSBiDQo= b k => HD kYSBiDQo= b
    """,
    "me": """
        me k => EN
        ms k 1 E77|a => HD
        me k => ME k exp=-1 la=# cas=77 fetch=no cls=1 size=#
    """,
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_conversation(wire, name):
    converse(wire, SCRIPTS[name])
