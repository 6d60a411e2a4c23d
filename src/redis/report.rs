//! Keeps one process within the limit while Redis and the fallback take turns, in any order.
//!
//! - The fallback starts a key from the last state that Redis reported, which has every grant that this
//!   process has had from Redis.
//! - What it grants is *unreported* until Redis has confirmed a *report*, which charges it there.
//! - A grant from Redis counts by itself only if its call was made after that. Any other must pass the
//!   fallback's limit too.
//!
//! So each grant is decided by a limit that knows all the earlier ones. All three steps hold the key's
//! lock in the cache. A report with an unknown outcome is sent again under its ID, and applied once.

use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::join_all;

use super::backend::{RedisBackend, RemoteKey};
use super::cache::KeyState;
use super::call::KeyCall;
use super::connection::create_random_id;
use super::driver::spawn_task;
use super::error::ConnectionError;
use super::fallback::{FallbackSeed, FallbackStore};
use super::keys::create_member_key;
use super::queued::CallOutcome;
use super::script::{Call, MAX_MICROS, Operation};
use super::server::Fallback;
use crate::algorithm::{Burst, Debt};
use crate::clock::{Clock, DefaultClock};
use crate::limiter::limit::Limit;
use crate::outcome::to_nanos;
use crate::store::MAX_MEMBERS;

const MIN_REPORT_INTERVAL: Duration = Duration::from_millis(50);
const MAX_REPORTS_IN_FLIGHT: usize = 1_024;

/// Two readings of one repayment time differ by less.
const MAX_READING_ERROR: u64 = 1_000_000;

/// What the fallback has done to one key.
#[derive(Clone, Copy, Default)]
struct Report {
    debts: [Debt; MAX_MEMBERS],
    paused_until: u64,
}

#[derive(Default)]
pub struct Unreported {
    unsent: Option<Report>,
    /// With its ID.
    unconfirmed: Option<(Report, String)>,
    is_in_flight: bool,
    /// Redis has rejected the key itself, so only the key's next call tries again.
    is_rejected: bool,
}

impl Unreported {
    pub fn count_permits(&self) -> u64 {
        let reports = self.unsent.iter().chain(self.unconfirmed.iter().map(|(report, _)| report));
        reports.map(|report| report.debts[0].permits).fold(0, u64::saturating_add)
    }
}

/// What an operation of the fallback has done.
pub enum Change {
    None,
    Granted(u64),
    /// A pause, a refund, or a charge of this many permits, which the limit may have ignored.
    Adjusted(u64),
}

impl KeyCall {
    /// Runs `operation` on the in-process limit, and starts that from the cached state if it is newer.
    pub fn run_in_process<T>(
        &self,
        state: &mut KeyState,
        operation: impl FnOnce(&dyn Limit) -> T,
    ) -> T {
        let (backend, policies) = (&self.backend, self.policy.list_policies());
        let store = backend.fallback.open_store(|| {
            spawn_task(report_periodically(Arc::downgrade(backend)));
            FallbackStore::new(
                &backend.default_policy.load().list_policies(),
                backend.get_max_keys(),
            )
        });
        let is_current = std::mem::replace(&mut state.fallback_id, store.id) == store.id;
        let seed = state.reply_order.filter(|_| !is_current).map(|_| {
            let now = DefaultClock.now_nanos();
            let mut debts = state.members.iter().map(|member| Debt {
                repaid_at: member.debt.repaid_at.saturating_sub(now),
                ..member.debt
            });
            FallbackSeed {
                debts: std::array::from_fn(|_| debts.next().unwrap_or_default()),
                paused_for: state.paused_until.saturating_sub(now),
            }
        });
        store.with_key(&self.base, &policies, seed, operation)
    }

    fn collect_debts(&self, limit: &dyn Limit, now: u64) -> [Debt; MAX_MEMBERS] {
        let mut members =
            std::iter::zip(&self.policy.members, limit.get_bursts().into_iter().flatten());
        std::array::from_fn(|_| {
            members.next().map_or(Debt::default(), |(member, Burst { status, .. })| {
                member.compute_debt(
                    status.remaining,
                    status.reset_at.saturating_sub(status.now),
                    now,
                )
            })
        })
    }

    /// Shows the use of the fallback, which `cause` has made necessary.
    pub fn record_fallback(&self, cause: &ConnectionError) {
        let router = &self.backend.router;
        router.health.record_fallback(cause, router.is_node_down(&self.base));
    }

