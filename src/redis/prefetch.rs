//! Charges a hot key's permits ahead, and spends them with no round trip.
//!
//! A *lot* may be spent for a short time, its *hold*. Redis tests that it fits now, and charges it as of the
//! end of the hold, which counts here from before the call was sent. So whenever a permit is spent, every
//! other caller's state has it already, and will not earn it back too early. What is left is refunded.

use std::sync::Arc;
use std::time::Duration;

use super::backend::RemoteKey;
use super::cache::KeyState;
use super::call::KeyCall;
use super::driver::{ProcessId, spawn_task};
use super::operations::start_settlement;
use super::policy::{RemoteMember, RemotePolicy};
use super::queued::CallOutcome;
use super::script::{Call, Operation, ScriptKind};
use crate::algorithm::rescale_amount;
use crate::clock::{Clock, DefaultClock};
use crate::error::Checked;
use crate::outcome::Grant;
use crate::rate::SECOND;

/// The refund of what is left must arrive within a second too.
const MAX_HOLD: u64 = SECOND * 9 / 10;

/// A key is hot from this many calls in one hold, or from half of the most that it may hold.
const HOT_CALL_COUNTS: [u64; 2] = [8, 32];

#[derive(Clone, Copy)]
pub struct PrefetchLimits {
    max_permits: u64,
    /// In whole microseconds, but counted in nanoseconds.
    hold: u64,
}

impl PrefetchLimits {
    pub fn new(members: &[RemoteMember]) -> Checked<Self> {
        let mut limits = Self { max_permits: u64::MAX, hold: MAX_HOLD };
        for RemoteMember { policy, script, limit, .. } in members {
            let divisor = match script.kind {
                // A full bucket also loses what it would earn during the hold, so the two share the 5%.
                ScriptKind::Token | ScriptKind::Bursty => 40,
                ScriptKind::FixedWindow => 20,
                ScriptKind::Leaky => Err(
                    "prefetching is for buckets with a burst and for fixed windows, and a leaky bucket has no burst",
                )?,
                _ => Err(
                    "prefetching is for buckets and fixed windows, and not for a sliding window",
                )?,
            };
            let burst_time =
                rescale_amount(*limit, policy.get_rate().count, policy.get_rate().period);
            limits.max_permits = limits.max_permits.min(limit / divisor);
            limits.hold = limits.hold.min(burst_time / divisor / 1_000 * 1_000);
        }
        Ok(limits)
    }
}

struct Lot {
    grant: Grant,
    remaining: u64,
    requested_at: u64,
    expires_at: u64,
    policy: Arc<RemotePolicy>,
}

/// A key's lots, and its demand.
#[derive(Default)]
pub struct Stock {
    process: ProcessId,
    lots: Vec<Lot>,
    /// Lots that were asked for before this are not spent.
    voided_at: u64,
    /// When the current span of one hold ends.
    span_end: u64,
    call_count: u64,
    /// The permits granted in the current span, and in the one before if the key was hot in that.
    demands: [u64; 2],
    /// No lot is asked for before this. It is `u64::MAX` while one is in flight.
    next_request_at: u64,
}

impl KeyState {
    fn iter_spendable<'a>(
        &'a mut self,
        policy: &'a RemotePolicy,
        now: u64,
    ) -> impl Iterator<Item = &'a mut Lot> {
        // A forked child must leave its parent's permits.
        self.stock.take_if(|stock| !stock.process.is_current());
        let stock = self.stock.as_deref_mut().filter(|_| self.paused_until <= now);
        stock.into_iter().flat_map(move |Stock { lots, voided_at, .. }| {
            lots.iter_mut().filter(move |lot| {
                now < lot.expires_at
                    && lot.requested_at > *voided_at
                    && lot.policy.is_same_as(policy)
            })
        })
    }

    #[inline]
    pub fn take_prefetched(
        &mut self,
        policy: &RemotePolicy,
        permits: u64,
        now: u64,
    ) -> Option<Grant> {
        let Lot { grant, remaining, .. } =
            self.iter_spendable(policy, now).find(|lot| lot.remaining >= permits)?;
        *remaining -= permits;
        Some(Grant::new(grant.stamp, grant.due, 0, permits, grant.get_receipt()))
    }

    pub fn count_prefetched(&mut self, policy: &RemotePolicy, now: u64) -> u64 {
        self.iter_spendable(policy, now).map(|lot| lot.remaining).sum()
    }

    /// Puts permits back, if `grant` is from a lot that is still held.
    pub fn return_prefetched(&mut self, grant: &Grant, permits: u64) -> bool {
        let mut lots = self.stock.iter_mut().flat_map(|stock| &mut stock.lots);
        let lot = lots.find(|lot| {
            (lot.grant.stamp, lot.grant.get_receipt()) == (grant.stamp, grant.get_receipt())
        });
        lot.map(|lot| lot.remaining += permits).is_some()
    }

    pub fn void_prefetched(&mut self, now: u64) {
        self.stock.iter_mut().for_each(|stock| stock.voided_at = now);
    }

    /// Counts a grant. Returns the size of a lot, which the caller must then ask for.
    #[inline]
    pub fn record_demand(&mut self, policy: &RemotePolicy, permits: u64, now: u64) -> Option<u64> {
        let PrefetchLimits { max_permits, hold } = policy.prefetch_limits.ok()?;
        let stock = self.stock.get_or_insert_default();
        let hot_call_count = (max_permits / 2).clamp(HOT_CALL_COUNTS[0], HOT_CALL_COUNTS[1]);
        if now >= stock.span_end {
            let was_hot = stock.call_count >= hot_call_count && now < stock.span_end + hold;
            stock.demands = [0, if was_hot { stock.demands[0] } else { 0 }];
            (stock.span_end, stock.call_count) = (now + hold, 0);
        }
        stock.call_count += 1;
        stock.demands[0] = stock.demands[0].saturating_add(permits);
        if now < stock.next_request_at || stock.call_count < hot_call_count && stock.demands[1] == 0
        {
            return None;
        }
        let target = stock.demands[0].max(stock.demands[1]).min(max_permits);
        let is_lasting = |lot: &&Lot| now + hold / 4 < lot.expires_at;
        let lasting: u64 = stock.lots.iter().filter(is_lasting).map(|lot| lot.remaining).sum();
        if lasting > target / 4 || self.unreported.is_some() {
            return None;
        }
        // Callers who do not prefetch get the last permits.
        let members = std::iter::zip(&policy.members, &self.members);
        let available =
            members.map(|(member, cached)| member.estimate_remaining(cached.debt, now)).min()?;
        let room = max_permits.saturating_sub(stock.lots.iter().map(|lot| lot.remaining).sum());
        let size = target.min(room).min(available / 2);
        (size >= lasting.max(permits.saturating_mul(2))).then(|| {
            stock.next_request_at = u64::MAX;
            size
        })
    }
}

