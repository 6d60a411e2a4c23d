//! A limit's operations on Redis, each with its fallback. Every one queues its call before it
//! returns its future, so calls reach the server in the order made.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;

use smallvec::{SmallVec, smallvec};
use tokio::sync::oneshot;

use super::backend::{KeyCall, RedisBackend, RemoteKey, RemotePolicy};
use super::batch::CallOutcome;
use super::keys::compute_slot;
use super::router::DRIVER;
use super::script::{Call, MAX_MICROS, Operation};
use super::server::Fallback;
use crate::algorithm::{Algorithm, Burst, QuotaStatus, ReadyTime, Request};
use crate::clock::{Clock, DEFAULT_SLACK, DefaultClock, Timer};
use crate::limiter::limit::{charge_permits, pause_grants, settle_grant};
use crate::outcome::{Denied, Grant, to_nanos};
use crate::rate::SECOND;
use crate::store::MAX_MEMBERS;
use crate::wait::queue::Suspension;
use crate::wait::{
    BoxFuture, QueueRef, QueueStore, StartedReservation, SuppliedPolicy, TimedGrant, TimedStore,
};

pub struct RemoteGrant {
    pub timed: TimedGrant,
    #[cfg_attr(not(feature = "http"), expect(dead_code))]
    pub status: QuotaStatus,
}

pub type KeyCalls = SmallVec<[KeyCall; 1]>;

/// A grant for each key, or the refusal with the index of the key whose wait is longest.
pub type RemoteDecision = Result<SmallVec<[RemoteGrant; 1]>, (usize, Denied)>;

/// The keys of one script call, by their indices.
type PendingGroup = (SmallVec<[usize; 2]>, oneshot::Receiver<CallOutcome>);

/// Charges every key or none: in one script call, or in a cluster one for each slot. Each call has
/// its own permits.
pub fn reserve_keys(
    calls: KeyCalls,
    Request { max_wait, not_before, as_of, .. }: Request,
) -> impl Future<Output = RemoteDecision> + Send {
    let requested_at = DefaultClock.now_nanos();
    let lag = as_of.map_or(0, |as_of| requested_at.saturating_sub(as_of));
    let max_wait = max_wait.saturating_sub(lag);
    let known_denials = calls
        .iter()
        .enumerate()
        .filter_map(|(index, call)| Some((index, call.check_locally(max_wait, requested_at)?)));
    let refusal = known_denials.max_by_key(|(_, denied)| denied.wait);
    let min_wait = (not_before.saturating_sub(requested_at) / 1_000).min(MAX_MICROS);
    let submit = move |calls: &KeyCalls| {
        let lag = if min_wait > 0 { -min_wait.cast_signed() } else { (lag / 1_000).cast_signed() };
        submit_groups(calls, (max_wait / 1_000).clamp(min_wait, MAX_MICROS), lag)
    };
    let groups = if refusal.is_some() || calls.iter().any(needs_legacy_read) {
        SmallVec::new()
    } else {
        submit(&calls)
    };
    async move {
        let (mut refusal, mut groups) = (refusal.map_or(Ok(None), Err)?, groups);
        let mut grants: SmallVec<[Option<RemoteGrant>; 1]> = calls.iter().map(|_| None).collect();
        let mut is_submitted = !groups.is_empty();
        loop {
            if !std::mem::take(&mut is_submitted) {
                for call in calls.iter().filter(|call| needs_legacy_read(call)) {
                    Box::pin(read_legacy_state(call)).await;
                }
                groups = submit(&calls);
            }
            for (indices, receiver) in groups.drain(..) {
                let outcome = receiver.await;
                let (now, mut first_member) = (DefaultClock.now_nanos(), 0);
                // Only a call that was not split by slot is sent back, and it is the only group.
                is_submitted = !matches!(outcome, Ok(CallOutcome::NeedsSplit));
                for index in indices.into_iter().filter(|_| is_submitted) {
                    let call = &calls[index];
                    let decision = if let Ok(CallOutcome::Replied(reply)) = &outcome {
                        let members = &reply.members[first_member..][..call.get_member_count()];
                        first_member += members.len();
                        let status = call.record_reply(reply, members, requested_at, now);
                        let wait = members
                            .iter()
                            .map(|member| (member.wait as u64).max(member.paused_for))
                            .max()
                            .unwrap_or(0);
                        if members[0].is_refused {
                            Err(Denied { wait: wait.saturating_mul(1_000) })
                        } else {
                            let mut grant = call.create_grant(reply, members);
                            // A reservation that was dated back fell due before the call was made.
                            let due = if grant.delay > 0 {
                                now.saturating_add(grant.delay)
                            } else {
                                requested_at.saturating_add_signed(members[0].wait as i64 * 1_000)
                            };
                            grant.delay = grant.delay.max(u64::from(
                                lag > 0 && members[0].wait > -((lag / 1_000) as f64),
                            ));
                            Ok(RemoteGrant { timed: TimedGrant { grant, due }, status })
                        }
                    } else {
                        reserve_in_fallback(call, max_wait, not_before, now)
                    };
                    match decision {
                        Ok(grant) => grants[index] = Some(grant),
                        Err(denied) => {
                            refusal = refusal
                                .into_iter()
                                .chain([(index, denied)])
                                .max_by_key(|(_, denied): &(usize, Denied)| denied.wait)
                        }
                    }
                }
            }
            if is_submitted {
                break;
            }
        }
        let Some(refusal) = refusal else { return Ok(grants.into_iter().flatten().collect()) };
        let rollbacks: Vec<_> = calls
            .iter()
            .zip(&grants)
            .filter_map(|(call, grant)| {
                Some(settle_charge(call.clone(), &grant.as_ref()?.timed.grant, 0))
            })
            .collect();
        futures_util::future::join_all(rollbacks).await;
        Err(refusal)
    }
}

