//! One request to an origin. Whatever becomes of it, each of its flights lands.

use std::sync::Arc;
use std::time::Instant;

use super::breaker::Admission;
use super::loader::Slot;
use super::{Cache, Route};
use crate::clock::Time;
use crate::origin::{Answer, Error, Fault, Request};
use crate::store::{Errands, Fetched, Flight, Purpose};

pub struct Batch {
    cache: Arc<Cache>,
    route: Arc<Route>,
    /// Those that have yet to land.
    flights: Vec<Option<Arc<Flight>>>,
    errands: Errands,
    absent: u64,
    unchanged: u64,
    /// The failure that says most about the route: an outage or a mistake, rather than one key's. With
    /// it is the position of the key that failed.
    failure: Option<(usize, Error)>,
    /// Whether the origin has answered for any key.
    answered: bool,
    slot: Slot,
}

impl Batch {
    pub fn new(cache: Arc<Cache>, route: Arc<Route>, flights: Vec<Arc<Flight>>, slot: Slot) -> Batch {
        Batch {
            cache,
            route,
            flights: flights.into_iter().map(Some).collect(),
            errands: Errands::default(),
            absent: 0,
            unchanged: 0,
            failure: None,
            answered: false,
            slot,
        }
    }

    pub async fn run(mut self, deadline: Instant, admission: Admission) {
        self.slot.is_in_use = true;
        let (route, started) = (self.route.clone(), Instant::now());
        let (options, loader) = (&route.options, &route.loader);
        let requests: Vec<Request> = self
            .flights
            .iter()
            .flatten()
            .map(|flight| route.request(flight.key().bytes, flight.take_etag()))
            .collect();
        {
            let counts = &mut route.tally().counts;
            counts.loads += requests.len() as u64;
            counts.origin_requests += 1;
        }
        let mut deliver = |position: usize, mut answer| {
            if matches!(answer, Ok(Answer::Unchanged)) && requests[position].etag.is_none() {
                // Asking again for the bytes would go on for ever.
                answer = Err(Error::key("the origin answered \"not modified\" to a plain read"));
            }
            self.deliver(position, answer);
        };
        let load = async {
            tokio::select! {
                biased;
                result = options.backend.load_batch(&requests, &route.room, &mut deliver) => return result,
                () = loader.hangs.end_of_hang(&route) => {}
            }
            // The first request was sent into the hang, and will probably never be answered.
            options.backend.load_batch(&requests, &route.room, &mut deliver).await
        };
        let ended = tokio::time::timeout_at(deadline.into(), load).await.ok();
        // Time spent in our own queue, or waiting for our own memory, says nothing of the origin.
        let had_a_fair_chance =
            deadline - started >= options.origin.timeout / 2 && !route.room.is_waited_for();
        let blameless = ended.is_none() && !had_a_fair_chance;
        let error = match ended {
            Some(Ok(())) => Error::key("the backend gave no answer for this key"),
            Some(Err(error)) => error,
            None => {
                let (name, timeout) =
                    (&options.origin.name, humantime::format_duration(options.origin.timeout));
                Error::outage(format!("no whole answer from backend {name} within its timeout of {timeout}"))
            }
        };
        for position in 0..self.flights.len() {
            if self.flights[position].is_some() {
                self.deliver(position, Err(error.clone()));
            }
        }
        match &self.failure {
            _ if self.answered => {}
            Some((position, error)) if !blameless => route.note_load(&requests[*position].key, Err(error)),
            _ if admission == Admission::Trial => route.tally().origin.breaker.allow_trial(Instant::now()),
            _ => {}
        }
        let counts = &mut route.tally().counts;
        counts.absent += self.absent;
        counts.unchanged += self.unchanged;
        counts.latency.record(started.elapsed());
    }

    fn deliver(&mut self, position: usize, answer: Result<Answer, Error>) {
        let Some(flight) = self.flights.get_mut(position).and_then(Option::take) else { return };
        if !self.answered && answer.as_ref().is_ok_and(|answer| !matches!(answer, Answer::Unnameable)) {
            // Before the reader hears of it, or its next misses could still find the breaker open.
            self.route.note_load(flight.key().bytes, Ok(()));
            self.route.loader.hangs.note_answer();
            self.answered = true;
        }
        let fetched = match answer {
            Ok(Answer::Found { value, etag }) => Fetched::Found { value, etag },
            Ok(Answer::Unchanged) => {
                self.unchanged += 1;
                Fetched::Unchanged
            }
            Ok(Answer::Absent | Answer::Unnameable) => {
                self.absent += 1;
                Fetched::Absent
            }
            Err(error) => {
                self.route.note_error(flight.key().bytes, &error);
                if self.failure.as_ref().is_none_or(|(_, known)| known.fault == Fault::Key) {
                    self.failure = Some((position, error));
                }
                Fetched::Failed
            }
        };
        self.cache.store.land(&flight, fetched, Time::now(), &mut self.errands);
    }
}

impl Drop for Batch {
    /// Flights are left only if the backend panicked or the runtime is stopping.
    fn drop(&mut self) {
        self.flights.drain(..).flatten().for_each(|flight| self.cache.abandon(&flight));
        self.cache.store.keep_headroom(Time::now());
        self.cache.run_errands(&mut self.errands);
    }
}

impl Route {
    pub(super) fn request(&self, key: &[u8], etag: Option<String>) -> Request {
        Request { key: key.into(), captures: self.options.key.captures(key).unwrap_or_default(), etag }
    }
}

impl Cache {
    pub(super) fn abandon(&self, flight: &Arc<Flight>) {
        self.store.land(flight, Fetched::Failed, Time::now(), &mut Errands::default());
    }

    /// Fails flights that never reached the origin.
    pub(super) fn refuse(&self, route: &Route, flights: &[Arc<Flight>], error: &Error) {
        for flight in flights {
            if flight.is_wanted() {
                route.note_error(flight.key().bytes, error);
            } else if matches!(flight.purpose, Purpose::Prefetch { .. }) {
                route.tally().counts.prefetch_dropped += 1;
            }
            self.abandon(flight);
        }
    }
}
