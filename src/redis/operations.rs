//! A key's operations on Redis, each with its fallback. Those that change the key queue their call
//! before they return, and finish whether or not their future is polled.

use std::future::poll_fn;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::{FutureExt, OptionFuture};
use smallvec::smallvec;

use super::backend::RemoteKey;
use super::cache::KeyState;
use super::call::{KeyCall, NO_STATUS};
use super::driver::spawn_task;
use super::keys::compute_slot;
use super::queued::CallOutcome;
use super::report::Change;
use super::reservation::reserve_keys;
use super::script::{Call, MAX_MICROS, Operation};
use super::server::Fallback;
use crate::algorithm::{Algorithm, QuotaStatus, Request};
use crate::clock::{Clock, DefaultClock};
use crate::limiter::limit::{
    Limit, apply_server_status, charge_permits, pause_grants, settle_grant,
};
use crate::outcome::{Denied, Grant, ServerStatus};
use crate::wait::QueueStore;
use crate::wait::queue::Suspension;
use crate::wait::waiter::poll_budget;

/// Whether format 1 kept the key in another cluster slot, where the script cannot read it.
pub fn needs_legacy_read(call: &KeyCall) -> bool {
    call.backend.legacy_prefix.is_some()
        && call.backend.router.is_cluster()
        && call.get_legacy_key().is_some_and(|key| compute_slot(&key) != compute_slot(&call.base))
        && call.backend.cache.with_state(&call.base, |state| state.reply_order).flatten().is_none()
}

/// Caches the legacy key's state as this key's, so that the next call restores it.
pub async fn read_legacy_state(call: &KeyCall) {
    let (operation, requested_at) = (Operation::Status, DefaultClock.now_nanos());
    let (mut members, _) = call.create_members(operation, None, requested_at);
    let Some(key) = call.get_legacy_key() else { return };
    (members[0].key, members[0].other_keys) = (key, None);
    let receiver = call.backend.submit_call(Call { operation, duration: 0, lag: 0, members }, None);
    if let CallOutcome::Replied(reply) = receiver.wait_for_outcome().await {
        let now = DefaultClock.now_nanos();
        call.open_state(now, |state| {
            call.record_reply(state, &reply, &reply.members, requested_at, now)
        });
    }
}

/// The status under a fallback that keeps no state.
pub fn get_stateless_status(call: &KeyCall, now: u64) -> QuotaStatus {
    let remaining =
        if call.backend.settings.load().fallback == Fallback::GrantAll { u64::MAX } else { 0 };
    QuotaStatus {
        now,
        limit: call.policy.members[0].policy.get_rate().count,
        remaining,
        reset_at: now,
    }
}

/// Runs `operation` on Redis, or else `in_fallback` on the in-process limit. Returns the key's status
/// after it, and whether that is from Redis.
fn run_operation<F: FnOnce(&dyn Limit) -> Change + Send + 'static>(
    call: KeyCall,
    (operation, duration): (Operation, u64),
    grant: Option<&Grant>,
    in_fallback: F,
) -> impl Future<Output = (QuotaStatus, bool)> + Send + use<F> {
    let requested_at = DefaultClock.now_nanos();
    if matches!(operation, Operation::Reset | Operation::ApplyStatus) {
        call.backend.cache.with_state(&call.base, |state| state.void_prefetched(requested_at));
    }
    let members = call.prepare_members(operation, grant, requested_at);
    let receiver = call.backend.submit_call(Call { operation, duration, lag: 0, members }, None);
    let task = spawn_task(async move {
        let (outcome, now) = (receiver.wait_for_outcome().await, DefaultClock.now_nanos());
        match outcome {
            CallOutcome::Replied(reply) => {
                call.backend.is_following.fetch_or(reply.needs_server_member(), Relaxed);
                let status = call.compute_status(&reply.members, now);
                call.open_state(now, |state| {
                    if operation == Operation::Charge && status.remaining == 0 {
                        state.void_prefetched(now);
                    }
                    call.record_reply(state, &reply, &reply.members, requested_at, now)
                });
                return (status, true);
            }
            CallOutcome::Failed(cause) => call.record_fallback(&cause),
            CallOutcome::NeedsSplit | CallOutcome::Cancelled => {}
        }
        let status = call.update_fallback(|limit| {
            let change = in_fallback(limit);
            (limit.get_request_quota(), change)
        });
        (status.unwrap_or_else(|| get_stateless_status(&call, now)), false)
    });
    async move { task.await.expect("the driver runs each task to its end") }
}

pub fn settle_charge(
    call: KeyCall,
    grant: &Grant,
    actual_permits: u64,
) -> impl Future<Output = ()> + Send + use<> {
    let refund = grant.get_permits().saturating_sub(actual_permits);
    let return_permits = |state: &mut KeyState| state.return_prefetched(grant, refund);
    let is_returned =
        refund > 0 && call.backend.cache.with_state(&call.base, return_permits) == Some(true);
    start_settlement(call, grant, if is_returned { grant.get_permits() } else { actual_permits })
}

