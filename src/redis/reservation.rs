//! Charges one key or several, all or nothing: on Redis, or else in the fallback.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use smallvec::{SmallVec, smallvec};

use super::call::{KeyCall, get_longest_wait};
use super::driver::spawn_task;
use super::error::ConnectionError;
use super::keys::compute_slot;
use super::operations::{
    get_stateless_status, needs_legacy_read, read_legacy_state, settle_charge,
};
use super::queued::{CallOutcome, OutcomeReceiver};
use super::report::Change;
use super::script::{Call, MAX_MICROS, MemberReply, Operation, Reply};
use super::server::Fallback;
use crate::algorithm::{Decision, QuotaStatus, Request};
use crate::clock::{Clock, DefaultClock};
use crate::outcome::{Denied, Grant};
use crate::rate::SECOND;
use crate::store::multi::conclude_decided;
use crate::wait::waiter::poll_budget;
use crate::wait::{BoxFuture, TimedGrant};

pub struct RemoteGrant {
    pub timed: TimedGrant,
    #[cfg_attr(not(feature = "http"), expect(dead_code))]
    pub status: QuotaStatus,
}

pub type KeyCalls = SmallVec<[KeyCall; 1]>;

/// A grant for each key, or the refusal with the index of the key whose wait is longest.
pub type RemoteDecision = Result<SmallVec<[RemoteGrant; 1]>, (usize, Denied)>;

/// The keys of one script call, by their indices.
type PendingGroup = (SmallVec<[usize; 2]>, OutcomeReceiver);

struct Reservation {
    calls: KeyCalls,
    /// `None` for a key that Redis has yet to decide.
    decisions: SmallVec<[Option<Decision<RemoteGrant>>; 1]>,
    groups: SmallVec<[PendingGroup; 1]>,
    /// In nanoseconds, as is `lag`.
    max_wait: u64,
    lag: u64,
    not_before: u64,
    requested_at: u64,
    cancellation: Option<Arc<AtomicBool>>,
}

/// Charges every key or none: in one script call, or one for each server and cluster slot. Each call has
/// its own permits. It queues them before it returns, so calls reach the server in the order made.
pub fn reserve_keys(
    calls: KeyCalls,
    Request { max_wait, not_before, as_of, .. }: Request,
    cancellation: Option<Arc<AtomicBool>>,
) -> impl Future<Output = RemoteDecision> + Send {
    let requested_at = DefaultClock.now_nanos();
    let lag = as_of.map_or(0, |as_of| requested_at.saturating_sub(as_of));
    let max_wait = max_wait.saturating_sub(lag);
    let decide_locally = |call: &KeyCall| {
        let decision =
            call.backend.decide_locally(&call.base, &call.policy, call.permits, max_wait)?;
        let status = || call.get_cached_quota(requested_at);
        Some(decision.map(|grant| RemoteGrant {
            timed: TimedGrant { grant, due: requested_at },
            status: status(),
        }))
    };
    let decisions = calls.iter().map(decide_locally).collect();
    let groups = SmallVec::new();
    let mut reservation = Reservation {
        calls,
        decisions,
        groups,
        max_wait,
        lag,
        not_before,
        requested_at,
        cancellation,
    };
    if reservation.needs_redis() && !reservation.calls.iter().any(needs_legacy_read) {
        reservation.submit_groups();
    }
    async move {
        if reservation.groups.is_empty() {
            poll_fn(poll_budget).await;
        }
        reservation.estimate_refusals();
        while reservation.needs_redis() {
            if reservation.groups.is_empty() {
                for call in reservation.calls.iter().filter(|call| needs_legacy_read(call)) {
                    Box::pin(read_legacy_state(call)).await;
                }
                reservation.submit_groups();
            }
            for (indices, receiver) in std::mem::take(&mut reservation.groups) {
                reservation.apply_outcome(&indices, receiver.wait_for_outcome().await);
            }
        }
        let (decision, rollbacks) = reservation.take_grants();
        for rollback in rollbacks {
            rollback.await;
        }
        decision
    }
}

impl Reservation {
    fn needs_redis(&self) -> bool {
        self.decisions.iter().any(Option::is_none)
            && self.decisions.iter().flatten().all(Result::is_ok)
    }

