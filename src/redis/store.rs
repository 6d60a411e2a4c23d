//! A key on Redis as the crate's front ends see it. No method here waits for the server.

use std::hash::BuildHasher;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};

use super::backend::RemoteKey;
use super::operations::settle_charge;
use super::reservation::CancellableReservation;
use crate::algorithm::{Burst, QuotaStatus, ReadyTime, Request};
use crate::clock::{Clock, DEFAULT_SLACK, DefaultClock, Timer};
use crate::limiter::erased::Seal;
use crate::limiter::limit::Limit;
use crate::limiter::waiting::try_bypass_queue;
use crate::outcome::{Denied, Grant, to_nanos};
use crate::store::{Adjustment, MAX_MEMBERS, Probe};
use crate::wait::{
    BoxFuture, QueueRef, QueueStore, StartedReservation, SuppliedPolicy, TimedGrant, TimedStore,
};
use crate::{KeyHasher, RateLimiter, SyncRateLimiter};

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
        if !request.is_immediate() {
            call.clear_denial();
        }
        // A thread that blocks may poll it, and has no budget to renew.
        let decision =
            tokio::task::unconstrained(CancellableReservation::start_single(call, request));
        StartedReservation::Pending(Box::pin(decision))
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

impl Limit for RemoteKey {
    fn try_acquire_now(&self, permits: u64, _: Option<u64>) -> Result<Grant, Denied> {
        if permits == 0 {
            return Ok(self.create_empty_grant());
        }
        let default = self.backend.default_policy.load();
        let policy = self.supplied_policy.as_ref().unwrap_or(&default);
        self.backend
            .decide_locally(&self.base, policy, permits, 0)
            .unwrap_or(Err(Denied { wait: 0 }))
    }

    fn try_reserve(&self, request: Request) -> Result<Grant, Denied> {
        self.try_acquire_now(request.permits, None)
    }

    /// It is never admitted, so a joint request goes on to ask Redis.
    fn probe_request(&self, _: u64, _: u64) -> Probe {
        Probe { is_admitted: false, ..Probe::ready(self.read_time()) }
    }

    fn adjust_limit(&self, adjustment: Adjustment) -> bool {
        let settle =
            |grant: &Grant, permits| drop(settle_charge(self.start_call(0), grant, permits));
        match adjustment {
            Adjustment::Refund { grant, permits, .. } => {
                settle(grant, grant.get_permits() - permits)
            }
            Adjustment::Charge { grant, uncharged } => {
                let empty = self.create_empty_grant();
                let grant = grant.unwrap_or(&empty);
                settle(grant, grant.get_permits().saturating_add(uncharged[0].take()));
            }
            Adjustment::Pause { duration } => drop(self.pause_grants(duration)),
            Adjustment::Follow { response: None } => self.backend.is_following.store(true, Relaxed),
            Adjustment::Follow { response: Some((grant, status)) } => {
                drop(self.apply_server_status(grant, status))
            }
            Adjustment::Reset => drop(self.reset_key()),
        }
        true
    }

    fn get_quota(&self) -> QuotaStatus {
        self.start_call(0).get_cached_quota(self.read_time())
    }

    /// Two limiters with one name and one connection have one state.
    fn get_state_id(&self) -> u64 {
        static HASHER: LazyLock<KeyHasher> = LazyLock::new(KeyHasher::default);
        HASHER.hash_one((Arc::as_ptr(&self.backend.router), &self.base))
    }

    fn as_remote_key(&self) -> Option<&RemoteKey> {
        Some(self)
    }
}

impl SyncRateLimiter for RemoteKey {
    fn as_limit(&self, _: Seal) -> &dyn Limit {
        self
    }
}

impl RateLimiter for RemoteKey {
    fn as_timed_store(&self, _: Seal) -> &dyn TimedStore {
        self
    }

    fn try_bypass_queue(&self, permits: u64, _: Seal) -> Option<Grant> {
        try_bypass_queue(self, Request::new(permits, 0))
    }
}