/// Settles on Redis, or in the fallback.
pub fn start_settlement(
    mut call: KeyCall,
    grant: &Grant,
    actual_permits: u64,
) -> impl Future<Output = ()> + Send + use<> {
    let granted_permits = grant.get_permits();
    let overrun = actual_permits.saturating_sub(granted_permits);
    call.permits = actual_permits.abs_diff(granted_permits);
    let mut remote = None;
    if call.permits > 0 && call.find_grant_time(grant).is_some() {
        let operation = if overrun > 0 { Operation::Charge } else { Operation::Refund };
        remote = Some(run_operation(call, (operation, 0), Some(grant), move |limit| {
            charge_permits(limit, None, overrun);
            if overrun > 0 { Change::Adjusted(overrun) } else { Change::None }
        }));
    } else if call.permits > 0 && call.backend.fallback.get_store().is_some() {
        // The fallback's own grant, or another limiter's.
        call.update_fallback(|limit| {
            (settle_grant(limit, grant, actual_permits), Change::Adjusted(overrun))
        });
    }
    async move { _ = OptionFuture::from(remote).await }
}

impl RemoteKey {
    pub async fn reserve_permits(self, permits: u64, max_wait: u64) -> Result<Grant, Denied> {
        if permits == 0 {
            poll_fn(poll_budget).await;
            return Ok(self.create_empty_grant());
        }
        let decision =
            reserve_keys(smallvec![self.into_call(permits)], Request::new(permits, max_wait), None);
        decision.await.map(|mut grants| grants.remove(0).timed.grant).map_err(|(_, denied)| denied)
    }

    pub async fn load_quota(&self) -> QuotaStatus {
        let call = self.start_call(1);
        if needs_legacy_read(&call) {
            read_legacy_state(&call).await;
        }
        let was_following = call.server_status.is_some();
        let read_status =
            |call| run_operation(call, (Operation::Status, 0), None, |_| Change::None);
        let (status, _) = read_status(call).await;
        let status = match self.backend.is_following.load(Relaxed) && !was_following {
            true => read_status(self.start_call(1)).await.0,
            false => status,
        };
        self.start_call(0).add_prefetched(status)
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

    pub fn pause_grants(&self, duration: u64) -> impl Future<Output = ()> + Send + use<> {
        self.start_pause(Operation::Pause, duration).map(drop)
    }

    /// A pause that leaves the key's policy. Returns whether Redis confirmed it.
    #[cfg(feature = "http")]
    pub fn block_key(
        &self,
        duration: u64,
        extends_block: bool,
    ) -> impl Future<Output = bool> + Send + use<> {
        self.start_pause(
            if extends_block { Operation::Block } else { Operation::BlockOnce },
            duration,
        )
    }

    fn start_pause(
        &self,
        operation: Operation,
        duration: u64,
    ) -> impl Future<Output = bool> + Send + use<> {
        let _suspension = self.has_waiters().then(|| Suspension::new(self, 0));
        let (call, now) = (self.start_call(0), self.read_time());
        // So that a refusal before the reply shows the pause, and starts no other.
        call.backend.cache.with_state(&call.base, |state| {
            state.void_prefetched(now);
            (state.paused_until, state.denial) =
                (state.paused_until.max(now.saturating_add(duration)), None);
        });
        let pause_in_fallback = move |limit: &dyn Limit| {
            pause_grants(limit, duration);
            Change::Adjusted(0)
        };
        let micros = duration.div_ceil(1_000).min(MAX_MICROS);
        run_operation(call, (operation, micros), None, pause_in_fallback)
            .map(|(_, is_confirmed)| is_confirmed)
    }

    pub fn apply_server_status(
        &self,
        grant: &Grant,
        status: ServerStatus,
    ) -> impl Future<Output = ()> + Send + use<> {
        let (mut call, mut applying) = (self.start_call(0), None);
        call.start_following();
        if grant.get_permits() > 0 && call.find_grant_time(grant).is_some() {
            let _suspension = self.has_waiters().then(|| Suspension::new(self, 0));
            call.server_status = Some(status);
            applying = Some(run_operation(call, (Operation::ApplyStatus, 0), Some(grant), |_| {
                Change::None
            }));
        } else if self.backend.fallback.get_store().is_some() {
            call.update_fallback(|limit| (apply_server_status(limit, grant, status), Change::None));
        }
        async move { _ = OptionFuture::from(applying).await }
    }

    /// Returns whether Redis confirmed it.
    pub fn reset_key(&self) -> impl Future<Output = bool> + Send + use<> {
        let _suspension = self.has_waiters().then(|| Suspension::new(self, usize::MAX));
        self.backend.cache.with_state(&self.base, |state| {
            state.members.fill(Default::default());
            (state.paused_until, state.denial, state.unreported) = (0, None, None);
        });
        if let Some(store) = self.backend.fallback.get_store() {
            store.reset_key(&self.base);
        }
        // The key may have a status that another process has applied.
        let call = KeyCall { server_status: Some(NO_STATUS), ..self.start_call(0) };
        let resetting = run_operation(call, (Operation::Reset, 0), None, |_| Change::None);
        async move { resetting.await.1 }
    }
}