    /// After a remembered refusal, Redis is not asked. Another key may be known to have a longer wait.
    fn estimate_refusals(&mut self) {
        if self.decisions.iter().flatten().any(Result::is_err) {
            for (call, decision) in self
                .calls
                .iter()
                .zip(&mut self.decisions)
                .filter(|(_, decision)| decision.is_none())
            {
                let ready_time = call.estimate_ready_time(0, self.requested_at);
                *decision = ready_time.check_wait(self.requested_at, self.max_wait).err().map(Err);
            }
        }
    }

    fn submit_groups(&mut self) {
        let min_wait = (self.not_before.saturating_sub(self.requested_at) / 1_000).min(MAX_MICROS);
        let duration = (self.max_wait / 1_000).clamp(min_wait, MAX_MICROS);
        let lag =
            if min_wait > 0 { -min_wait.cast_signed() } else { (self.lag / 1_000).cast_signed() };
        let find_destination = |index: usize| {
            let KeyCall { backend, base, .. } = &self.calls[index];
            let is_split = self.calls.len() > 1 && backend.router.is_cluster();
            ((Arc::as_ptr(&backend.router).addr(), is_split.then(|| compute_slot(base))), index)
        };
        let undecided = (0..self.calls.len()).filter(|index| self.decisions[*index].is_none());
        let mut destinations: SmallVec<[_; 4]> = undecided.map(find_destination).collect();
        destinations.sort_unstable();
        for group in destinations.chunk_by(|first, second| first.0 == second.0) {
            let indices: SmallVec<[usize; 2]> = group.iter().map(|(_, index)| *index).collect();
            let prepare_members = |index: &usize| {
                self.calls[*index].prepare_members(Operation::Reserve, None, self.requested_at)
            };
            let members = indices.iter().flat_map(prepare_members).collect();
            let call = Call { operation: Operation::Reserve, duration, lag, members };
            let receiver =
                self.calls[indices[0]].backend.submit_call(call, self.cancellation.clone());
            self.groups.push((indices, receiver));
        }
    }

    fn apply_outcome(&mut self, indices: &[usize], outcome: CallOutcome) {
        if matches!(&outcome, CallOutcome::Replied(reply) if reply.needs_server_member()) {
            return indices.iter().for_each(|index| self.calls[*index].start_following());
        }
        let (now, mut first_member) = (DefaultClock.now_nanos(), 0);
        for &index in indices {
            let call = &self.calls[index];
            self.decisions[index] = Some(match &outcome {
                CallOutcome::NeedsSplit => return,
                CallOutcome::Cancelled => Err(Denied { wait: 0 }),
                CallOutcome::Failed(cause) => self.reserve_in_fallback(call, cause, now),
                CallOutcome::Replied(reply) => {
                    let members = &reply.members[first_member..][..call.get_member_count()];
                    first_member += members.len();
                    self.apply_reply(call, reply, members, now)
                }
            });
        }
    }

    fn apply_reply(
        &self,
        call: &KeyCall,
        reply: &Reply,
        members: &[MemberReply],
        now: u64,
    ) -> Decision<RemoteGrant> {
        let (MemberReply { is_refused, wait, .. }, requested_at) = (members[0], self.requested_at);
        let (is_confirmed, lot_size) = call.open_state(now, |state| {
            let is_confirmed = is_refused
                || state.was_reported_by(requested_at)
                || call.run_in_process(state, |limit| {
                    let delay = (wait as u64).saturating_mul(1_000);
                    limit
                        .try_reserve(
                            Request::new(call.permits, 0).delay_by(limit.read_time(), delay),
                        )
                        .is_ok()
                });
            call.record_reply(state, reply, members, requested_at, now);
            let record_demand =
                || call.backend.record_demand(state, &call.policy, call.permits, now);
            (is_confirmed, (!is_refused && wait <= 0.0).then(record_demand).flatten())
        });
        call.backend.start_prefetch(&call.base, &call.policy, lot_size);
        if is_refused {
            return Err(Denied { wait: get_longest_wait(members).saturating_mul(1_000) });
        }
        let mut grant = call.create_grant(reply, members);
        if !is_confirmed {
            drop(settle_charge(call.clone(), &grant, 0));
            let cause =
                ConnectionError::from_outage("Redis does not know the fallback's grants yet");
            return self.reserve_in_fallback(call, &cause, now);
        }
        // A reservation that was dated back fell due before the call was made.
        let due = match grant.delay {
            0 => requested_at.saturating_add_signed(wait as i64 * 1_000),
            delay => now.saturating_add(delay),
        };
        grant.delay =
            grant.delay.max(u64::from(self.lag > 0 && wait > -((self.lag / 1_000) as f64)));
        Ok(RemoteGrant {
            timed: TimedGrant { grant, due },
            status: call.compute_status(members, now),
        })
    }

