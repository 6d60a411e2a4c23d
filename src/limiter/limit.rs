//! What every front end needs of a limit, and the operations that are built on that.

use core::cell::Cell;

#[cfg(not(feature = "std"))]
use without_queue::{QueueStore, run_refund_with_waiters, run_with_suspended_queue};

use crate::algorithm::{QuotaStatus, Request};
use crate::outcome::{Denied, Grant};
use crate::store::{Adjustment, LockMode, Probe};
#[cfg(feature = "std")]
use crate::wait::{QueueStore, queue::run_refund_with_waiters, queue::run_with_suspended_queue};

/// A [`Limiter`](crate::Limiter), or one key of a keyed one. No method waits for Redis, so a key there
/// refuses what it cannot decide in this process, and its adjustments are only queued.
pub trait Limit: QueueStore {
    /// The fast path: one inlined attempt, and then the general path. A grant may be made `as_of`
    /// a probe's timestamp.
    fn try_acquire_now(&self, permits: u64, as_of: Option<u64>) -> Result<Grant, Denied>;

    /// The general path.
    fn try_reserve(&self, request: Request) -> Result<Grant, Denied>;

    fn probe_request(&self, permits: u64, max_wait: u64) -> Probe;

    /// Returns whether any permits were restored.
    fn adjust_limit(&self, adjustment: Adjustment) -> bool;

    fn get_quota(&self) -> QuotaStatus;

    /// The status under the policy that a request would get.
    fn get_request_quota(&self) -> QuotaStatus {
        self.get_quota()
    }

    /// Equal for two front ends of one state, and for keys with one hash.
    fn get_state_id(&self) -> u64;

    /// Tells keys with one hash apart.
    fn compute_key_id(&self) -> u64 {
        0
    }

    #[cfg(feature = "redis")]
    #[inline(always)]
    fn as_remote_key(&self) -> Option<&crate::redis::backend::RemoteKey> {
        None
    }
}

/// Decides `request` by the fast path if it can.
#[inline(always)]
pub fn decide_request(limit: &(impl Limit + ?Sized), request: Request) -> Result<Grant, Denied> {
    match request.is_immediate() {
        true => limit.try_acquire_now(request.permits, request.as_of),
        false => limit.try_reserve(request),
    }
}

/// Takes what there is, up to `max_permits`. `None` if that is nothing.
pub fn reserve_up_to(limit: &impl Limit, max_permits: u64) -> Option<Grant> {
    loop {
        let QuotaStatus { remaining, now, .. } = limit.get_request_quota();
        let permits @ 1.. = remaining.min(max_permits) else { return None };
        match limit.try_reserve(Request { as_of: Some(now), ..Request::divisible(permits) }) {
            Ok(grant) => return Some(grant),
            Err(Denied::FOREVER) => return None,
            // Another caller has taken some meanwhile.
            Err(_) => {}
        }
    }
}

pub fn settle_grant(limit: &dyn Limit, grant: &Grant, actual_permits: u64) {
    let permits = actual_permits.abs_diff(grant.get_permits());
    if actual_permits > grant.get_permits() {
        charge_permits(limit, Some(grant), permits);
    } else if permits > 0 {
        let refund = Adjustment::Refund { grant, permits, lock_mode: LockMode::Wait };
        run_refund_with_waiters(limit, || limit.adjust_limit(refund));
    }
}

/// As an overrun of `grant`, if there is one.
pub fn charge_permits(limit: &dyn Limit, grant: Option<&Grant>, permits: u64) {
    if permits > 0 {
        let uncharged = &core::array::from_fn(|_| Cell::new(permits));
        limit.adjust_limit(Adjustment::Charge { grant, uncharged });
    }
}

pub fn pause_grants(limit: &dyn Limit, duration: u64) {
    run_with_suspended_queue(limit, 0, || limit.adjust_limit(Adjustment::Pause { duration }));
}

#[cfg(feature = "std")]
pub fn apply_server_status(limit: &dyn Limit, grant: &Grant, status: crate::ServerStatus) {
    let adjustment = Adjustment::Follow { response: Some((grant, status)) };
    run_refund_with_waiters(limit, || limit.adjust_limit(adjustment));
}

/// Makes the limit count its grants from now on, so that the first status need not estimate them.
#[cfg(feature = "client")]
pub fn follow_server(limit: &dyn Limit) {
    limit.adjust_limit(Adjustment::Follow { response: None });
}

#[cfg(feature = "std")]
pub fn reset_limit(limit: &dyn Limit) {
    crate::wait::queue::run_reset_with_waiters(limit, || limit.adjust_limit(Adjustment::Reset));
}

#[cfg(not(feature = "std"))]
mod without_queue {
    pub trait QueueStore {}

    impl<L> QueueStore for L {}

    pub fn run_refund_with_waiters<T>(_: &dyn QueueStore, refund: impl FnOnce() -> T) -> T {
        refund()
    }

    pub fn run_with_suspended_queue<T>(_: &dyn QueueStore, _: usize, change: impl FnOnce() -> T) {
        change();
    }
}