impl RemoteKey {
    /// Asks for a lot, holds it, and refunds what is left.
    #[cold]
    pub(super) fn start_prefetch(self, size: u64) {
        let (call, requested_at) = (self.into_call(size), DefaultClock.now_nanos());
        let hold = call.policy.prefetch_limits.map_or(0, |limits| limits.hold);
        let (mut members, _) = call.create_members(Operation::Prefetch, None, requested_at);
        // A lot must fit whole, where one request could pay later.
        for member in members.iter_mut().filter(|member| member.policy.kind == ScriptKind::Bursty) {
            member.policy.kind = ScriptKind::Token;
        }
        let request =
            Call { operation: Operation::Prefetch, duration: hold / 1_000, lag: 0, members };
        let receiver = call.backend.submit_call(request, None);
        spawn_task(async move {
            let (outcome, expires_at) = (receiver.wait_for_outcome().await, requested_at + hold);
            let grant = call.store_lot(outcome, requested_at, expires_at)?;
            tokio::time::sleep(Duration::from_nanos(
                expires_at.saturating_sub(DefaultClock.now_nanos()),
            ))
            .await;
            let remaining = call.backend.cache.with_state(&call.base, |state| {
                let lots = &mut state.stock.as_mut()?.lots;
                Some(
                    lots.remove(lots.iter().position(|lot| lot.requested_at == requested_at)?)
                        .remaining,
                )
            })??;
            start_settlement(call, &grant, size.saturating_sub(remaining)).await;
            Some(())
        });
    }
}

impl KeyCall {
    fn store_lot(&self, outcome: CallOutcome, requested_at: u64, expires_at: u64) -> Option<Grant> {
        let (now, hold) = (DefaultClock.now_nanos(), expires_at - requested_at);
        self.open_state(now, |state| {
            let mut grant = None;
            if let CallOutcome::Replied(reply) = outcome {
                self.record_reply(state, &reply, &reply.members, requested_at, now);
                state.denial = None;
                grant = (!reply.members[0].is_refused)
                    .then(|| self.create_grant(&reply, &reply.members));
                let windows = std::iter::zip(&self.policy.members, &reply.members)
                    .filter(|(member, _)| member.script.kind == ScriptKind::FixedWindow);
                let window_ends =
                    windows.map(|(_, answer)| requested_at + answer.receipt as u64 * 1_000);
                let is_confirmed = state.was_reported_by(requested_at);
                let lot_end = if is_confirmed { window_ends.fold(expires_at, u64::min) } else { 0 };
                state.stock.get_or_insert_default().lots.extend(grant.as_ref().map(|grant| Lot {
                    grant: grant.duplicate(),
                    remaining: self.permits,
                    requested_at,
                    expires_at: lot_end,
                    policy: Arc::clone(&self.policy),
                }));
                state.expires_at = state.expires_at.max(expires_at + SECOND);
            }
            state.stock.get_or_insert_default().next_request_at = match grant {
                // The round trip leaves too little of the hold.
                _ if now + hold / 4 > expires_at => now + 20 * hold,
                None => now + hold / 4,
                Some(_) => now,
            };
            grant
        })
    }
}
