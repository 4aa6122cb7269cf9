//! The words and numbers of a command line.

use crate::clock::Ttl;
use crate::command::number;

/// Only spaces separate words, and runs of them are fine.
#[derive(Clone, Copy)]
pub struct Words<'a>(pub &'a [u8]);

impl<'a> Words<'a> {
    /// What has not been read, without its leading spaces.
    #[inline]
    pub fn rest(&self) -> &'a [u8] {
        let mut rest = self.0;
        while let [b' ', after @ ..] = rest {
            rest = after;
        }
        rest
    }

    /// Whether the last word is `noreply`.
    #[inline]
    pub(super) fn end_in_noreply(&self) -> bool {
        without_trailing_spaces(self.0).ends_with(b" noreply")
    }
}

impl<'a> Iterator for Words<'a> {
    type Item = &'a [u8];

    #[inline(always)]
    fn next(&mut self) -> Option<&'a [u8]> {
        let rest = self.rest();
        let (word, after) = rest.split_at(position_of(b' ', rest).unwrap_or(rest.len()));
        self.0 = after;
        (!word.is_empty()).then_some(word)
    }
}

/// `memchr` for haystacks so short that calling it would cost more than the search.
#[inline]
pub fn position_of(needle: u8, haystack: &[u8]) -> Option<usize> {
    let (chunks, rest) = haystack.as_chunks::<16>();
    for (n, chunk) in chunks.iter().enumerate() {
        let found = wide::u8x16::from(*chunk).simd_eq(wide::u8x16::splat(needle)).to_bitmask();
        if found != 0 {
            return Some(n * 16 + found.trailing_zeros() as usize);
        }
    }
    rest.iter().position(|&byte| byte == needle).map(|at| chunks.len() * 16 + at)
}

#[inline]
pub fn without_trailing_spaces(mut line: &[u8]) -> &[u8] {
    while let [before @ .., b' '] = line {
        line = before;
    }
    line
}

#[inline]
pub fn expiry(word: &[u8]) -> Option<Ttl> {
    Some(Ttl::from_wire(match word.strip_prefix(b"-") {
        Some(digits) => -number::<i64>(digits)?,
        None => number(word)?,
    }))
}