fn submit_groups(calls: &KeyCalls, duration: u64, lag: i64) -> SmallVec<[PendingGroup; 1]> {
    let server = &calls[0].backend.server;
    let is_split = calls.len() > 1 && server.router.is_cluster();
    let mut indices: SmallVec<[(u16, usize); 4]> = calls
        .iter()
        .enumerate()
        .map(|(index, call)| (if is_split { compute_slot(&call.base) } else { 0 }, index))
        .collect();
    indices.sort_unstable();
    let submit_group = |group: &[(u16, usize)]| {
        let members =
            group.iter().flat_map(|(_, index)| calls[*index].create_members(None)).collect();
        (
            group.iter().map(|(_, index)| *index).collect(),
            server.submit_call(Call { operation: Operation::Reserve, duration, lag, members }),
        )
    };
    indices.chunk_by(|a, b| a.0 == b.0).map(submit_group).collect()
}

/// Whether format 1 kept the key in another cluster slot, where the script cannot read it.
fn needs_legacy_read(call: &KeyCall) -> bool {
    call.get_legacy_key().is_some_and(|key| {
        compute_slot(&key) != compute_slot(&call.base)
            && call.backend.server.router.is_cluster()
            && !call.is_cached()
    })
}

/// Caches the legacy key's state as this key's, so that the next call restores it.
async fn read_legacy_state(call: &KeyCall) {
    let Some((mut member, key)) = call.create_members(None).next().zip(call.get_legacy_key())
    else {
        return;
    };
    (member.key, member.legacy_key) = (key, None);
    let receiver = call.backend.server.submit_call(Call {
        operation: Operation::Status,
        duration: 0,
        lag: 0,
        members: smallvec![member],
    });
    if let Ok(CallOutcome::Replied(reply)) = receiver.await {
        let now = DefaultClock.now_nanos();
        call.record_reply(&reply, &reply.members, now, now);
    }
}

/// The status under a fallback that keeps no state.
fn get_stateless_status(call: &KeyCall, now: u64) -> QuotaStatus {
    let remaining = if call.backend.server.fallback == Fallback::GrantAll { u64::MAX } else { 0 };
    QuotaStatus {
        now,
        limit: call.policy.members[0].policy.get_rate().count,
        remaining,
        reset_at: now,
    }
}

fn reserve_in_fallback(
    call: &KeyCall,
    max_wait: u64,
    not_before: u64,
    now: u64,
) -> Result<RemoteGrant, Denied> {
    call.backend.fallback_count.fetch_add(1, Relaxed);
    let min_wait = not_before.saturating_sub(now);
    let in_process = call.with_fallback(|limit| {
        let request = Request::new(call.permits, 0).delay_by(limit.read_time(), min_wait);
        let request = Request { max_wait: max_wait.max(min_wait), ..request };
        Ok((limit.try_reserve(request)?, limit.get_quota()))
    });
    let (grant, status) = match (in_process, call.backend.server.fallback) {
        (Some(decision), _) => decision?,
        (None, Fallback::GrantAll) => {
            (Grant::new(0, 0, min_wait, call.permits, 0), get_stateless_status(call, now))
        }
        (None, _) => return Err(Denied { wait: SECOND }),
    };
    Ok(RemoteGrant { timed: TimedGrant { due: now.saturating_add(grant.delay), grant }, status })
}

