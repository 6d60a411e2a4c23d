//! Whether the fallback has been deciding, and the log events that say why.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use super::error::ConnectionError;
use super::url::NodeAddress;
use crate::clock::{Clock, DefaultClock};
use crate::rate::SECOND;
use crate::{Limiter, Rate, TokenBucket};

/// How long one use of the fallback shows in `is_degraded`.
pub const DEGRADED_TIME: u64 = SECOND / 2;

pub struct Health {
    degraded_until: AtomicU64,
    outage_events: Limiter<TokenBucket>,
    /// Whether an outage has been logged, and its end has not.
    has_logged_outage: AtomicBool,
    fallback_events: Limiter<TokenBucket>,
}

impl Health {
    pub fn new() -> Self {
        let create_limiter = || Limiter::new(TokenBucket::new(Rate::per_minute(6)).with_burst(3));
        Self {
            degraded_until: AtomicU64::new(0),
            outage_events: create_limiter(),
            has_logged_outage: AtomicBool::new(false),
            fallback_events: create_limiter(),
        }
    }

    pub fn is_degraded(&self) -> bool {
        DefaultClock.now_nanos() < self.degraded_until.load(Relaxed)
    }

    pub fn stay_degraded(&self, duration: u64) {
        self.degraded_until.fetch_max(DefaultClock.now_nanos() + duration, Relaxed);
    }

    pub fn log_outage(&self, node: Option<&NodeAddress>, error: &ConnectionError) {
        if self.outage_events.try_acquire().is_ok() {
            self.has_logged_outage.store(true, Relaxed);
            tracing::warn!(%error, ?node, "Redis is not answering; the fallback decides until it does");
        }
    }

    pub fn log_recovery(&self, node: Option<&NodeAddress>) {
        if self.has_logged_outage.swap(false, Relaxed) {
            tracing::info!(?node, "Redis is answering again");
        }
    }

    /// `is_in_outage` is whether the key's node is down, which has an event of its own.
    pub fn record_fallback(&self, error: &ConnectionError, is_in_outage: bool) {
        self.stay_degraded(DEGRADED_TIME);
        let is_logged = is_in_outage && self.has_logged_outage.load(Relaxed);
        if !is_logged && self.fallback_events.try_acquire().is_ok() {
            tracing::warn!(%error, "the fallback has decided in place of Redis");
        }
    }
}
