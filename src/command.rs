//! What clients can ask of one key, and what they get back, whatever the protocol.
//!
//! The protocols translate to and from these types. Their meaning is in `store::shard`.

use crate::clock::{Time, Ttl, unix_time};
use crate::memory::ValueRef;

pub const MAX_KEY: usize = 250;

/// What memcached counts against `-I` besides the key and the value. We draw the same line.
const ITEM_OVERHEAD: usize = 59;

/// The size of an item as `-I` measures it.
#[inline]
pub fn item_size(key_len: usize, value_len: usize, flags: u32) -> usize {
    ITEM_OVERHEAD + key_len + value_len + if flags == 0 { 0 } else { 4 }
}

/// Decimal digits and nothing else: `str::parse` would take a `+`, which memcached refuses.
#[inline]
pub fn number<T: TryFrom<u64>>(word: &[u8]) -> Option<T> {
    let mut number = (!word.is_empty()).then_some(0u64)?;
    for byte in word {
        let digit = byte.checked_sub(b'0').filter(|&digit| digit < 10)?;
        number = number.checked_mul(10)?.checked_add(digit.into())?;
    }
    number.try_into().ok()
}

/// A compare-and-swap token.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cas(pub u64);

impl Cas {
    /// Where a new process's tokens start, so that one from an earlier process matches only by a chance of
    /// one in a billion. It is under 2^30, because some clients hold a token in 32 bits.
    pub fn from_clock() -> Cas {
        Cas(unix_time().as_micros() as u64 % (1 << 30))
    }

    /// No token. It matches nothing.
    pub const NONE: Cas = Cas(0);
}

#[derive(Clone, Copy, Debug)]
pub enum Command<'a> {
    Read(Read),
    Write(Write<'a>),
    Delete(Delete),
    Count(Count),
    Touch {
        ttl: Ttl,
        wants_cas: bool,
    },
    /// A write of more than `-I`. A `set` that fails must not leave the old value behind.
    TooLarge {
        evict: bool,
    },
    /// A write whose value was thrown away for want of memory. The same goes for it.
    OutOfMemory {
        evict: bool,
    },
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Read {
    /// The reply shows the token, so the item must have one.
    pub wants_cas: bool,
    /// The client understands stale items and the right to recache.
    pub meta: bool,
    /// Does not count as a use of the item.
    pub peek: bool,
    pub touch: Option<Ttl>,
    /// On a miss, store an empty placeholder and win the right to fill it.
    pub vivify: Option<Ttl>,
    /// Win the right to recache if less than this remains.
    pub recache_within: Option<Ttl>,
    /// Judge that by the TTL that `touch` replaces.
    pub recache_before_touch: bool,
    /// The token to give a placeholder; [`Cas::NONE`] picks one.
    pub new_cas: Cas,
}

impl Read {
    /// Whether it does more to an item than count a use.
    #[inline]
    pub fn changes_item(&self) -> bool {
        self.touch.is_some() || self.vivify.is_some() || self.recache_within.is_some()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Set,
    Add,
    Replace,
    Append,
    Prepend,
}

#[derive(Clone, Copy, Debug)]
pub struct Write<'a> {
    pub mode: Mode,
    pub value: ValueRef<'a>,
    pub flags: u32,
    pub ttl: Ttl,
    pub compare: Option<Cas>,
    pub new_cas: Cas,
    pub wants_cas: bool,
    /// With an older token, store the value all the same, marked stale.
    pub accept_older: bool,
    /// Appending to a missing key creates it, with `ttl`.
    pub vivify: bool,
}

impl<'a> Write<'a> {
    /// Whether this is a plain `set`, which removes the old value even if it fails.
    #[inline]
    pub fn always_replaces(&self) -> bool {
        self.mode == Mode::Set && self.compare.is_none()
    }

    #[inline]
    pub fn new(mode: Mode, value: ValueRef<'a>, flags: u32, ttl: Ttl) -> Write<'a> {
        Write {
            mode,
            value,
            flags,
            ttl,
            compare: None,
            new_cas: Cas::NONE,
            wants_cas: false,
            accept_older: false,
            vivify: false,
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Delete {
    pub compare: Option<Cas>,
    pub new_cas: Cas,
    /// Keep the item, marked stale, with `ttl` if there is one.
    pub mark_stale: bool,
    pub ttl: Option<Ttl>,
    /// Replace the item with an empty one, which has `flags` and lasts for `ttl` or for ever.
    pub empty: bool,
    pub flags: u32,
}

/// `incr` and `decr`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Count {
    pub down: bool,
    pub delta: u64,
    /// The first value and TTL of a key that is missing.
    pub create: Option<(u64, Ttl)>,
    pub touch: Option<Ttl>,
    pub compare: Option<Cas>,
    pub new_cas: Cas,
    pub wants_cas: bool,
}

/// Who is to recache an item.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Recache {
    #[default]
    Nobody,
    ThisClient,
    Another,
}

/// An item on loan to a reply.
#[derive(Clone, Copy, Debug, Default)]
pub struct Item<'a> {
    pub value: ValueRef<'a>,
    pub flags: u32,
    pub cas: Cas,
    /// When it stops being fresh, after and before this command's touch.
    pub expires: Time,
    pub expired_before: Time,
    /// Whether it had been read before this command, and the seconds since it was last used.
    pub fetched: bool,
    pub idle_seconds: u32,
    pub stale: bool,
    pub recache: Recache,
}

#[derive(Clone, Copy, Debug)]
pub enum Outcome<'a> {
    /// A read or a touch found the key.
    Found(&'a Item<'a>),
    Stored {
        cas: Cas,
        len: usize,
    },
    Deleted,
    Counted {
        value: u64,
        cas: Cas,
        expires: Time,
        expired_before: Time,
    },
    NotFound,
    /// The mode's condition did not hold.
    NotStored,
    /// The token did not match.
    Exists,
    NotNumeric,
    TooLarge,
    OutOfMemory,
    /// A load failed or was late, on a route with `on_error = "error"`.
    OriginFailed,
}