    /// Runs `operation` on the in-process limit, and keeps its change for a report. `None` if the
    /// server has another kind of fallback.
    pub fn update_fallback<T>(
        &self,
        operation: impl FnOnce(&dyn Limit) -> (T, Change),
    ) -> Option<T> {
        if self.backend.settings.load().fallback != Fallback::InProcess {
            return None;
        }
        let update_state = |state: &mut KeyState| {
            let (result, change, before, after, paused_until) =
                self.run_in_process(state, |limit| {
                    let before = self.collect_debts(limit, DefaultClock.now_nanos());
                    let (result, change) = operation(limit);
                    let paused_for = limit.get_pause_end().saturating_sub(limit.read_time());
                    let now = DefaultClock.now_nanos();
                    let paused_until =
                        if paused_for > 0 { now.saturating_add(paused_for) } else { 0 };
                    (result, change, before, self.collect_debts(limit, now), paused_until)
                });
            let (Change::Granted(charged) | Change::Adjusted(charged)) = change else {
                return result;
            };
            let report = state.unreported.get_or_insert_default().unsent.get_or_insert_default();
            for (index, debt) in report.debts.iter_mut().enumerate() {
                let (before, after) = (before[index], after[index]);
                let is_charged = matches!(change, Change::Granted(_))
                    || after.permits > before.permits
                    || after.repaid_at > before.repaid_at.saturating_add(MAX_READING_ERROR);
                let permits = match is_charged {
                    true => debt.permits.saturating_add(charged),
                    false => debt.permits.saturating_sub(before.permits - after.permits),
                };
                *debt = Debt { permits: permits.min(after.permits), ..after };
                state.expires_at = state.expires_at.max(after.repaid_at).max(paused_until);
            }
            report.paused_until = paused_until;
            (state.denial, state.policy) = (None, Arc::clone(&self.policy));
            result
        };
        Some(self.open_state(DefaultClock.now_nanos(), update_state))
    }

    /// Queues the key's report, unless there is none or one is in flight. The future must be run.
    pub fn start_report(&self) -> Option<impl Future<Output = ()> + Send + use<>> {
        let requested_at = DefaultClock.now_nanos();
        let ((sent, id), policy) = self.backend.cache.with_state(&self.base, |state| {
            let unreported =
                state.unreported.as_mut().filter(|unreported| !unreported.is_in_flight)?;
            let Unreported { unsent, unconfirmed, is_in_flight, .. } = &mut **unreported;
            let take_unsent = || (unsent.take().unwrap_or_default(), create_random_id());
            *is_in_flight = true;
            Some((unconfirmed.get_or_insert_with(take_unsent).clone(), Arc::clone(&state.policy)))
        })??;
        let call = KeyCall { policy, ..self.clone() };
        let to_micros =
            |time: u64| time.saturating_sub(requested_at).div_ceil(1_000).min(MAX_MICROS);
        let (mut members, _) = call.create_members(Operation::Report, None, requested_at);
        for (member, debt) in members.iter_mut().zip(sent.debts) {
            (member.permits, member.grant[1]) = (debt.permits, to_micros(debt.repaid_at) as f64);
        }
        let marker = create_member_key(&call.base, ["#", &id], 0, &call.policy.members[0].policy);
        members[0].other_keys.get_or_insert_default().report_marker = Some(marker);
        let duration = to_micros(sent.paused_until);
        let receiver = call
            .backend
            .submit_call(Call { operation: Operation::Report, duration, lag: 0, members }, None);
        Some(async move {
            let (outcome, now) = (receiver.wait_for_outcome().await, DefaultClock.now_nanos());
            let is_rejected = matches!(&outcome, CallOutcome::Failed(cause) if !cause.is_outage())
                && !call.backend.router.is_node_down(&call.base);
            call.backend.cache.with_state(&call.base, |state| {
                // A reset has discarded it.
                let Some(unreported) =
                    state.unreported.as_mut().filter(|unreported| unreported.is_in_flight)
                else {
                    return;
                };
                (unreported.is_in_flight, unreported.is_rejected) = (false, is_rejected);
                let CallOutcome::Replied(reply) = outcome else { return };
                unreported.unconfirmed = None;
                if unreported.unsent.is_none() {
                    (state.unreported, state.reported_at, state.fallback_id) = (None, now, 0);
                }
                call.record_reply(state, &reply, &reply.members, requested_at, now);
            });
        })
    }
}

/// Reports the keys that get no further call, and then frees the fallback's memory.
async fn report_periodically(backend: Weak<RedisBackend>) -> Option<()> {
    let mut interval = MIN_REPORT_INTERVAL;
    loop {
        tokio::time::sleep(interval).await;
        let (backend, start) = (backend.upgrade()?, std::time::Instant::now());
        let (health, use_count) = (&backend.router.health, backend.fallback.get_use_count());
        if backend.router.has_outage() {
            health.stay_degraded(to_nanos(3 * MIN_REPORT_INTERVAL));
            interval = MIN_REPORT_INTERVAL;
            continue;
        }
        let (mut keys, mut is_needed, now) = (Vec::new(), false, DefaultClock.now_nanos());
        backend.cache.visit_states(|base, state| {
            if let Some(unreported) = state.unreported.as_ref().filter(|_| state.expires_at > now) {
                keys.extend((!unreported.is_rejected).then(|| Arc::clone(base)));
                is_needed = true;
            }
        });
        interval = MIN_REPORT_INTERVAL.max(50 * start.elapsed());
        for keys in keys.chunks(MAX_REPORTS_IN_FLIGHT) {
            health.stay_degraded(to_nanos(2 * MIN_REPORT_INTERVAL));
            let start_report = |base: &Arc<[u8]>| {
                RemoteKey::new(&backend, Arc::clone(base)).start_call(0).start_report()
            };
            join_all(keys.iter().filter_map(start_report).collect::<Vec<_>>()).await;
        }
        if !is_needed && backend.fallback.close_store(use_count) {
            return None;
        }
    }
}
