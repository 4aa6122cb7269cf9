//! The load generator: one thread that drives many non-blocking connections.
//!
//! It polls without sleeping. It has a core to itself, and waking it would be charged to the server.

use std::io::{self, ErrorKind, Read, Write};
use std::ops::{Range, RangeInclusive};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};

use crate::conversation::{Conversation, Protocol, Tally};
use crate::data::{Id, Samples};
use crate::stream::{Endpoint, PATIENCE, Stream};

/// How many bytes of requests go out at a time when nothing is being timed.
const BULK_BYTES: usize = 128 << 10;

struct Connection {
    stream: Stream,
    conversation: Conversation,
    sent: usize,
    input: Vec<u8>,
    received: usize,
}

/// Turns "not now" into `None`.
fn unless_blocked<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        other => other.map(Some),
    }
}

impl Connection {
    fn send(&mut self) -> Result<()> {
        let requests = &mut self.conversation.requests;
        while self.sent < requests.len() {
            let Some(len) = unless_blocked(self.stream.write(&requests[self.sent..]))? else { return Ok(()) };
            self.sent += len;
        }
        requests.clear();
        self.sent = 0;
        unless_blocked(self.stream.flush())?;
        Ok(())
    }

    fn receive(&mut self, tally: &mut Tally) -> Result<()> {
        while self.conversation.is_waiting() {
            let Some(len) = unless_blocked(self.stream.read(&mut self.input[self.received..]))? else {
                break;
            };
            ensure!(len > 0, "the server closed a connection");
            let end = self.received + len;
            let checked = self.conversation.check(&self.input[..end], tally)?;
            if checked > 0 {
                self.input.copy_within(checked..end, 0);
            }
            self.received = end - checked;
            if end == self.input.len() {
                self.input.resize(end * 2, 0);
            } else if self.stream.short_read_drains() {
                break;
            }
        }
        Ok(())
    }
}

pub struct Load {
    poll: Poll,
    events: Events,
    connections: Vec<Connection>,
    /// How many connections await a reply.
    waiting: usize,
    last_event: Instant,
    tally: Tally,
}

impl Load {
    /// Every hit must be a value of its key, with one of `sizes`.
    pub fn connect(
        endpoint: &Endpoint,
        connections: usize,
        protocol: Protocol,
        sizes: RangeInclusive<usize>,
    ) -> Result<Self> {
        let mut load = Load {
            poll: Poll::new()?,
            events: Events::with_capacity(256),
            connections: Vec::new(),
            waiting: 0,
            last_event: Instant::now(),
            tally: Tally::default(),
        };
        for index in 0..connections {
            let stream = endpoint.connect()?;
            let interest = Interest::READABLE | Interest::WRITABLE;
            load.poll.registry().register(&mut SourceFd(&stream.stop_blocking()?), Token(index), interest)?;
            let conversation = Conversation::new(protocol, sizes.clone());
            load.connections.push(Connection {
                stream,
                conversation,
                sent: 0,
                input: vec![0; 4096],
                received: 0,
            });
            // One at a time, so that the server's listen queue cannot overflow.
            load.ask(index, Conversation::fence)?;
            load.finish(|_| {})?;
        }
        Ok(load)
    }

    pub fn with_samples(mut self, samples: Samples) -> Self {
        self.connections.iter_mut().for_each(|connection| connection.conversation.samples = Some(samples));
        self
    }

    /// Has `batch` write a connection's next requests each time its last are answered, until it writes none.
    pub fn closed_loop(&mut self, mut batch: impl FnMut(&mut Conversation)) -> Result<Tally> {
        for index in 0..self.connections.len() {
            self.ask(index, &mut batch)?;
        }
        self.finish(batch)
    }

    /// Sends `rate` batches a second, however late the replies are, and times each from when it was due.
    pub fn open_loop(
        &mut self,
        rate: u32,
        length: Duration,
        mut batch: impl FnMut(&mut Conversation),
    ) -> Result<Tally> {
        let start = Instant::now();
        let mut due = start;
        for index in (0..self.connections.len()).cycle() {
            due += Duration::from_secs(1) / rate;
            if due > start + length {
                break;
            }
            self.step(&mut |_| {})?;
            while Instant::now() < due {
                self.step(&mut |_| {})?;
            }
            self.ask(index, |conversation| {
                batch(conversation);
                conversation.time_from(due);
            })?;
        }
        self.finish(|_| {})
    }

    /// Sends one batch and waits for its replies.
    pub fn exchange(&mut self, batch: impl FnOnce(&mut Conversation)) -> Result<Tally> {
        self.ask(0, batch)?;
        self.finish(|_| {})
    }

    /// Sends `request` for each of `ids`, as fast as the server takes them.
    pub fn for_each(
        &mut self,
        mut ids: Range<Id>,
        mut request: impl FnMut(&mut Conversation, Id),
    ) -> Result<Tally> {
        let mut tally = self.closed_loop(|conversation| {
            while conversation.requests.len() < BULK_BYTES
                && let Some(id) = ids.next()
            {
                request(conversation, id);
            }
            if !conversation.requests.is_empty() {
                conversation.fence();
            }
        })?;
        tally.missed.retain(|&id| id != Id::MAX);
        Ok(tally)
    }

    /// How many of `ids` can be read.
    pub fn count_hits(&mut self, ids: Range<Id>) -> Result<u64> {
        const KEYS_A_GET: Id = 100;
        let gets = 0..(ids.end - ids.start).div_ceil(KEYS_A_GET);
        let tally = self.for_each(gets, |conversation, get| {
            let first = ids.start + get * KEYS_A_GET;
            conversation.get_many(first..ids.end.min(first + KEYS_A_GET));
        })?;
        Ok(tally.hits)
    }

    fn ask(&mut self, index: usize, batch: impl FnOnce(&mut Conversation)) -> Result<()> {
        let connection = &mut self.connections[index];
        if self.waiting == 0 {
            self.last_event = Instant::now();
        }
        self.waiting -= usize::from(connection.conversation.is_waiting());
        batch(&mut connection.conversation);
        self.waiting += usize::from(connection.conversation.is_waiting());
        connection.send()
    }

    fn finish(&mut self, mut when_answered: impl FnMut(&mut Conversation)) -> Result<Tally> {
        while self.waiting > 0 {
            self.step(&mut when_answered)?;
        }
        Ok(std::mem::take(&mut self.tally))
    }

    fn step(&mut self, when_answered: &mut impl FnMut(&mut Conversation)) -> Result<()> {
        self.poll.poll(&mut self.events, Some(Duration::ZERO))?;
        if self.events.is_empty() {
            ensure!(self.waiting == 0 || self.last_event.elapsed() < PATIENCE, "no reply in {PATIENCE:?}");
            return Ok(());
        }
        self.last_event = Instant::now();
        for event in &self.events {
            let connection = &mut self.connections[event.token().0];
            if event.is_readable() && connection.conversation.is_waiting() {
                connection.receive(&mut self.tally)?;
                if !connection.conversation.is_waiting() {
                    when_answered(&mut connection.conversation);
                    self.waiting -= usize::from(!connection.conversation.is_waiting());
                }
            }
            connection.send()?;
        }
        Ok(())
    }
}
