//! Counts, log events and metrics. None of them ever holds a key.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::rule::CompiledRule;
use crate::http::request::head::RequestHead;
use crate::http::state::timer::RuleClock;
use crate::outcome::Denied;
use crate::{Limiter, Rate, TokenBucket};

pub const MISSING_PEER: &str = "The rate limiter needs the client's address, and the server supplied none. With axum, turn on \
    atomic-limiter's `axum` feature and serve `app.into_make_service_with_connect_info::<SocketAddr>()`. Elsewhere, put \
    the peer's `SocketAddr` in the request's extensions, or set `Builder::peer`. Behind a proxy on a Unix socket, \
    add `unix` to `trusted_proxies`.\n";

const MAX_LOGGED_PATH_CHARS: usize = 256;

/// Misconfigurations recur with every request.
static ERROR_EVENTS: Limiter<TokenBucket> =
    Limiter::const_new(TokenBucket::new(Rate::per_minute(10)));

#[cold]
pub fn log_missing_peer() {
    if ERROR_EVENTS.try_acquire().is_ok() {
        tracing::error!("{}", MISSING_PEER.trim_end());
    }
}

#[cold]
pub fn log_invalid_plan(rule: &str, cause: &str) {
    if ERROR_EVENTS.try_acquire().is_ok() {
        tracing::error!(
            ?rule,
            cause,
            "the selected policy cannot be used, so the rule's own applies"
        );
    }
}

/// Logs refusals at a bounded rate, so that a flood of requests is not a flood of events.
pub struct RefusalLog {
    events: Limiter<TokenBucket, RuleClock>,
    dropped_count: AtomicU64,
}

impl RefusalLog {
    pub fn new(clock: RuleClock) -> Self {
        Self {
            events: Limiter::with_clock(
                TokenBucket::new(Rate::per_second(10)).with_burst(50),
                clock,
            ),
            dropped_count: AtomicU64::new(0),
        }
    }

    pub fn record_refusal(&self, rule: &CompiledRule, request: &RequestHead<'_>, denied: Denied) {
        rule.count_decision(true);
        if !tracing::enabled!(tracing::Level::INFO) {
            return;
        }
        if self.events.try_acquire().is_err() {
            self.dropped_count.fetch_add(1, Relaxed);
            return;
        }
        let path = request.get_path();
        let path =
            path.char_indices().nth(MAX_LOGGED_PATH_CHARS).map_or(path, |(end, _)| &path[..end]);
        let (dry_run, dropped_events) = (rule.source.dry_run, self.dropped_count.swap(0, Relaxed));
        tracing::info!(rule = ?rule.name, ?path, retry_after = ?denied.retry_after(), dry_run, dropped_events, "rate limit reached");
    }
}

impl CompiledRule {
    #[inline(always)]
    pub fn record_grant(&self) {
        self.count_decision(false);
    }

    #[inline(always)]
    fn count_decision(&self, is_refused: bool) {
        let _previous_count = self.state.counts[usize::from(is_refused)].fetch_add(1, Relaxed);
        #[cfg(feature = "metrics")]
        {
            let index = usize::from(is_refused) + usize::from(is_refused && self.source.dry_run);
            let outcome = ["granted", "refused", "dry_run"][index];
            let register = || metrics::counter!("atomic_limiter_decisions_total", "rule" => self.name, "outcome" => outcome);
            self.state.counters[index].get_or_init(register).increment(1);
            if _previous_count.is_multiple_of(1_024) {
                self.report_gauges();
            }
        }
    }

    pub fn record_wait(&self, _delay: u64) {
        #[cfg(feature = "metrics")]
        if _delay > 1 {
            metrics::histogram!("atomic_limiter_wait_seconds", "rule" => self.name)
                .record(_delay as f64 / 1e9);
        }
    }

    #[cfg(feature = "metrics")]
    #[cold]
    pub fn report_gauges(&self) {
        #[cfg(feature = "redis")]
        if let Some(remote) = &self.state.redis {
            metrics::gauge!("atomic_limiter_redis_degraded").set(u8::from(remote.is_degraded()));
            return metrics::counter!("atomic_limiter_redis_fallback_total", "rule" => self.name)
                .absolute(remote.fallback_count.load(Relaxed));
        }
        let (mut key_count, mut overflow_count) = (0, 0);
        self.rates.visit_tables(|table| {
            key_count += table.len();
            overflow_count += table.overflow_count();
        });
        metrics::gauge!("atomic_limiter_keys", "rule" => self.name).set(key_count as f64);
        metrics::counter!("atomic_limiter_overflow_total", "rule" => self.name)
            .absolute(overflow_count);
    }
}
