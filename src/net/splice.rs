//! Sending a value's pages without copying them: `vmsplice` into a pipe, then `splice` to the socket.
//!
//! The kernel then points at our pages until the peer has read them. On loopback that is later than
//! the acknowledgement, and nothing tells us when. So only bytes that will never change may go this way,
//! which is what [`crate::memory::Pages::lend`] promises.
//!
//! # Safety
//! `vmsplice` reads the slices' memory when it is given a pipe's writing end, and the kernel may go on
//! reading it after the call. It would write to them only if given the reading end, which it never is.
//! Pages stay allocated for as long as the kernel refers to them, even once we have unmapped them.
#![allow(unsafe_code)]

use std::io::{self, IoSlice};

use socket2::Socket;

/// Sends a prefix of `slices`, as `writev` would. Those that `lend` agrees to go by reference.
#[cfg(target_os = "linux")]
pub fn send(socket: &Socket, slices: &[IoSlice<'_>], lend: impl Fn(&[u8]) -> bool) -> io::Result<usize> {
    let copied = slices.iter().take_while(|slice| !lend(slice)).count();
    if copied > 0 || slices.is_empty() {
        // A header waits for the pages that follow it, so that both leave in one packet.
        let flags = if copied < slices.len() { nix::libc::MSG_MORE } else { 0 };
        return socket.send_vectored_with_flags(&slices[..copied], flags);
    }
    let lent = slices.iter().take_while(|slice| lend(slice)).count();
    linux::PIPE.with_borrow_mut(|pipe| match pipe.as_ref().map(|pipe| pipe.send(socket, slices, lent)) {
        Some(Ok(sent)) => sent,
        _ => {
            // A sandbox forbids these calls. Nothing was sent, and this thread copies from now on.
            *pipe = None;
            socket.send_vectored(slices)
        }
    })
}

#[cfg(not(target_os = "linux"))]
pub fn send(socket: &Socket, slices: &[IoSlice<'_>], _: impl Fn(&[u8]) -> bool) -> io::Result<usize> {
    socket.send_vectored(slices)
}

#[cfg(target_os = "linux")]
mod linux {
    use std::cell::RefCell;
    use std::fs::File;
    use std::io::{self, IoSlice, PipeReader, PipeWriter};

    use nix::fcntl::{FcntlArg, SpliceFFlags, fcntl, splice, vmsplice};
    use socket2::Socket;

    /// A larger one saves little, and all of a user's pipes together may have only 64 MiB.
    const PIPE_SIZE: i32 = 512 << 10;

    thread_local! {
        /// `None` where the system will not give us one.
        pub static PIPE: RefCell<Option<Pipe>> = RefCell::new(Pipe::open().ok());
    }

    /// It serves all of a thread's connections, so it is empty between calls.
    pub struct Pipe {
        reader: PipeReader,
        writer: PipeWriter,
        null: File,
    }

    impl Pipe {
        fn open() -> io::Result<Pipe> {
            let (reader, writer) = io::pipe()?;
            fcntl(&writer, FcntlArg::F_SETPIPE_SZ(PIPE_SIZE))?;
            let pipe = Pipe { reader, writer, null: File::options().write(true).open("/dev/null")? };
            // Emptying the pipe must be known to work before any reply depends on it.
            pipe.discard(pipe.fill(&[IoSlice::new(b"?")])?)?;
            Ok(pipe)
        }

        /// Sends from the first `lent` slices. The inner result is the socket's, and the outer the pipe's.
        pub fn send(
            &self,
            socket: &Socket,
            slices: &[IoSlice<'_>],
            lent: usize,
        ) -> io::Result<io::Result<usize>> {
            let (queued, mut flags) = (self.fill(&slices[..lent])?, SpliceFFlags::SPLICE_F_NONBLOCK);
            flags.set(SpliceFFlags::SPLICE_F_MORE, queued < slices.iter().map(|slice| slice.len()).sum());
            let sent = splice(&self.reader, None, socket, None, queued, flags);
            // What is left would otherwise go to the next connection.
            self.discard(queued - sent.unwrap_or(0)).expect("/dev/null has taken bytes before");
            Ok(sent.map_err(io::Error::from))
        }

        fn fill(&self, unchanging: &[IoSlice<'_>]) -> io::Result<usize> {
            // SAFETY: see the top of the file.
            Ok(unsafe { vmsplice(&self.writer, unchanging, SpliceFFlags::SPLICE_F_NONBLOCK) }?)
        }

        fn discard(&self, mut bytes: usize) -> io::Result<()> {
            while bytes > 0 {
                bytes -=
                    splice(&self.reader, None, &self.null, None, bytes, SpliceFFlags::SPLICE_F_NONBLOCK)?;
            }
            Ok(())
        }
    }
}
