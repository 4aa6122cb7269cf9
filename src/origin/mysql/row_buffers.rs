//! The memory that the driver takes from `malloc` to read a large row.

/// A longer row comes in several packets.
const LONGEST_PACKET: usize = 0xff_ffff;

/// What the driver holds while it reads a row of this size. It receives a packet into one buffer and
/// copies it into another, behind its header. Several packets are then joined in a third.
pub fn held_for(row: usize) -> usize {
    if row < LONGEST_PACKET { 2 * row } else { 2 * LONGEST_PACKET + row }
}
