//! Reading many keys of a table with one statement.

use foldhash::HashMap;
use sqlx::mysql::MySqlRow;

use super::plan::{BATCH, Plan};
use crate::origin::mysql::database::{Database, Sink, Statement};
use crate::origin::mysql::shape::{Content, FREE_ALLOWANCE, Reader};
use crate::origin::mysql::single::{Rows, Single, Size, several_rows};
use crate::origin::{Answer, Deliver, Error, Fault, Request, Room};

/// Without a unique index, values wait for the end of the result, in case a second row follows.
/// Past this many bytes of them, each further one is read by itself.
const WAITING_BYTES: usize = 4 * FREE_ALLOWANCE;

/// What the result has said of one key.
enum State {
    Absent,
    Null,
    Waiting(Vec<u8>),
    /// To be read by itself.
    Large(usize),
    SeveralRows,
    Delivered,
}

pub(super) async fn load(
    database: &Database,
    plan: &Plan,
    requests: &[Request],
    room: &Room,
    deliver: &mut Deliver<'_>,
) -> Result<(), Error> {
    let mut states: Vec<State> = requests.iter().map(|_| State::Absent).collect();
    let mut parts: Vec<_> =
        (0..requests.len()).step_by(BATCH).map(|at| at..requests.len().min(at + BATCH)).collect();
    let width = plan.keys.columns.len();
    while let Some(part) = parts.pop() {
        let mut params = Vec::with_capacity(part.len().next_power_of_two() * width);
        let open = part.clone().filter(|&n| !matches!(states[n], State::Delivered));
        let wanted = open.filter(|&n| plan.keys.bind(&requests[n], &mut params));
        let wanted: HashMap<&[u8], usize> = wanted.map(|n| (&*requests[n].key, n)).collect();
        if wanted.is_empty() {
            continue;
        }
        let count = (params.len() / width).next_power_of_two();
        while params.len() < count * width {
            params.extend_from_within(..width);
        }
        let reader = Reader::new(&plan.shape, FREE_ALLOWANCE);
        let (key, scratch, states) = (Vec::new(), Vec::new(), &mut states[..]);
        let mut batch = Batch { plan, room, deliver, wanted, states, reader, key, scratch, waiting: 0 };
        match database
            .run(&Statement { sql: plan.lookup(count), params: &params, keep: true }, &mut batch)
            .await
        {
            Ok(()) => {}
            // No row can hold that key.
            Err(failure) if part.len() == 1 && plan.keys.cannot_hold(&params, &failure) => {}
            Err(failure) if failure.error.fault == Fault::Key && part.len() == 1 => {
                states[part.start] = State::Delivered;
                deliver(part.start, Err(failure.error));
            }
            // One key has failed them all. Halve the list until it is alone.
            Err(failure) if failure.error.fault == Fault::Key => {
                let undelivered =
                    states[part.clone()].iter_mut().filter(|state| !matches!(state, State::Delivered));
                undelivered.for_each(|state| *state = State::Absent);
                let middle = part.start.midpoint(part.end);
                parts.extend([part.start..middle, middle..part.end]);
            }
            Err(failure) => return Err(failure.error),
        }
    }

    let mut large = Vec::new();
    for (n, state) in states.into_iter().enumerate() {
        match state {
            State::Absent | State::Null => deliver(n, Ok(Answer::Absent)),
            State::Waiting(bytes) => deliver(n, found(&bytes, room).await),
            State::Large(bytes) => large.push((n, bytes)),
            State::SeveralRows => deliver(n, Err(several_rows())),
            State::Delivered => {}
        }
    }
    for (n, bytes) in large {
        match Box::pin(load_large(database, plan, &requests[n], bytes, room)).await {
            Err(error) if error.fault != Fault::Key => return Err(error),
            answer => deliver(n, answer),
        }
    }
    Ok(())
}

async fn found(bytes: &[u8], room: &Room) -> Result<Answer, Error> {
    Ok(Answer::Found { value: room.copy(bytes).await?, etag: None })
}

async fn load_large(
    database: &Database,
    plan: &Plan,
    request: &Request,
    bytes: usize,
    room: &Room,
) -> Result<Answer, Error> {
    let mut params = Vec::new();
    plan.keys.bind(request, &mut params);
    let single = Single {
        database,
        shape: &plan.shape,
        rows: Rows::One,
        usual: plan.lookup(1),
        from: &plan.source(1),
        keys: &plan.key_list(),
        params: &params,
        filter: &|row, kinds| plan.keys.of_row(row, kinds, &mut Vec::new()) == Some(&request.key),
    };
    Ok(single.read(Size::of_row(bytes), room).await?)
}

struct Batch<'a, 'd> {
    plan: &'a Plan,
    room: &'a Room,
    deliver: &'a mut Deliver<'d>,
    wanted: HashMap<&'a [u8], usize>,
    states: &'a mut [State],
    reader: Reader<'a>,
    key: Vec<u8>,
    scratch: Vec<u8>,
    waiting: usize,
}

impl Sink for Batch<'_, '_> {
    async fn row(&mut self, row: &MySqlRow) -> Result<(), Error> {
        let key = self.plan.keys.of_row(row, self.reader.kinds(row), &mut self.key);
        let Some(&n) = key.and_then(|key| self.wanted.get(key)) else { return Ok(()) };
        self.states[n] = match (&self.states[n], self.reader.content(row)) {
            (State::Delivered, _) => State::Delivered,
            (State::Absent, Content::Null) => State::Null,
            (State::Absent, Content::HeldBack(bytes)) => State::Large(bytes),
            (State::Absent, Content::Value) => {
                let bytes = self.reader.value(row, &mut self.scratch);
                self.waiting += bytes.len();
                if self.plan.unique {
                    let answer = found(bytes, self.room).await;
                    (self.deliver)(n, answer);
                    State::Delivered
                } else if self.waiting <= WAITING_BYTES {
                    State::Waiting(bytes.to_vec())
                } else {
                    State::Large(bytes.len())
                }
            }
            _ => State::SeveralRows,
        };
        Ok(())
    }
}
