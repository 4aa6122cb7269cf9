//! A socket under rustls, which decides how far rustls may read.
//!
//! rustls keeps whatever it has read, and reads past the end of a record. A connection that stops in the
//! middle of its input would so hold two records, where the kernel could have held the second.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use arrayvec::ArrayVec;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::Socket;

pub struct Records {
    pub socket: Socket,
    /// The bytes that may still be read. At zero, reads are pending, and nothing wakes the reader.
    pub quota: u64,
    /// Whether a read that continues a record ends with it.
    pub one_at_a_time: bool,
    pub position: Position,
}

/// A place in a stream of records. Each has a header of five bytes, of which the last two are its length.
#[derive(Default)]
pub struct Position {
    header: ArrayVec<u8, 5>,
    body_left: usize,
}

impl Position {
    pub fn is_inside_record(&self) -> bool {
        self.body_left > 0 || !self.header.is_empty()
    }

    fn advance(&mut self, mut bytes: &[u8]) {
        loop {
            let body = self.body_left.min(bytes.len());
            self.body_left -= body;
            let [next, rest @ ..] = &bytes[body..] else { return };
            self.header.push(*next);
            if let [_, _, _, high, low] = self.header[..] {
                self.body_left = u16::from_be_bytes([high, low]).into();
                self.header.clear();
            }
            bytes = rest;
        }
    }
}

impl AsyncRead for Records {
    fn poll_read(self: Pin<&mut Self>, waker: &mut Context, into: &mut ReadBuf) -> Poll<io::Result<()>> {
        let Records { socket, quota, one_at_a_time, position } = self.get_mut();
        if *quota == 0 {
            return Poll::Pending;
        }
        let most = if *one_at_a_time && position.body_left > 0 { position.body_left } else { usize::MAX };
        let mut part = ReadBuf::new(into.initialize_unfilled_to(most.min(into.remaining())));
        ready!(Pin::new(socket).poll_read(waker, &mut part))?;
        position.advance(part.filled());
        let len = part.filled().len();
        *quota = quota.saturating_sub(len as u64);
        into.advance(len);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Records {
    fn poll_write(mut self: Pin<&mut Self>, waker: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(waker, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        waker: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write_vectored(waker, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, waker: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(waker)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ends_of_records_are_found_however_the_bytes_are_cut() {
        let record = |len: u16| [&[23, 3, 3], &len.to_be_bytes()[..], &vec![23; len.into()]].concat();
        let stream = [record(2), record(0), record(300)].concat();
        for step in 1..=stream.len() {
            let (mut position, mut at) = (Position::default(), 0);
            for piece in stream.chunks(step) {
                position.advance(piece);
                at += piece.len();
                assert_eq!(position.is_inside_record(), ![7, 12, 317].contains(&at), "{at} by {step}");
            }
        }
    }
}