/// The key's status after the operation, unless Redis is unavailable. The reply is recorded even
/// if the future is dropped.
fn run_operation(
    call: &KeyCall,
    operation: Operation,
    duration: u64,
    grant: Option<&Grant>,
) -> impl Future<Output = Option<QuotaStatus>> + Send + use<> {
    let (requested_at, call) = (DefaultClock.now_nanos(), call.clone());
    let receiver = call.backend.server.submit_call(Call {
        operation,
        duration,
        lag: 0,
        members: call.create_members(grant).collect(),
    });
    let task =
        DRIVER.spawn(tracing::instrument::WithSubscriber::with_current_subscriber(async move {
            let Ok(CallOutcome::Replied(reply)) = receiver.await else { return None };
            Some(call.record_reply(&reply, &reply.members, requested_at, DefaultClock.now_nanos()))
        }));
    async move { task.await.ok().flatten() }
}

fn settle_charge(
    mut call: KeyCall,
    grant: &Grant,
    actual_permits: u64,
) -> impl Future<Output = ()> + Send + use<> {
    let granted_permits = grant.get_permits();
    let (granted_at, is_overrun) = (call.find_grant_time(grant), actual_permits > granted_permits);
    call.permits = actual_permits.abs_diff(granted_permits);
    let remote = match (granted_at, is_overrun) {
        _ if call.permits == 0 => None,
        (Some(_), true) => Some(run_operation(&call, Operation::Charge, 0, Some(grant))),
        (Some(_), false) => Some(run_operation(&call, Operation::Refund, 0, Some(grant))),
        // The fallback's own grant, or another limiter's.
        (None, _) => call
            .has_fallback_store()
            .then(|| call.with_fallback(|limit| settle_grant(limit, grant, actual_permits)))
            .and(None),
    };
    async move {
        if let Some(remote) = remote
            && remote.await.is_none()
            && is_overrun
        {
            call.with_fallback(|limit| charge_permits(limit, None, call.permits));
        }
    }
}

impl RemoteKey {
    pub async fn reserve_permits(&self, permits: u64, max_wait: u64) -> Result<Grant, Denied> {
        if permits == 0 {
            return Ok(self.create_empty_grant());
        }
        let mut grants =
            reserve_keys(smallvec![self.start_call(permits)], Request::new(permits, max_wait))
                .await
                .map_err(|(_, denied)| denied)?;
        Ok(grants.remove(0).timed.grant)
    }

    /// As `reserve_permits` with no wait, but dropping the future leaves no charge.
    pub async fn reserve_cancellably(&self, permits: u64) -> Result<Grant, Denied> {
        let reservation = CancellableReservation::start_reservation(
            smallvec![self.start_call(permits)],
            Request::new(permits, 0),
        );
        reservation
            .wait_for_decision()
            .await
            .map(|mut grants| grants.remove(0).timed.grant)
            .map_err(|(_, denied)| denied)
    }

    pub async fn load_quota(&self) -> QuotaStatus {
        let call = self.start_call(1);
        if needs_legacy_read(&call) {
            read_legacy_state(&call).await;
        }
        let status = run_operation(&call, Operation::Status, 0, None).await;
        status
            .or_else(|| call.with_fallback(|limit| limit.get_quota()))
            .unwrap_or_else(|| get_stateless_status(&call, DefaultClock.now_nanos()))
    }

    pub fn settle_grant(
        &self,
        grant: &Grant,
        actual_permits: u64,
    ) -> impl Future<Output = ()> + Send + use<> {
        let call = self.start_call(0);
        // Recalling the first waiter from a pacer would forfeit its turn to other processes.
        let has_burst = call
            .policy
            .members
            .iter()
            .all(|member| member.policy.0.as_gcra().is_none_or(|gcra| gcra.is_prepaid()));
        let _suspension = (has_burst && actual_permits < grant.get_permits() && self.has_waiters())
            .then(|| Suspension::new(self, 0));
        settle_charge(call, grant, actual_permits)
    }

    pub async fn pause_grants(&self, duration: u64) {
        let call = self.start_call(0);
        let pausing = {
            let _suspension = self.has_waiters().then(|| Suspension::new(self, 0));
            run_operation(&call, Operation::Pause, duration.div_ceil(1_000).min(MAX_MICROS), None)
        };
        if pausing.await.is_none() {
            call.with_fallback(|limit| pause_grants(limit, duration));
        }
    }

    /// Returns whether Redis confirmed it.
    pub async fn reset_key(&self) -> bool {
        let call = self.start_call(0);
        let resetting = {
            let _suspension = self.has_waiters().then(|| Suspension::new(self, usize::MAX));
            call.reset_locally();
            run_operation(&call, Operation::Reset, 0, None)
        };
        resetting.await.is_some()
    }
}

