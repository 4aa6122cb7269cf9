//! What a connection may do before it has authenticated: only that.

use std::sync::atomic::Ordering::Relaxed;

use super::{Session, Stop};
use crate::command::{Command, Mode};
use crate::protocol::{Control, MEMCACHED_VERSION, Output, Refusal, Request, Style, reply};
use crate::security::{Auth, Passwords};
use crate::server::Context;

/// The largest item that a stranger may send.
pub const MAX_LOGIN: usize = 2048;

const UNAUTHENTICATED: Refusal = Refusal::denied("CLIENT_ERROR unauthenticated");
const WRONG_PASSWORD: Refusal = Refusal::denied("CLIENT_ERROR authentication failure");

impl Session {
    #[cold]
    pub(super) fn before_login(
        &mut self,
        context: &Context,
        request: &Request<'_>,
        out: &mut Output,
    ) -> Option<Stop> {
        let security = context.security.load();
        let (Request::Keyed { style, .. } | Request::Control { style, .. } | Request::Refused { style, .. }) =
            request;
        let refusal = match (request, &security.auth, style) {
            (Request::Refused { refusal, .. }, ..) if refusal.close => *refusal,
            (
                Request::Keyed { command: Command::Write(write), .. },
                Auth::Text(passwords),
                Style::Text { .. },
            ) if write.mode == Mode::Set => {
                let mut words = write.value.tail.splitn(2, |&byte| byte == b' ');
                let Some((user, password)) = words.next().zip(words.next()) else {
                    reply::refusal(
                        out,
                        &Style::TEXT,
                        Refusal::denied("CLIENT_ERROR bad authentication token format"),
                    );
                    return None;
                };
                if self.log_in(context, passwords, user, password) {
                    reply::done(out, style, "STORED", "");
                    return None;
                }
                WRONG_PASSWORD
            }
            (Request::Control { control: Control::Version, .. }, Auth::Sasl(_), Style::Binary { .. }) => {
                reply::done(out, style, "", MEMCACHED_VERSION);
                return None;
            }
            (
                Request::Control {
                    control: control @ (Control::SaslMechanisms | Control::SaslAuth { .. }),
                    ..
                },
                ..,
            ) => {
                self.sasl(context, control, style, out);
                return None;
            }
            (_, Auth::Sasl(_), _) | (_, _, Style::Binary { .. }) => UNAUTHENTICATED.and_close(),
            // A multi-get is one command, and gets one error.
            (_, _, Style::Value { last: false, .. }) => return None,
            _ => UNAUTHENTICATED,
        };
        reply::refusal(out, if let Style::Binary { .. } = style { style } else { &Style::TEXT }, refusal);
        refusal.close.then_some(Stop::Close)
    }

    pub(super) fn sasl(
        &mut self,
        context: &Context,
        control: &Control<'_>,
        style: &Style<'_>,
        out: &mut Output,
    ) {
        let security = context.security.load();
        let Auth::Sasl(passwords) = &security.auth else {
            return reply::refusal(out, style, Refusal::UNKNOWN);
        };
        let Control::SaslAuth { mechanism, message } = control else {
            return reply::done(out, style, "", "PLAIN");
        };
        // PLAIN is an identity to act as, a user and a password, with NUL between them.
        let mut parts = message.splitn(3, |&byte| byte == 0).skip(1).filter(|_| *mechanism == b"PLAIN");
        if self.log_in(context, passwords, parts.next().unwrap_or_default(), parts.next().unwrap_or_default())
        {
            reply::done(out, style, "", "Authenticated");
        } else {
            reply::refusal(out, style, WRONG_PASSWORD);
        }
    }

    fn log_in(&mut self, context: &Context, passwords: &Passwords, user: &[u8], password: &[u8]) -> bool {
        self.authenticated = passwords.verify(user, password);
        context.auth.attempts.fetch_add(1, Relaxed);
        context.auth.failures.fetch_add((!self.authenticated).into(), Relaxed);
        self.authenticated
    }
}