    fn reserve_in_fallback(
        &self,
        call: &KeyCall,
        cause: &ConnectionError,
        now: u64,
    ) -> Decision<RemoteGrant> {
        call.backend.fallback_count.fetch_add(1, Relaxed);
        call.record_fallback(cause);
        let min_wait = self.not_before.saturating_sub(now);
        let in_process = call.update_fallback(|limit| {
            let request = Request::new(call.permits, 0).delay_by(limit.read_time(), min_wait);
            match limit.try_reserve(Request { max_wait: self.max_wait.max(min_wait), ..request }) {
                Ok(grant) => (Ok((grant, limit.get_quota())), Change::Granted(call.permits)),
                Err(denied) => (Err(denied), Change::None),
            }
        });
        let (grant, status) = match in_process {
            Some(decision) => decision?,
            None if call.backend.settings.load().fallback == Fallback::GrantAll => {
                (Grant::new(0, 0, min_wait, call.permits, 0), get_stateless_status(call, now))
            }
            None => return Err(Denied { wait: SECOND }),
        };
        Ok(RemoteGrant {
            timed: TimedGrant { due: now.saturating_add(grant.delay), grant },
            status,
        })
    }

    /// Every key's grant, or else the longest refusal and the refunds of the others.
    fn take_grants(&mut self) -> (RemoteDecision, Rollbacks) {
        let get_refusal = |(index, decision): (usize, &Option<Decision<_>>)| {
            Some((index, *decision.as_ref()?.as_ref().err()?))
        };
        let refusal = self
            .decisions
            .iter()
            .enumerate()
            .filter_map(get_refusal)
            .max_by_key(|(_, denied)| denied.wait);
        let mut rollbacks = Rollbacks::new();
        let roll_back = |index: usize| {
            if let Some(Ok(RemoteGrant { timed, .. })) = &self.decisions[index] {
                rollbacks.push(Box::pin(settle_charge(self.calls[index].clone(), &timed.grant, 0)));
            }
        };
        let decision = match conclude_decided(
            self.calls.len(),
            refusal.map(|(_, denied)| denied),
            roll_back,
        ) {
            Ok(()) => Ok(self.decisions.drain(..).flatten().flatten().collect()),
            Err(denied) => Err((refusal.map_or(0, |(index, _)| index), denied)),
        };
        (decision, rollbacks)
    }
}

type Rollbacks = Vec<BoxFuture<'static, ()>>;

/// A reservation in flight. If it is dropped before its decision, it is not sent, or else refunded.
pub struct CancellableReservation {
    calls: KeyCalls,
    cancellation: Arc<AtomicBool>,
    future: Option<BoxFuture<'static, RemoteDecision>>,
}

impl CancellableReservation {
    pub fn start_reservation(calls: KeyCalls, request: Request) -> Self {
        let cancellation = Arc::<AtomicBool>::default();
        let future =
            Box::pin(reserve_keys(calls.clone(), request, Some(Arc::clone(&cancellation))));
        Self { calls, cancellation, future: Some(future) }
    }

    pub fn start_single(
        call: KeyCall,
        request: Request,
    ) -> impl Future<Output = Decision<TimedGrant>> + Send {
        let reservation = Self::start_reservation(smallvec![call], request);
        async move {
            let decision = reservation.wait_for_decision().await;
            decision.map(|mut grants| grants.remove(0).timed).map_err(|(_, denied)| denied)
        }
    }

    pub async fn wait_for_decision(mut self) -> RemoteDecision {
        let decision = self.future.as_mut().expect("it is taken only here and when dropped").await;
        self.future = None;
        decision
    }
}

impl Drop for CancellableReservation {
    fn drop(&mut self) {
        if let Some(future) = self.future.take() {
            self.cancellation.store(true, Relaxed);
            let calls = std::mem::take(&mut self.calls);
            spawn_task(async move {
                for (call, grant) in calls.into_iter().zip(future.await.unwrap_or_default()) {
                    settle_charge(call, &grant.timed.grant, 0).await;
                }
            });
        }
    }
}
