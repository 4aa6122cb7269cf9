//! How short inputs reach large values and long lines.

/// The first few of this byte each stand for a page of them.
const WIDE: u8 = b'~';
const WIDE_LEN: usize = 4096;
const MOST_WIDE: usize = 12;

pub fn widen(input: &[u8]) -> Vec<u8> {
    input.splitn(MOST_WIDE + 1, |&byte| byte == WIDE).collect::<Vec<_>>().join(&[WIDE; WIDE_LEN][..])
}
