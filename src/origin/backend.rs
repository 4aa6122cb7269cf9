//! Reading one route's values.
//!
//! The cache does the rest for every backend: coalescing, batching, deadlines, the limit on
//! concurrent loads, the breaker, health, counting and logging.

use async_trait::async_trait;

use super::error::{Error, Finding};
use super::footprint::Footprint;
use super::room::Room;
use crate::memory::Value;
use crate::template::Capture;

/// One route's way to its origin.
///
/// The cache drops a call's future when its `timeout` passes, so each must be safe to cancel.
/// Nothing is ever written to an origin.
#[async_trait]
pub trait Backend: Send + Sync + 'static {
    /// Reads one key. Values are built through `room`, which keeps them within the budget.
    async fn load(&self, request: &Request, room: &Room) -> Result<Answer, Error>;

    /// The most keys that [`Backend::load_batch`] should be given.
    fn batch_size(&self) -> usize {
        1
    }

    /// Reads several distinct keys as one request to the origin.
    ///
    /// Each answer goes to `deliver`, with its position, as soon as it is known: values that are
    /// held back use up the room that later ones wait for. An error fails every key that has not
    /// been delivered.
    async fn load_batch(
        &self,
        requests: &[Request],
        room: &Room,
        deliver: &mut Deliver<'_>,
    ) -> Result<(), Error> {
        for (position, request) in requests.iter().enumerate() {
            deliver(position, self.load(request, room).await);
        }
        Ok(())
    }

    /// Lists one page of the origin's keys, and returns where the next begins, if there is one.
    ///
    /// A backend that gets values along with its keys passes them on when `scan.with_values` is
    /// set. For a key without one, the cache calls `load`, unless it holds the listed ETag.
    async fn scan(&self, scan: &Scan, room: &Room, found: &mut Found<'_>) -> Result<Option<Cursor>, Error> {
        let _ = (scan, room, found);
        Err(Error::mistake("this route's keys cannot be listed"))
    }

    /// Counts what a preload would load, until that exceeds the memory. It is for `larder check`.
    async fn measure(&self, footprint: &mut Footprint) -> Result<(), Error> {
        let _ = footprint;
        Ok(())
    }

    /// The statement or object that `load` would read, for `explain`. No credentials.
    fn describe(&self, request: &Request) -> String;

    /// The cheapest request that fails if loads would. It shows the health of a route that loads
    /// nothing, and tells an origin that hangs from one that is slow.
    async fn probe(&self) -> Result<(), Error> {
        Ok(())
    }

    /// Tries the origin and reports what is wrong, for start-up and `larder check`.
    async fn check(&self) -> Vec<Finding> {
        Vec::new()
    }
}

pub type Deliver<'a> = dyn FnMut(usize, Result<Answer, Error>) + Send + 'a;
/// Takes a whole cache key, and what the listing knows of it.
pub type Found<'a> = dyn FnMut(&[u8], Listed<'_>) + Send + 'a;

pub enum Listed<'a> {
    Key,
    /// The version that a load would bring.
    ETag(&'a str),
    Value(Value),
}

#[derive(Clone, Debug)]
pub struct Request {
    pub key: Box<[u8]>,
    /// The key's captures, in the order of its template's fields.
    pub captures: Vec<Capture>,
    /// The version that the cache holds. If it is still current, answer [`Answer::Unchanged`].
    pub etag: Option<String>,
}

#[derive(Debug)]
pub enum Answer {
    /// An `etag` of more than 255 bytes is not kept.
    Found {
        value: Value,
        etag: Option<String>,
    },
    Unchanged,
    /// The origin has no such key.
    Absent,
    /// The key cannot name anything, so the origin was not asked. It is a miss too.
    Unnameable,
}

#[derive(Clone, Debug, Default)]
pub struct Scan {
    /// Only cache keys that start with this are wanted. It is a hint: the cache filters again.
    pub key_prefix: Vec<u8>,
    pub after: Option<Cursor>,
    pub with_values: bool,
}

/// A position in a listing, meaningful only to the backend that gave it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cursor(pub Vec<Vec<u8>>);

impl Cursor {
    pub fn from_text(text: String) -> Cursor {
        Cursor(vec![text.into_bytes()])
    }

    pub fn to_text(&self) -> String {
        String::from_utf8_lossy(&self.0.concat()).into_owned()
    }
}