/// A reservation in flight, which is refunded if it is dropped before its reply.
pub struct CancellableReservation {
    calls: KeyCalls,
    future: Option<BoxFuture<'static, RemoteDecision>>,
}

impl CancellableReservation {
    pub fn start_reservation(calls: KeyCalls, request: Request) -> Self {
        Self { future: Some(Box::pin(reserve_keys(calls.clone(), request))), calls }
    }

    pub async fn wait_for_decision(mut self) -> RemoteDecision {
        let decision = std::future::poll_fn(|context| {
            self.future.as_mut().map_or(Poll::Pending, |future| future.as_mut().poll(context))
        })
        .await;
        self.future = None;
        decision
    }
}

impl Drop for CancellableReservation {
    fn drop(&mut self) {
        if let Some(future) = self.future.take() {
            let calls = std::mem::take(&mut self.calls);
            DRIVER.spawn(async move {
                for (call, grant) in calls.into_iter().zip(future.await.unwrap_or_default()) {
                    settle_charge(call, &grant.timed.grant, 0).await;
                }
            });
        }
    }
}

impl QueueStore for RemoteKey {
    fn as_queue_store(&self) -> &dyn QueueStore {
        self
    }

    fn read_time(&self) -> u64 {
        DefaultClock.now_nanos()
    }

    fn park_until(&self, time: u64) {
        DefaultClock.park_until(time);
    }

    fn get_supplied_policy(&self) -> SuppliedPolicy {
        self.supplied_policy.clone().map(|policy| policy as _)
    }

    fn run_under_policy(
        &self,
        policy: &SuppliedPolicy,
        operation: &mut dyn FnMut(&dyn QueueStore),
    ) {
        let supplied_policy = policy.clone().and_then(|policy| policy.downcast().ok());
        operation(&Self { supplied_policy, ..self.clone() });
    }

    fn start_reservation(&self, request: Request) -> StartedReservation {
        if request.permits == 0 {
            return StartedReservation::Ready(Ok(TimedGrant {
                grant: self.create_empty_grant(),
                due: 0,
            }));
        }
        let call = self.start_call(request.permits);
        // A refund that is still in flight may have made the cached refusal wrong.
        call.clear_denials();
        let reservation = CancellableReservation::start_reservation(smallvec![call], request);
        StartedReservation::Pending(Box::pin(async move {
            reservation
                .wait_for_decision()
                .await
                .map(|mut grants| grants.remove(0).timed)
                .map_err(|(_, denied)| denied)
        }))
    }

    fn get_ready_time(&self, queued_permits: u64, permits: u64) -> (u64, ReadyTime) {
        let (call, now) = (self.start_call(permits), self.read_time());
        (now, call.estimate_ready_time(queued_permits, now))
    }

    fn refund_grant(&self, grant: &Grant) -> bool {
        drop(settle_charge(self.start_call(0), grant, 0));
        true
    }

    fn get_pause_end(&self) -> u64 {
        self.start_call(0).get_cached_pause_end()
    }

    fn has_recovered(&self) -> bool {
        false
    }

    fn get_bursts(&self) -> [Option<Burst>; MAX_MEMBERS] {
        self.start_call(0).get_cached_bursts(self.read_time())
    }

    fn is_remote(&self) -> bool {
        true
    }

    fn has_waiters(&self) -> bool {
        self.backend.queues.has_waiters(self.compute_hash(), &*self.base)
    }

    fn open_queue(&self) -> QueueRef<'_> {
        self.backend.queues.open_queue(self.compute_hash(), &*self.base, self.read_time())
    }
}

impl TimedStore for RemoteKey {
    fn sleep_until(&self, time: u64) -> BoxFuture<'_, ()> {
        Box::pin(DefaultClock.sleep_until(time))
    }

    fn get_slack(&self) -> u64 {
        to_nanos(DEFAULT_SLACK)
    }
}

/// Replaces the default policy. Waiters' reservations are recalled under the old one first.
pub fn replace_default_policy(backend: &Arc<RedisBackend>, policy: Arc<RemotePolicy>) {
    let select_key = |base: Vec<u8>| RemoteKey {
        backend: Arc::clone(backend),
        supplied_policy: None,
        base: base.into(),
    };
    let keys: Vec<_> = backend.queues.collect_keys().into_iter().map(select_key).collect();
    let _suspensions: Vec<_> = keys.iter().map(|key| Suspension::new(key, usize::MAX)).collect();
    backend.default_policy.store(policy);
}
